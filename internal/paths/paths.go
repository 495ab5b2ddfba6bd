// Package paths defines the files, sockets and names that gpuguard's processes share. They are not
// configurable, because a shim keeps running across upgrades and config changes.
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
	// Config is the operator's config file.
	Config = "/etc/gpuguard/config.toml"

	// Syslog is the socket on which journald or a syslog daemon listens.
	Syslog = "/dev/log"

	// Run is the directory for state that must not survive a reboot.
	Run = "/run/gpuguard"
	// AgentSocket is the socket of the agent's control service.
	AgentSocket = Run + "/agent.sock"
	// GateSocket is the gate's socket, which kubelet uses as its imageServiceEndpoint.
	GateSocket = Run + "/gate.sock"
	// ShimSockets is a directory with one control socket for each pod.
	ShimSockets = Run + "/shims"
	// Notices is a directory with one file for each source of notices.
	Notices = Run + "/notices"
	// NodeConfig is the file in which the agent publishes the parts of kubelet's config that the shims need.
	NodeConfig = Run + "/node.json"
	// GPUScan is the file in which the agent publishes what it has read from NVML.
	GPUScan = Run + "/gpus.json"
	// Ledger stores the disk reservations of the pulls that continue when the gate restarts.
	Ledger = Run + "/ledger.json"
	// Refusals is a directory with an empty file for each start that a shim has recently refused.
	Refusals = Run + "/refusals"
	// GateStarts stores the times at which the gate has started since its last clean shutdown.
	GateStarts = Run + "/gate-starts.json"

	// State is the directory for state that survives a reboot.
	State = "/var/lib/gpuguard"
	// Journal is the directory of the journal, which records stops and refusals.
	Journal = State + "/journal"
	// PullHistory stores the gate's history of images and their pulls.
	PullHistory = State + "/pulls.json"
	// InstallRecord stores the changes that "gpuguard install" has made.
	InstallRecord = State + "/install.json"
	// LastGoodConfig is a copy of the last valid config file.
	LastGoodConfig = State + "/last-good-config.toml"
)

// Exists reports whether a file or a directory exists at path.
func Exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
