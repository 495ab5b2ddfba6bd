package node

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

const (
	cacheVariable = "GPUGUARD_CACHE"
	// sourceVariable tells the processes inside where the checkout is.
	sourceVariable = "GPUGUARD_NODE_SOURCE"
)

func cacheDir() string {
	userCache, _ := os.UserCacheDir()
	return cmp.Or(os.Getenv(cacheVariable), filepath.Join(userCache, "gpuguard"))
}

// debianDir holds the unpacked Debian packages.
func debianDir() string { return filepath.Join(cacheDir(), "debian") }

func sourceDir() string { return os.Getenv(sourceVariable) }

// buildDir holds the binaries built from this checkout.
func buildDir() string {
	return filepath.Join(cacheDir(), "build", fmt.Sprintf("%.6x", sha256.Sum256([]byte(sourceDir()))))
}

// debianPath returns directories under debianDir, as a search path.
func debianPath(patterns ...string) string {
	var dirs []string
	for _, pattern := range patterns {
		matches, _ := filepath.Glob(filepath.Join(debianDir(), pattern))
		dirs = append(dirs, matches...)
	}
	return strings.Join(dirs, ":")
}

// debianProgram finds a program of Debian's packages, and never the machine's.
func debianProgram(name string) (string, error) {
	for _, dir := range filepath.SplitList(debianPath("usr/*bin", "*bin")) {
		if path, err := exec.LookPath(filepath.Join(dir, name)); err == nil {
			return path, nil
		}
	}
	return "", fmt.Errorf("%w: %s is not in %s; run make tools", ErrMissing, name, debianDir())
}

func checkPrerequisites(kind Kind) error {
	if os.Geteuid() != 0 {
		return fmt.Errorf("%w: the test node needs root", ErrMissing)
	}
	for _, path := range []string{"/dev/loop-control", "/proc/driver"} {
		if _, err := os.Stat(path); err != nil {
			return fmt.Errorf("%w: %w", ErrMissing, err)
		}
	}
	if _, err := exec.LookPath(filepath.Join(containerdDir(), "containerd")); err != nil {
		return fmt.Errorf("%w: %w; run make tools, or make test-compat for an older release", ErrMissing, err)
	}
	built := []string{"containerd-shim-runc-v2", "ctr"}
	if kind != CgroupV2 {
		built = append(built, "kubelet", "kube-apiserver", "kubectl")
	}
	for _, name := range built {
		if _, err := exec.LookPath(filepath.Join(cacheDir(), "bin", name)); err != nil {
			return fmt.Errorf("%w: %s is not in %s; run make tools", ErrMissing, name, cacheDir())
		}
	}
	for _, name := range []string{"busybox", "dockerd", "docker", "runc", "etcd", "mke2fs"} {
		if _, err := debianProgram(name); err != nil {
			return err
		}
	}
	return nil
}

// build makes gpuguard and the helpers, so that no test runs a stale binary.
func build(opts Options) error {
	module, err := exec.Command("go", "list", "-m", "-f", "{{.Dir}}").Output()
	if err != nil {
		return fmt.Errorf("find the gpuguard checkout: %w", err)
	}
	if err := os.Setenv(sourceVariable, strings.TrimSpace(string(module))); err != nil {
		return err
	}
	if err := os.MkdirAll(buildDir(), 0o755); err != nil {
		return err
	}
	for _, args := range [][]string{
		// A fixed version, so that a commit does not replace a binary in use.
		{"make", "build", "gpu-test-binary", "BINDIR=" + buildDir(), "VERSION=test"},
		{"make", "-C", "integration/driver", "OUT=" + filepath.Join(buildDir(), "driver")},
		{"go", "build", "-ldflags=-s -w", "-o", buildDir(), "./integration/cmd/..."},
	} {
		if err := runInCheckout(args...); err != nil {
			return err
		}
	}
	if opts.Bare {
		return buildPackages()
	}
	return nil
}

func runInCheckout(args ...string) error {
	// Test packages start at the same time.
	command := exec.Command("flock", append([]string{buildDir()}, args...)...)
	command.Dir, command.Env = sourceDir(), append(os.Environ(), "CGO_ENABLED=0")
	if output, err := command.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", strings.Join(args, " "), err, output)
	}
	return nil
}

// environment is all that the node inherits: no proxy, kubeconfig or cloud setting.
func environment() []string {
	return []string{
		"PATH=" + strings.Join([]string{buildDir(), containerdDir(), filepath.Join(cacheDir(), "bin"), debianPath("usr/*bin", "*bin"), "/usr/sbin:/usr/bin:/sbin:/bin"}, ":"),
		"HOME=" + workDir,
		"TMPDIR=" + workDir,
		"TERM=" + os.Getenv("TERM"),
		"CI=" + os.Getenv("CI"),
		cacheVariable + "=" + cacheDir(),
		sourceVariable + "=" + sourceDir(),
		releaseVariable + "=" + OlderContainerd(),
	}
}

// debianEnvironment adds the libraries that the machine itself may lack.
func debianEnvironment() []string {
	return append(environment(), "LD_LIBRARY_PATH="+debianPath("usr/lib/*-linux-gnu", "lib/*-linux-gnu"))
}
