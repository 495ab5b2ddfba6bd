package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"

	"github.com/gpuguard/gpuguard/internal/clock"
	"github.com/gpuguard/gpuguard/internal/kubeapi"
	"github.com/gpuguard/gpuguard/internal/paths"
)

const (
	// readyLabel is the Node label that the chart's RuntimeClass selects.
	readyLabel = "gpuguard.io/ready"
	// hostSearchPath is the PATH for the commands that run on the host.
	hostSearchPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
	// packagedUnit exists only if gpuguard's deb or rpm package is installed.
	packagedUnit = "/usr/lib/systemd/system/" + paths.AgentUnit
	// failureBackoff is how long a failed install waits before it exits. Kubelet restarts the container,
	// so without the wait, the install could restart containerd every few seconds.
	failureBackoff = 5 * time.Minute
)

// installer installs or uninstalls gpuguard on the node that its pod runs on.
type installer struct {
	// prefix is the host directory whose bin subdirectory gets the binaries.
	prefix string
	// startupTaint is the key of a taint to remove once the node is ready. It may be empty.
	startupTaint string
	// gpuguardFlags are passed on to "gpuguard install" or "gpuguard uninstall".
	gpuguardFlags []string

	payload payload
	kube    *kubeapi.Client
}

// run executes a command line of the form: [flags] install|uninstall|idle [flags for gpuguard].
func run(ctx context.Context, args []string) error {
	in := &installer{}
	flags := flag.NewFlagSet("gpuguard-installer", flag.ExitOnError)
	flags.StringVar(&in.prefix, "prefix", "/usr/local", "the host's `directory` whose bin gets the binaries")
	flags.StringVar(&in.startupTaint, "startup-taint", "", "the `key` of a taint to remove once the node is ready")
	_ = flags.Parse(args)

	var action func(context.Context) error
	switch flags.Arg(0) {
	case "install":
		action = in.install
	case "uninstall":
		action = in.uninstall
	case "idle":
		// A signal must not start an uninstall: a DaemonSet's pod is also deleted when a label changes.
		<-ctx.Done()
		return nil
	default:
		return fmt.Errorf("%q is not install, uninstall or idle", flags.Arg(0))
	}
	in.gpuguardFlags = flags.Args()[1:]

	if err := in.readContainerFiles(); err != nil {
		return err
	}
	if err := enterHost(); err != nil {
		return err
	}
	return action(ctx)
}

// readContainerFiles loads the payload and the pod's Kubernetes credentials. It must run before
// [enterHost], which makes the container's files and environment unavailable.
func (in *installer) readContainerFiles() error {
	var err error
	in.payload, err = readPayload(os.DirFS("/payload"), in.prefix)
	if err != nil {
		return fmt.Errorf("read the image's files: %w", err)
	}
	in.kube, err = kubeapi.InCluster(os.Getenv("NODE_NAME"))
	return err
}

// enterHost changes the root directory to the host's root, and replaces the environment.
// It fails on a host that has gpuguard's package installed.
func enterHost() error {
	if os.Getpid() == 1 {
		return errors.New("the pod must have hostPID")
	}
	if err := changeRoot("/proc/1/root"); err != nil {
		return fmt.Errorf("access the host's files, which needs a privileged container: %w", err)
	}
	os.Clearenv()

	if _, err := os.Stat(packagedUnit); err == nil {
		return errors.New("gpuguard's package is installed on this node; " +
			"remove the package, or exclude the node in the chart's values")
	}

	if err := os.Setenv("PATH", hostSearchPath); err != nil {
		return err
	}
	// /run is writable on every host.
	return os.Setenv("TMPDIR", "/run")
}

func changeRoot(dir string) error {
	if err := syscall.Chroot(dir); err != nil {
		return err
	}
	return os.Chdir("/")
}

// install sets up the host and labels the Node as ready. If the setup fails, it restores the files of
// the previous release and waits for failureBackoff.
func (in *installer) install(ctx context.Context) error {
	previous, err := in.setUpHost(ctx)
	if err != nil {
		// If the new gate does not run, kubelet cannot start the pod that would fix it.
		if len(previous) > 0 {
			_, restoreErr := previous.write()
			reloadErr := reloadServices(context.WithoutCancel(ctx), true)
			err = errors.Join(err, restoreErr, reloadErr)
		}
		fmt.Println(err)
		fmt.Println("Trying again in", failureBackoff)
		clock.Sleep(ctx, failureBackoff)
		return err
	}

	if err := in.kube.MarkNode(ctx, readyLabel, true, in.startupTaint); err != nil {
		return fmt.Errorf("label the node: %w", err)
	}
	// The doctor runs only for the log. Its result is ignored, because it also fails for reasons that are
	// unrelated to the install, such as a pod outside the RuntimeClass.
	_ = runCommand(ctx, in.gpuguardPath(), "doctor")
	return nil
}

// setUpHost copies the payload to the host and runs "gpuguard install". It returns the previous content
// of the files that it replaced, even with an error.
func (in *installer) setUpHost(ctx context.Context) (previous payload, err error) {
	previous, err = in.payload.write()
	if err != nil {
		return previous, err
	}
	isUpgrade := len(previous) > 0
	if err := reloadServices(ctx, isUpgrade); err != nil {
		return previous, err
	}
	return previous, in.runGpuguard(ctx, "install", "--restart", "--reset", "--strict")
}

// uninstall removes the Node's label, runs "gpuguard uninstall", and removes the payload from the host.
func (in *installer) uninstall(ctx context.Context) error {
	// Remove the label first, so that no new pod of the RuntimeClass is scheduled here.
	if err := in.kube.MarkNode(ctx, readyLabel, false, ""); err != nil {
		return fmt.Errorf("remove the node's label: %w", err)
	}

	// The gpuguard binary is missing if the node was set up with another prefix.
	binary := in.gpuguardPath()
	if _, err := os.Stat(binary); err != nil {
		onlyBinary := payload{binary: in.payload[binary]}
		if _, err := onlyBinary.write(); err != nil {
			return err
		}
	}

	if err := in.runGpuguard(ctx, "uninstall", "--restart"); err != nil {
		return err
	}
	if err := in.runGpuguard(ctx, "uninstall", "--check"); err != nil {
		return err
	}

	// Reload systemd even if some files could not be removed.
	removeErr := in.payload.remove()
	reloadErr := reloadServices(ctx, false)
	return errors.Join(removeErr, reloadErr)
}

// reloadServices makes systemd reload its unit files. If restart is set, it also restarts the gate and
// the agent, if they are running.
func reloadServices(ctx context.Context, restart bool) error {
	if err := runCommand(ctx, "systemctl", "daemon-reload"); err != nil {
		return err
	}
	if !restart {
		return nil
	}
	return runCommand(ctx, "systemctl", "try-restart", paths.GateUnit, paths.AgentUnit)
}

// gpuguardPath returns the path of the gpuguard binary on the host.
func (in *installer) gpuguardPath() string {
	return filepath.Join(in.prefix, "bin/gpuguard")
}

// runGpuguard runs gpuguard with args, followed by gpuguardFlags.
func (in *installer) runGpuguard(ctx context.Context, args ...string) error {
	return runCommand(ctx, in.gpuguardPath(), append(args, in.gpuguardFlags...)...)
}

// runCommand runs a program with its output in the pod's log. args must not be empty.
func runCommand(ctx context.Context, program string, args ...string) error {
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Stdout = os.Stdout
	cmd.Stderr = os.Stderr
	// Send SIGTERM and not the default SIGKILL, so that gpuguard can roll back its changes.
	cmd.Cancel = func() error {
		return cmd.Process.Signal(syscall.SIGTERM)
	}
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("%s %s: %w", filepath.Base(program), args[0], err)
	}
	return nil
}
