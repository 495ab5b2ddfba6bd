#!/bin/sh
# dpkg passes an action and the previous version. rpm passes the number of versions that are now installed.
set -e

case "$1:${2:-}" in
configure: | 1:)
	systemctl daemon-reload 2>/dev/null || true
	echo 'To set this node up for gpuguard, run: gpuguard install --restart'
	;;
configure:* | [2-9]:)
	# Running pods keep their shims, and the gate's socket holds kubelet's calls meanwhile.
	if systemctl daemon-reload 2>/dev/null; then
		systemctl try-restart gpuguard-gate.service gpuguard-agent.service || true
	fi
	;;
esac
