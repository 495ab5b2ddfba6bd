#!/bin/sh
# Only a removal is checked. On an upgrade, dpkg and rpm pass a different argument.
set -e

case "$1" in
remove | 0)
	# Without the shim containerd discards running pods, and without the gate kubelet stops.
	if [ -z "${GPUGUARD_FORCE_REMOVAL:-}" ] && [ -x /usr/bin/gpuguard ] && ! /usr/bin/gpuguard uninstall --check; then
		echo 'To remove the package all the same, set GPUGUARD_FORCE_REMOVAL=1.' >&2
		exit 1
	fi
	systemctl disable gpuguard-gate.socket gpuguard-gate.service gpuguard-agent.service 2>/dev/null || true
	systemctl stop gpuguard-gate.socket gpuguard-gate.service gpuguard-agent.service 2>/dev/null || true
	;;
esac
