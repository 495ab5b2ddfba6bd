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
	// readyLabel is what the chart's RuntimeClass selects.
	readyLabel   = "gpuguard.io/ready"
	hostPath     = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
	packagedUnit = "/usr/lib/systemd/system/" + paths.AgentUnit
	// failureBackoff keeps a pod that fails from restarting containerd every few seconds.
	failureBackoff = 5 * time.Minute
)

type installer struct {
	prefix, startupTaint string
	// flags go to gpuguard.
	flags   []string
	payload payload
	node    *kubeapi.Client
}

// run takes its own flags, then install, uninstall or idle, and then gpuguard's flags.
func run(ctx context.Context, args []string) error {
	in := &installer{}
	flags := flag.NewFlagSet("gpuguard-installer", flag.ExitOnError)
	flags.StringVar(&in.prefix, "prefix", "/usr/local", "the host's `directory` whose bin gets the binaries")
	flags.StringVar(&in.startupTaint, "startup-taint", "", "the `key` of a taint to remove once the node is ready")
	_ = flags.Parse(args)
	action, known := map[string]func(context.Context) error{"install": in.install, "uninstall": in.uninstall}[flags.Arg(0)]
	if flags.Arg(0) == "idle" {
		// No signal uninstalls anything: a DaemonSet's pod also goes when a label changes.
		<-ctx.Done()
		return nil
	}
	if !known {
		return fmt.Errorf("%q is not install, uninstall or idle", flags.Arg(0))
	}
	in.flags = flags.Args()[1:]
	if err := in.enterHost(); err != nil {
		return err
	}
	return action(ctx)
}

// enterHost first reads all that is needed of the container's own files.
func (in *installer) enterHost() (err error) {
	if in.payload, err = readPayload(os.DirFS("/payload"), in.prefix); err != nil {
		return fmt.Errorf("read the image's files: %w", err)
	}
	if in.node, err = kubeapi.InCluster(os.Getenv("NODE_NAME")); err != nil {
		return err
	}
	if os.Getpid() == 1 {
		return errors.New("the pod must have hostPID")
	}
	if err := errors.Join(syscall.Chroot("/proc/1/root"), os.Chdir("/")); err != nil {
		return fmt.Errorf("reach the host's files, which takes a privileged container: %w", err)
	}
	os.Clearenv()
	if _, err := os.Stat(packagedUnit); err == nil {
		return errors.New("this node has gpuguard's package; remove that, or leave the node out of the chart's values")
	}
	// /run is writable on every host.
	return errors.Join(os.Setenv("PATH", hostPath), os.Setenv("TMPDIR", "/run"))
}

func (in *installer) install(ctx context.Context) error {
	replaced, err := in.payload.write()
	if err == nil {
		err = reloadServices(ctx, len(replaced) > 0)
	}
	if err == nil {
		err = in.gpuguard(ctx, "install", "--restart", "--reset", "--strict")
	}
	if err != nil {
		// With a gate that does not run, kubelet could not start the pod that would mend it.
		if len(replaced) > 0 {
			_, restoreErr := replaced.write()
			err = errors.Join(err, restoreErr, reloadServices(context.WithoutCancel(ctx), true))
		}
		fmt.Println(err)
		fmt.Println("Trying again in", failureBackoff)
		clock.Sleep(ctx, failureBackoff)
		return err
	}
	if err := in.node.MarkNode(ctx, readyLabel, true, in.startupTaint); err != nil {
		return fmt.Errorf("label the node: %w", err)
	}
	// Only for the log: a pod outside the RuntimeClass fails it too.
	_ = runCommand(ctx, in.program(), "doctor")
	return nil
}

func (in *installer) uninstall(ctx context.Context) error {
	// First, so that no new pod of the RuntimeClass comes.
	if err := in.node.MarkNode(ctx, readyLabel, false, ""); err != nil {
		return fmt.Errorf("remove the node's label: %w", err)
	}
	// The node may have been set up under another prefix.
	if _, err := os.Stat(in.program()); err != nil {
		if _, err := (payload{in.program(): in.payload[in.program()]}).write(); err != nil {
			return err
		}
	}
	for _, manner := range []string{"--restart", "--check"} {
		if err := in.gpuguard(ctx, "uninstall", manner); err != nil {
			return err
		}
	}
	return errors.Join(in.payload.remove(), reloadServices(ctx, false))
}

func reloadServices(ctx context.Context, restart bool) error {
	if err := runCommand(ctx, "systemctl", "daemon-reload"); err != nil || !restart {
		return err
	}
	return runCommand(ctx, "systemctl", "try-restart", paths.GateUnit, paths.AgentUnit)
}

func (in *installer) program() string { return filepath.Join(in.prefix, "bin/gpuguard") }

func (in *installer) gpuguard(ctx context.Context, args ...string) error {
	return runCommand(ctx, in.program(), append(args, in.flags...)...)
}

func runCommand(ctx context.Context, program string, args ...string) error {
	command := exec.CommandContext(ctx, program, args...)
	command.Stdout, command.Stderr = os.Stdout, os.Stderr
	// It then rolls back.
	command.Cancel = func() error { return command.Process.Signal(syscall.SIGTERM) }
	if err := command.Run(); err != nil {
		return fmt.Errorf("%s %s: %w", filepath.Base(program), args[0], err)
	}
	return nil
}
