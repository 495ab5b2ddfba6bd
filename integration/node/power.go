package node

import (
	"errors"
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
	// rebootFile, in the exchange directory, has the program run again once the machine is off.
	rebootFile  = "/reboot"
	bootsFile   = exchangeDir + "/boots"
	monitorPort = "/dev/ttyS2"
	agentUnit   = "gpuguard-agent.service"
)

// Reboots returns how often a test has taken the virtual machine's power away.
func Reboots() int {
	text, _ := os.ReadFile(bootsFile)
	count, _ := strconv.Atoi(string(text))
	return count
}

// KeepOffTheMachine makes a directory of the virtual machine one that outlasts it, like a network volume.
func KeepOffTheMachine(t *testing.T, dir string) {
	t.Helper()
	require.NoError(t, errors.Join(os.MkdirAll(exchangeDir+dir, 0o777), mkdirAndMount(exchangeDir+dir, dir, "", unix.MS_BIND, "")))
}

// AgentUnderSystemd hands the agent to the virtual machine's systemd, with the unit that is shipped.
func (n *Node) AgentUnderSystemd(t *testing.T) {
	t.Helper()
	n.Agent.Stop(syscall.SIGTERM)
	Must(t, Run, "cp", exchangeDir+"/"+agentUnit, "/run/systemd/system/")
	Must(t, Run, "systemctl", "daemon-reload")
	Must(t, Run, "systemctl", "start", agentUnit)
	require.NoError(t, Eventually(t.Context(), Timeout(), "the agent's delay lock", func() error {
		locks, err := Run(t.Context(), "systemd-inhibit", "--list")
		if err == nil && !strings.Contains(locks, "gpuguard") {
			return fmt.Errorf("logind has %s", locks)
		}
		return err
	}))
}

// PressPowerButton does not return. The tests run again in the next boot.
func PressPowerButton(t *testing.T) {
	t.Helper()
	Reboot(t, func() { sendQEMUCommand(t, "system_powerdown") })
}

// CutPower is [PressPowerButton] with no shutdown: what has not reached the disk is lost.
func CutPower(t *testing.T) {
	t.Helper()
	Reboot(t, func() { sendQEMUCommand(t, "quit") })
}

// Reboot is [PressPowerButton] for any other way to turn the machine off.
func Reboot(t *testing.T, turnOff func()) {
	t.Helper()
	require.False(t, t.Failed(), "the next boot would forget that")
	require.NoError(t, errors.Join(WriteFile(bootsFile, strconv.Itoa(Reboots()+1)), WriteFile(exchangeDir+rebootFile, "")))
	defer os.Remove(exchangeDir + rebootFile)
	turnOff()
	time.Sleep(Timeout())
	t.Fatal("the machine is still on")
}

func sendQEMUCommand(t *testing.T, command string) {
	t.Helper()
	port, err := os.OpenFile(monitorPort, os.O_RDWR|unix.O_NOCTTY, 0)
	require.NoError(t, err)
	t.Cleanup(func() { _ = port.Close() })
	// The port would echo the monitor's greeting back to it.
	Must(t, Run, "stty", "--file", monitorPort, "raw", "-echo")
	// This byte resets the monitor's parser.
	_, err = fmt.Fprintf(port, "\xff"+`{"execute": "qmp_capabilities"} {"execute": %q}`+"\n", command)
	require.NoError(t, err)
}
