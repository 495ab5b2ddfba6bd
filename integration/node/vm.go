package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/gpuguard/gpuguard/internal/paths"
)

const (
	// VMCgroupsVariable is "v1" for a machine that boots on the old hierarchy.
	VMCgroupsVariable = "GPUGUARD_VM_CGROUPS"

	// exchangeDir is where the machine's image mounts the run's own directory.
	exchangeDir = "/mnt/exchange"
)

// launchVM runs this program in a virtual machine that has no network card. The
// image's one service runs the script that it finds in the exchange directory.
func launchVM(opts Options) (int, error) {
	image := filepath.Join(cacheDir(), "vm")
	qemu, err := debianProgram("qemu-system-x86_64")
	if _, statErr := os.Stat(image + "/root.img"); err != nil || statErr != nil {
		return 1, fmt.Errorf("%w: the virtual machine is not in %s; run make test-vm", ErrMissing, cacheDir())
	}
	if err := errors.Join(checkPrerequisites(VM), build(opts)); err != nil {
		return 1, err
	}
	exchange, err := os.MkdirTemp("", "gpuguard-vm-")
	if err != nil {
		return 1, err
	}
	defer os.RemoveAll(exchange)
	if err := writeVMScript(exchange); err != nil {
		return 1, err
	}

	// The disk is a copy, which outlasts a reboot but not the run.
	disk := exchange + "/root.img"
	if output, err := exec.Command("cp", "--sparse=always", image+"/root.img", disk).CombinedOutput(); err != nil {
		return 1, fmt.Errorf("copy the disk: %w: %s", err, output)
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	runErr := bootVM(ctx, qemu, image, disk, exchange)
	for runErr == nil && os.Remove(exchange+rebootFile) == nil {
		runErr = bootVM(ctx, qemu, image, disk, exchange)
	}

	text, _ := os.ReadFile(exchange + "/status")
	status, err := strconv.Atoi(strings.TrimSpace(string(text)))
	if err != nil {
		console, _ := os.ReadFile(exchange + "/console")
		return 1, errors.Join(fmt.Errorf("the virtual machine gave no result; its console:\n%s", console), runErr)
	}
	return status, nil
}

// bootVM returns when the machine is off.
func bootVM(ctx context.Context, qemu, image, disk, exchange string) error {
	kernelArgs := "root=/dev/vda rw console=ttyS0 quiet panic=-1 mitigations=off"
	if os.Getenv(VMCgroupsVariable) == "v1" {
		kernelArgs += " systemd.unified_cgroup_hierarchy=0"
	}
	monitor := qemuPath(exchange + "/monitor")
	// KVM is no use inside many virtual machines, and then hangs in place of failing.
	command := exec.CommandContext(ctx, qemu, "-accel", cmp.Or(os.Getenv("GPUGUARD_VM_ACCEL"), "tcg,thread=multi"),
		"-machine", "q35", "-cpu", "Nehalem", "-smp", "2", "-m", "6144", "-nodefaults", "-display", "none", "-nic", "none", "-no-reboot",
		"-L", debianDir()+"/usr/share/qemu", "-L", debianDir()+"/usr/share/seabios",
		"-kernel", image+"/vmlinuz", "-initrd", image+"/initrd.img", "-append", kernelArgs,
		"-drive", "file="+qemuPath(disk)+",format=raw,if=virtio,cache=unsafe",
		"-virtfs", "local,mount_tag=cache,security_model=none,readonly=on,path="+qemuPath(cacheDir()),
		"-virtfs", "local,mount_tag=exchange,security_model=none,path="+qemuPath(exchange),
		"-serial", "file:"+exchange+"/console", "-serial", "stdio",
		// The third serial port leads to QEMU's monitor, so that a test can reach for the power.
		"-chardev", "socket,id=monitor,server=on,wait=off,path="+monitor, "-mon", "chardev=monitor,mode=control",
		"-chardev", "socket,id=guest,path="+monitor, "-serial", "chardev:guest")
	command.Env = append(debianEnvironment(), "TMPDIR="+exchange, "QEMU_MODULE_DIR="+debianPath("usr/lib/*-linux-gnu/qemu"))
	command.Stdout, command.Stderr = os.Stdout, os.Stderr
	// Pdeathsig follows the thread, not the process.
	command.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	return command.Run()
}

func qemuPath(path string) string { return strings.ReplaceAll(path, ",", ",,") }

func shellWords(words ...string) (line string) {
	for _, word := range words {
		line += " '" + strings.ReplaceAll(word, "'", `'\''`) + "'"
	}
	return line
}

func writeVMScript(exchange string) error {
	self, err := os.ReadFile("/proc/self/exe")
	if err != nil {
		return err
	}
	program := append(append([]string{"env", "-i", stageVariable + "=" + stageInside}, environment()...), exchangeDir+"/program")
	for _, arg := range os.Args[1:] {
		// The go command's own files are not there.
		if !strings.HasPrefix(arg, "-test.testlogfile") {
			program = append(program, arg)
		}
	}
	script := fmt.Sprintf("mkdir -p%[1]s\nmount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 cache%[1]s\n%s\necho $? >%s/status\n",
		shellWords(cacheDir()), shellWords(program...), exchangeDir)
	unit, err := shippedUnit(agentUnit)
	return errors.Join(err, WriteFile(exchange+"/"+agentUnit, unit), os.WriteFile(exchange+"/program", self, 0o700), os.WriteFile(exchange+"/script", []byte(script), 0o600))
}

// prepareVM does what a node in namespaces has its PID 1 do.
func prepareVM(opts Options) error {
	if !inVM() {
		return errors.New("refusing to change mounts outside the virtual machine; unset " + stageVariable)
	}
	// Only gpuguard's own state is to outlast a reboot, unless the node is to come back by itself.
	if !opts.Bare {
		if err := errors.Join(os.RemoveAll("/var/lib/containerd"), os.RemoveAll("/var/lib/kubelet"), os.RemoveAll("/var/lib/cni"), os.RemoveAll(paths.Config)); err != nil {
			return err
		}
	}
	// Its /run is noexec, and a driver container's root a mount of its own.
	err := mkdirAndMount("tmpfs", filepath.Dir(DriverRoot), "tmpfs", 0, "")
	return errors.Join(err, mountTmpfs("/proc/driver"), unix.Sethostname([]byte(Name)), WriteFile("/etc/hosts", "127.0.0.1 localhost "+Name+"\n"))
}
