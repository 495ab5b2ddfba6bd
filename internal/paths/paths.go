// Package paths names the places where gpuguard's processes meet. They are
// fixed, because a shim outlives both upgrades and changes of settings.
package paths

import "os"

// The names of gpuguard's binaries, which are installed in one directory.
const (
	ShimBinary = "containerd-shim-gpuguard-v2"
	HookBinary = "gpuguard-hook"
)

// The names of gpuguard's systemd units.
const (
	AgentUnit      = "gpuguard-agent.service"
	GateUnit       = "gpuguard-gate.service"
	GateSocketUnit = "gpuguard-gate.socket"
)

const (
	// Config is the operator's settings file.
	Config = "/etc/gpuguard/config.toml"

	// Syslog is where journald or a syslog daemon listens.
	Syslog = "/dev/log"

	// Run holds what must not survive a reboot.
	Run = "/run/gpuguard"
	// AgentSocket serves the agent's control service.
	AgentSocket = Run + "/agent.sock"
	// GateSocket is kubelet's imageServiceEndpoint.
	GateSocket = Run + "/gate.sock"
	// ShimSockets has one control socket for each pod.
	ShimSockets = Run + "/shims"
	// Notices has one file for each source of notices.
	Notices = Run + "/notices"
	// NodeConfig is what the agent has learnt about kubelet.
	NodeConfig = Run + "/node.json"
	// GPUScan is what the agent has learnt from NVML.
	GPUScan = Run + "/gpus.json"
	// Ledger has the reservations of the pulls that outlive the gate.
	Ledger = Run + "/ledger.json"
	// Refusals has an empty file for each start that a shim has lately refused.
	Refusals = Run + "/refusals"
	// GateStarts has the times of the gate's starts since it last stopped in good order.
	GateStarts = Run + "/gate-starts.json"

	// State holds what survives a reboot.
	State = "/var/lib/gpuguard"
	// Journal is the directory of the record of stops and refusals.
	Journal = State + "/journal"
	// PullHistory is what the gate remembers of images and their pulls.
	PullHistory = State + "/pulls.json"
	// InstallRecord is what "gpuguard install" has changed.
	InstallRecord = State + "/install.json"
	// LastGoodConfig is a copy of the last settings file that was valid.
	LastGoodConfig = State + "/last-good-config.toml"
)

// Exists reports whether a file or a directory exists at path.
func Exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
