package node

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

const (
	// rebootFile is a path in the exchange directory. If the file exists when the virtual machine has powered off,
	// the launcher boots the machine again.
	rebootFile = "/reboot"
	// bootsFile holds the number of reboots so far.
	bootsFile = exchangeDir + "/boots"
	// monitorPort is the serial port of the virtual machine that is connected to QEMU's monitor.
	monitorPort = "/dev/ttyS2"
	agentUnit   = "gpuguard-agent.service"
)

// Reboots returns how many times the tests have rebooted the virtual machine.
func Reboots() int {
	text, _ := os.ReadFile(bootsFile)
	count, _ := strconv.Atoi(string(text))
	return count
}

// MountHostVolume mounts a directory of the host on dir in the virtual machine.
// Like a network volume, it keeps its files when the machine loses power.
func MountHostVolume(t *testing.T, dir string) {
	t.Helper()
	require.NoError(t, os.MkdirAll(exchangeDir+dir, 0o777))
	require.NoError(t, mkdirAndMount(exchangeDir+dir, dir, "", unix.MS_BIND, ""))
}

// AgentUnderSystemd restarts the agent as a service of the virtual machine's systemd, with the unit that is shipped.
// It returns when the agent holds its delay lock.
func (n *Node) AgentUnderSystemd(t *testing.T) {
	t.Helper()
	n.Agent.Stop(syscall.SIGTERM)
	Must(t, Run, "cp", exchangeDir+"/"+agentUnit, "/run/systemd/system/")
	Must(t, Run, "systemctl", "daemon-reload")
	Must(t, Run, "systemctl", "start", agentUnit)
	require.NoError(t, Eventually(t.Context(), Timeout(), "the agent's delay lock", func() error {
		locks, err := Run(t.Context(), "systemd-inhibit", "--list")
		if err != nil {
			return err
		}
		if !strings.Contains(locks, "gpuguard") {
			return fmt.Errorf("logind has %s", locks)
		}
		return nil
	}))
}

// PressPowerButton shuts the virtual machine down cleanly. Like [Reboot], it does not return.
func PressPowerButton(t *testing.T) {
	t.Helper()
	Reboot(t, func() { sendQEMUCommand(t, "system_powerdown") })
}

// CutPower turns the virtual machine off without a shutdown, so data that has not reached the disk is lost.
// Like [Reboot], it does not return.
func CutPower(t *testing.T) {
	t.Helper()
	Reboot(t, func() { sendQEMUCommand(t, "quit") })
}

// Reboot calls turnOff, which must turn the virtual machine off, and does not return.
// The machine then boots again, and the tests run again from the start.
func Reboot(t *testing.T, turnOff func()) {
	t.Helper()
	require.False(t, t.Failed(), "not rebooting: the test has failed, and the next boot would not report that")
	require.NoError(t, WriteFile(bootsFile, strconv.Itoa(Reboots()+1)))
	require.NoError(t, WriteFile(exchangeDir+rebootFile, ""))
	defer os.Remove(exchangeDir + rebootFile)
	turnOff()
	time.Sleep(Timeout())
	t.Fatal("the machine is still on")
}

// sendQEMUCommand sends a QMP command to QEMU from inside the virtual machine.
func sendQEMUCommand(t *testing.T, command string) {
	t.Helper()
	port, err := os.OpenFile(monitorPort, os.O_RDWR|unix.O_NOCTTY, 0)
	require.NoError(t, err)
	t.Cleanup(func() { _ = port.Close() })
	// Turn off echo, or the port would send the monitor's greeting back to the monitor.
	Must(t, Run, "stty", "--file", monitorPort, "raw", "-echo")
	// The byte 0xff resets the monitor's JSON parser.
	_, err = fmt.Fprintf(port, "\xff"+`{"execute": "qmp_capabilities"} {"execute": %q}`+"\n", command)
	require.NoError(t, err)
}
