package doctor

import (
	"context"
	"errors"

	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/eviction"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/internal/socket"
	"github.com/gpuguard/gpuguard/internal/units"
	"github.com/gpuguard/gpuguard/storage/api"
)

// checkGate checks that the gate runs and that kubelet uses it. If kubelet is configured to use
// the gate, the check runs even when Reserve is off, because kubelet still depends on the gate.
func (n *nodeState) checkGate(ctx context.Context) Finding {
	configured := socket.IsGate(n.kubelet.Startup.ImageEndpoint)
	if n.config.Reserve.Mode == config.Off && !configured {
		return newFinding(Skip, disabledDetail)
	}
	if _, err := api.PingMethod.Call(ctx, paths.GateSocket, struct{}{}); err != nil {
		return newFinding(Fail, "%v", err).
			withFix(`run "systemctl enable --now gpuguard-gate", and see "journalctl -u gpuguard-gate"`)
	}
	kubeletPID := int(n.kubelet.Startup.Process)
	if kubeletPID == 0 {
		return newFinding(Fail, "no kubelet is running").withFix(`start kubelet, or set reserve.mode = "off"`)
	}

	connected, err := api.WaitServes(ctx, paths.GateSocket, kubeletPID)
	switch {
	case err != nil:
		return newFinding(Fail, "%v", err).withFix(`run "systemctl restart gpuguard-gate"`)
	case !connected && configured:
		return newFinding(Fail, "kubelet started before its files were changed to use the gate, so no pull is checked").
			withFix("restart kubelet")
	case !connected:
		return newFinding(Fail, "kubelet does not use the gate, so no pull is checked").withFix("%s", reinstallAdvice)
	case !configured:
		return newFinding(Warn, "kubelet uses the gate, but its files no longer say so, as after kubeadm upgrade").
			withFix(`run "gpuguard install"`)
	}
	return newFinding(OK, "kubelet (PID %d) is connected to the gate", kubeletPID)
}

// checkEvictionThreshold is the "floor" check. The floor is the free space that the gate
// protects: kubelet's eviction threshold, or reserve.floor if that is set.
func (n *nodeState) checkEvictionThreshold(ctx context.Context) Finding {
	status, err := api.BudgetMethod.Call(ctx, paths.GateSocket, struct{}{})
	if errors.Is(err, api.ErrNoGate) {
		return newFinding(Skip, "%v", err)
	}
	if err != nil {
		return newFinding(Fail, "%v", err).withFix(`see "journalctl -u gpuguard-gate", and restart the gate`)
	}
	hasFloorSetting := n.config.Reserve.Floor != nil
	return checkDiskBudget(status, eviction.LoadNodeConfig(paths.NodeConfig), hasFloorSetting)
}

// checkDiskBudget checks that each filesystem has free space for pulls, and that the gate's
// threshold for images keeps pulls from causing evictions.
func checkDiskBudget(status api.Status, nodeConfig eviction.NodeConfig, hasFloorSetting bool) Finding {
	for _, filesystem := range status.Filesystems {
		space := filesystem.Bytes
		if space.Free <= space.Threshold+space.Margin {
			return newFinding(Fail, "%s has %s free, which leaves no space for pulls above the floor of %s (%s)",
				filesystem.Path, units.Bytes(space.Free), units.Bytes(space.Threshold), space.ThresholdSource).
				withFix(`free some space; "gpuguard status" shows which pods use it`)
		}
	}

	imageFS := status.Filesystems[0].Bytes
	kubeletBytes, kubeletThreshold := nodeConfig.HighestThreshold(imageFS.Capacity, eviction.ImageFSAvailable)
	kubeletThresholdsKnown := nodeConfig.Source != ""
	switch {
	case hasFloorSetting && kubeletThresholdsKnown && imageFS.Threshold < kubeletBytes:
		return newFinding(Fail, "%s is below kubelet's %s, so a pull can cause evictions", imageFS.ThresholdSource, kubeletThreshold).
			withFix("raise reserve.floor, or remove it")
	case !hasFloorSetting && status.Thresholds == api.AssumedThresholds:
		return newFinding(Warn, "kubelet's thresholds are not known, so %s is assumed", imageFS.ThresholdSource).
			withFix("set reserve.floor to kubelet's highest threshold for images")
	case imageFS.Threshold == 0:
		return newFinding(Warn, "kubelet has no threshold for images, so pulls may fill the disk up to the margin").
			withFix("set reserve.floor")
	}
	return newFinding(OK, "%s (%s), with thresholds from %s; %s is available for pulls",
		units.Bytes(imageFS.Threshold), imageFS.ThresholdSource, status.Thresholds, units.Bytes(imageFS.AvailableForPulls()))
}
