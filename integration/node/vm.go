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
	// VMCgroupsVariable is an environment variable. Set it to "v1" to boot the virtual machine with cgroup v1.
	VMCgroupsVariable = "GPUGUARD_VM_CGROUPS"

	// exchangeDir is where the virtual machine mounts the exchange directory, a temporary directory of the host.
	// The launcher puts the program there, and reads the program's exit status from there.
	exchangeDir = "/mnt/exchange"
)

// inVM reports whether this process runs inside the virtual machine.
func inVM() bool {
	_, err := os.Stat(exchangeDir + "/script")
	return err == nil
}

// launchVM runs this program in a virtual machine that has no network card, and returns its exit status.
// A service in the machine's image runs the script that it finds in the exchange directory.
func launchVM(opts Options) (int, error) {
	imageDir := filepath.Join(cacheDir(), "vm")
	qemu, qemuErr := debianProgram("qemu-system-x86_64")
	_, imageErr := os.Stat(imageDir + "/root.img")
	if qemuErr != nil || imageErr != nil {
		return 1, fmt.Errorf("%w: the virtual machine is not in %s; run make test-vm", ErrMissing, cacheDir())
	}
	if err := checkPrerequisites(VM); err != nil {
		return 1, err
	}
	if err := build(opts); err != nil {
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
	// The machine boots from a copy of the image, so its changes survive a reboot but do not affect later runs.
	disk := exchange + "/root.img"
	if output, err := exec.Command("cp", "--sparse=always", imageDir+"/root.img", disk).CombinedOutput(); err != nil {
		return 1, fmt.Errorf("copy the disk: %w: %s", err, output)
	}

	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	runErr := bootVM(ctx, qemu, imageDir, disk, exchange)
	for runErr == nil {
		// The file exists only if a test has requested another boot.
		if err := os.Remove(exchange + rebootFile); err != nil {
			break
		}
		runErr = bootVM(ctx, qemu, imageDir, disk, exchange)
	}

	text, _ := os.ReadFile(exchange + "/status")
	status, err := strconv.Atoi(strings.TrimSpace(string(text)))
	if err != nil {
		console, _ := os.ReadFile(exchange + "/console")
		return 1, errors.Join(fmt.Errorf("the virtual machine gave no result; its console:\n%s", console), runErr)
	}
	return status, nil
}

// bootVM boots the virtual machine once, and returns when it has powered off.
func bootVM(ctx context.Context, qemu, imageDir, disk, exchange string) error {
	command := exec.CommandContext(ctx, qemu, qemuArgs(imageDir, disk, exchange)...)
	command.Env = append(debianEnvironment(), "TMPDIR="+exchange, "QEMU_MODULE_DIR="+debianPath("usr/lib/*-linux-gnu/qemu"))
	command.Stdout = os.Stdout
	command.Stderr = os.Stderr
	command.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	// The kernel sends Pdeathsig when the thread that started the child exits, even if the process continues.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	return command.Run()
}

func qemuArgs(imageDir, disk, exchange string) []string {
	kernelArgs := "root=/dev/vda rw console=ttyS0 quiet panic=-1 mitigations=off"
	if os.Getenv(VMCgroupsVariable) == "v1" {
		kernelArgs += " systemd.unified_cgroup_hierarchy=0"
	}
	// The default is emulation. KVM does not work inside many virtual machines, and there it hangs instead of failing.
	accelerator := cmp.Or(os.Getenv("GPUGUARD_VM_ACCEL"), "tcg,thread=multi")
	monitor := qemuPath(exchange + "/monitor")
	return []string{
		"-accel", accelerator,
		"-machine", "q35",
		"-cpu", "Nehalem",
		"-smp", "2",
		"-m", "6144",
		"-nodefaults",
		"-display", "none",
		"-nic", "none",
		"-no-reboot",
		"-L", debianDir() + "/usr/share/qemu",
		"-L", debianDir() + "/usr/share/seabios",
		"-kernel", imageDir + "/vmlinuz",
		"-initrd", imageDir + "/initrd.img",
		"-append", kernelArgs,
		"-drive", "file=" + qemuPath(disk) + ",format=raw,if=virtio,cache=unsafe",
		"-virtfs", "local,mount_tag=cache,security_model=none,readonly=on,path=" + qemuPath(cacheDir()),
		"-virtfs", "local,mount_tag=exchange,security_model=none,path=" + qemuPath(exchange),
		"-serial", "file:" + exchange + "/console",
		"-serial", "stdio",
		// The third serial port is connected to QEMU's monitor, so that a test can power the machine off.
		"-chardev", "socket,id=monitor,server=on,wait=off,path=" + monitor,
		"-mon", "chardev=monitor,mode=control",
		"-chardev", "socket,id=guest,path=" + monitor,
		"-serial", "chardev:guest",
	}
}

// qemuPath escapes a path for a comma-separated QEMU option.
func qemuPath(path string) string { return strings.ReplaceAll(path, ",", ",,") }

// writeVMScript fills the exchange directory with the agent's systemd unit, a copy of this program, and the script that
// runs the copy.
func writeVMScript(exchange string) error {
	self, err := os.ReadFile("/proc/self/exe")
	if err != nil {
		return err
	}
	unit, err := shippedUnit(agentUnit)
	if err != nil {
		return err
	}
	if err := WriteFile(exchange+"/"+agentUnit, unit); err != nil {
		return err
	}
	if err := os.WriteFile(exchange+"/program", self, 0o700); err != nil {
		return err
	}
	return os.WriteFile(exchange+"/script", []byte(vmScript()), 0o600)
}

// vmScript returns a shell script that mounts the tool cache, runs this program, and records its exit status.
func vmScript() string {
	command := []string{"env", "-i", stageVariable + "=" + stageInside}
	command = append(command, environment()...)
	command = append(command, exchangeDir+"/program")
	command = append(command, argumentsForNode()...)
	cache := shellWords(cacheDir())
	return "mkdir -p" + cache + "\n" +
		"mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 cache" + cache + "\n" +
		shellWords(command...) + "\n" +
		"echo $? >" + exchangeDir + "/status\n"
}

// prepareVM sets up the mounts and the host name inside the virtual machine, as [runInit] does for a node in namespaces.
func prepareVM(opts Options) error {
	if !inVM() {
		return errors.New("refusing to change mounts outside the virtual machine; unset " + stageVariable)
	}
	// Only gpuguard's state survives a reboot. A bare node keeps everything, because it must recover by itself.
	if !opts.Bare {
		if err := removeAll("/var/lib/containerd", "/var/lib/kubelet", "/var/lib/cni", paths.Config); err != nil {
			return err
		}
	}
	// The machine's /run is mounted noexec. The driver gets a separate mount, as a real driver container has.
	if err := mkdirAndMount("tmpfs", filepath.Dir(DriverRoot), "tmpfs", 0, ""); err != nil {
		return err
	}
	if err := mountTmpfs("/proc/driver"); err != nil {
		return err
	}
	if err := unix.Sethostname([]byte(Name)); err != nil {
		return err
	}
	return writeHostsFile()
}
