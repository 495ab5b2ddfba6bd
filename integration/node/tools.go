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
	// cacheVariable is the environment variable that overrides the path of the tool cache.
	cacheVariable = "GPUGUARD_CACHE"
	// sourceVariable is the environment variable that passes the checkout's path to the processes inside the node.
	sourceVariable = "GPUGUARD_NODE_SOURCE"
)

// cacheDir returns the tool cache, which "make tools" fills.
func cacheDir() string {
	userCache, _ := os.UserCacheDir()
	return cmp.Or(os.Getenv(cacheVariable), filepath.Join(userCache, "gpuguard"))
}

// debianDir returns the directory that holds the unpacked Debian packages.
func debianDir() string { return filepath.Join(cacheDir(), "debian") }

// sourceDir returns the root of the checkout. It is known only after [build] has run in the launcher.
func sourceDir() string { return os.Getenv(sourceVariable) }

// Source returns the absolute path of a file in the checkout.
func Source(path string) string { return filepath.Join(sourceDir(), path) }

// Recipes returns the checkout's directory of recipes.
func Recipes() string { return filepath.Join(sourceDir(), "recipes") }

// buildDir returns the directory for the binaries that are built from this checkout. Each checkout has its own.
func buildDir() string {
	return filepath.Join(cacheDir(), "build", fmt.Sprintf("%.6x", sha256.Sum256([]byte(sourceDir()))))
}

// debianPath returns the directories under debianDir that match the glob patterns, separated by colons.
func debianPath(patterns ...string) string {
	var dirs []string
	for _, pattern := range patterns {
		matches, _ := filepath.Glob(filepath.Join(debianDir(), pattern))
		dirs = append(dirs, matches...)
	}
	return strings.Join(dirs, ":")
}

// debianProgram finds a program in the unpacked Debian packages. It never returns a program that is installed on the host.
func debianProgram(name string) (string, error) {
	for _, dir := range filepath.SplitList(debianPath("usr/*bin", "*bin")) {
		if path, err := exec.LookPath(filepath.Join(dir, name)); err == nil {
			return path, nil
		}
	}
	return "", fmt.Errorf("%w: %s is not in %s; run make tools", ErrMissing, name, debianDir())
}

// checkPrerequisites returns an error that wraps [ErrMissing] if the host cannot run a node of the given kind.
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
	cachedPrograms := []string{"containerd-shim-runc-v2", "ctr"}
	if kind != CgroupV2 {
		cachedPrograms = append(cachedPrograms, "kubelet", "kube-apiserver", "kubectl")
	}
	for _, name := range cachedPrograms {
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

// build builds gpuguard, the simulated driver and the helper programs, so that no test runs a stale binary.
func build(opts Options) error {
	moduleDir, err := exec.Command("go", "list", "-m", "-f", "{{.Dir}}").Output()
	if err != nil {
		return fmt.Errorf("find the gpuguard checkout: %w", err)
	}
	if err := os.Setenv(sourceVariable, strings.TrimSpace(string(moduleDir))); err != nil {
		return err
	}
	if err := os.MkdirAll(buildDir(), 0o755); err != nil {
		return err
	}

	commands := [][]string{
		// The version is fixed. Otherwise a new commit would replace binaries that a running test still uses.
		{"make", "build", "gpu-test-binary", "BINDIR=" + buildDir(), "VERSION=test"},
		{"make", "-C", "integration/driver", "OUT=" + filepath.Join(buildDir(), "driver")},
		{"go", "build", "-ldflags=-s -w", "-o", buildDir(), "./integration/cmd/..."},
	}
	for _, args := range commands {
		if err := runInCheckout(args...); err != nil {
			return err
		}
	}
	if opts.Bare {
		return buildPackages()
	}
	return nil
}

// runInCheckout runs a build command in the root of the checkout.
//
// An flock on buildDir is held for the whole command, because test packages start in parallel and write the same files.
// The launcher holds no other lock at that time.
func runInCheckout(args ...string) error {
	command := exec.Command("flock", append([]string{buildDir()}, args...)...)
	command.Dir = sourceDir()
	command.Env = append(os.Environ(), "CGO_ENABLED=0")
	if output, err := command.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", strings.Join(args, " "), err, output)
	}
	return nil
}

// environment returns the complete environment of the node's processes.
// They inherit nothing else from the user, such as a proxy, a kubeconfig or cloud credentials.
func environment() []string {
	searchPath := []string{
		buildDir(),
		containerdDir(),
		filepath.Join(cacheDir(), "bin"),
		debianPath("usr/*bin", "*bin"),
		"/usr/sbin:/usr/bin:/sbin:/bin",
	}
	return []string{
		"PATH=" + strings.Join(searchPath, ":"),
		"HOME=" + workDir,
		"TMPDIR=" + workDir,
		"TERM=" + os.Getenv("TERM"),
		"CI=" + os.Getenv("CI"),
		cacheVariable + "=" + cacheDir(),
		sourceVariable + "=" + sourceDir(),
		releaseVariable + "=" + OlderContainerd(),
	}
}

// debianEnvironment returns [environment] with the libraries of the Debian packages, which the host may lack.
func debianEnvironment() []string {
	return append(environment(), debianLibraryVariable())
}

func debianLibraryVariable() string {
	return "LD_LIBRARY_PATH=" + debianPath("usr/lib/*-linux-gnu", "lib/*-linux-gnu")
}
