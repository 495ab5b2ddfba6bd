package doctor

import (
	"context"
	"errors"
	"net"

	"github.com/gpuguard/gpuguard/cmd/gpuguard/install"
	"github.com/gpuguard/gpuguard/hooks/notice/source"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/eviction"
	"github.com/gpuguard/gpuguard/internal/kubeapi"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/internal/socket"
	"github.com/gpuguard/gpuguard/internal/units"
	"github.com/gpuguard/gpuguard/storage/api"
)

func (p *nodeState) checkAgent(ctx context.Context) Finding {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", paths.AgentSocket)
	if err != nil {
		return newFinding(Fail, "it is not running, so there are no notices or Events").withFix(`run "systemctl enable --now gpuguard-agent"`)
	}
	defer conn.Close()
	kubeconfig := p.config.Kubelet.Kubeconfig
	if kubeconfig == "" {
		kubeconfig = p.kubelet.Kubeconfig
	}
	if kubeconfig == "" {
		return newFinding(Warn, "it knows no credentials of kubelet's, so it sends no Events and cordons nothing").withFix("start kubelet, or set kubelet.kubeconfig")
	}
	if _, err := kubeapi.Config(kubeconfig); err != nil {
		return newFinding(Warn, "it cannot use kubelet's credentials: %v", err).withFix("set kubelet.kubeconfig")
	}
	return newFinding(OK, "it runs, with the credentials in %s", kubeconfig)
}

// checkGate runs with Reserve off too, since a kubelet may still depend on the gate.
func (p *nodeState) checkGate(ctx context.Context) Finding {
	k := p.kubelet.Startup
	filed := socket.IsGate(k.ImageEndpoint)
	if p.config.Reserve.Mode == config.Off && !filed {
		return newFinding(Skip, "off in the settings")
	}
	if _, err := api.PingMethod.Call(ctx, paths.GateSocket, struct{}{}); err != nil {
		return newFinding(Fail, "%v", err).withFix(`run "systemctl enable --now gpuguard-gate", and see "journalctl -u gpuguard-gate"`)
	}
	if k.Process == 0 {
		return newFinding(Fail, "no kubelet is running").withFix(`start it, or set reserve.mode = "off"`)
	}
	switch uses, err := api.WaitServes(ctx, paths.GateSocket, int(k.Process)); {
	case err != nil:
		return newFinding(Fail, "%v", err).withFix(`run "systemctl restart gpuguard-gate"`)
	case !uses && filed:
		return newFinding(Fail, "kubelet's files name the gate, but it began before that, and no pull is checked").withFix("restart kubelet")
	case !uses:
		return newFinding(Fail, "kubelet does not use the gate, so no pull is checked").withFix("%s", reinstallAdvice)
	case !filed:
		return newFinding(Warn, "kubelet uses the gate, but its files no longer say so, as after kubeadm upgrade").withFix(`run "gpuguard install"`)
	}
	return newFinding(OK, "kubelet (PID %d) is connected to it", k.Process)
}

func (p *nodeState) checkFloor(ctx context.Context) Finding {
	status, err := api.BudgetMethod.Call(ctx, paths.GateSocket, struct{}{})
	if errors.Is(err, api.ErrNoGate) {
		return newFinding(Skip, "%v", err)
	}
	if err != nil {
		return newFinding(Fail, "%v", err).withFix(`see "journalctl -u gpuguard-gate", and restart the gate`)
	}
	return checkThresholdsAndFreeSpace(status, eviction.LoadNodeConfig(paths.NodeConfig), p.config.Reserve.Floor != nil)
}

func checkThresholdsAndFreeSpace(status api.Status, kubelets eviction.NodeConfig, overridden bool) Finding {
	for _, filesystem := range status.Filesystems {
		if room := filesystem.Bytes; room.Free <= room.Threshold+room.Margin {
			return newFinding(Fail, "%s has %s free, which leaves no pull any room above the floor of %s (%s)",
				filesystem.Path, units.Bytes(room.Free), units.Bytes(room.Threshold), room.ThresholdSource).withFix(`free some space; "gpuguard status" shows which pods use it`)
		}
	}
	images := status.Filesystems[0].Bytes
	evicts, threshold := kubelets.HighestThreshold(images.Capacity, eviction.ImageFSAvailable)
	switch {
	case overridden && images.Threshold < evicts && kubelets.Source != "":
		return newFinding(Fail, "%s is below kubelet's %s, so a pull can cause evictions", images.ThresholdSource, threshold).withFix("raise reserve.floor, or remove it")
	case !overridden && status.Thresholds == api.AssumedThresholds:
		return newFinding(Warn, "kubelet's thresholds are not known, so %s is assumed", images.ThresholdSource).withFix("set reserve.floor to kubelet's highest threshold for images")
	case images.Threshold == 0:
		return newFinding(Warn, "kubelet has no threshold for images, so pulls may fill the disk up to the margin").withFix("set reserve.floor")
	}
	return newFinding(OK, "%s (%s), with thresholds from %s; pulls can have %s", units.Bytes(images.Threshold), images.ThresholdSource, status.Thresholds, units.Bytes(images.AvailableForPulls()))
}

func (p *nodeState) checkShutdown(ctx context.Context) Finding {
	wanted := p.config.Notices.ShutdownTime.Duration
	others, _ := install.LogindDelayWithoutInstaller()
	switch logind, err := source.QueryLogind(ctx); {
	case err != nil:
		return newFinding(Warn, "logind does not answer, so the power button may do nothing: %v", err).withFix("install D-Bus and start systemd-logind")
	case logind.Delay < wanted:
		return newFinding(Fail, "logind delays a shutdown by %s, so kubelet stops before the %s of notices.shutdown_time are over", units.Seconds(logind.Delay), units.Seconds(wanted)).
			withFix(`run "gpuguard install", which raises InhibitDelayMaxSec; if a file has it already, run "systemctl kill -s HUP systemd-logind"`)
	case logind.Delay < min(others, source.MaxDelay):
		return newFinding(Fail, "logind delays a shutdown by %s, but a file that is not gpuguard's now asks for %s", units.Seconds(logind.Delay), units.Seconds(others)).
			withFix(`run "gpuguard install", which takes its own file out`)
	case !logind.Locked:
		return newFinding(Fail, "the agent holds no delay lock of logind's").withFix(`run "systemctl restart gpuguard-agent"`)
	default:
		return newFinding(OK, "logind delays a shutdown by up to %s, and the agent holds a lock", units.Seconds(logind.Delay))
	}
}
