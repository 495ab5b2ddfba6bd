package doctor

import (
	"context"
	"net"

	"github.com/gpuguard/gpuguard/cmd/gpuguard/install"
	"github.com/gpuguard/gpuguard/hooks/notice/source"
	"github.com/gpuguard/gpuguard/internal/kubeapi"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/internal/units"
)

// checkAgent checks that the agent runs, and that it has credentials for the API server.
func (n *nodeState) checkAgent(ctx context.Context) Finding {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", paths.AgentSocket)
	if err != nil {
		return newFinding(Fail, "the agent is not running, so there are no notices or Events").
			withFix(`run "systemctl enable --now gpuguard-agent"`)
	}
	defer conn.Close()

	kubeconfig := n.config.Kubelet.Kubeconfig
	if kubeconfig == "" {
		kubeconfig = n.kubelet.Kubeconfig
	}
	if kubeconfig == "" {
		return newFinding(Warn, "kubelet's credentials were not found, so the agent cannot send Events or cordon the node").
			withFix("start kubelet, or set kubelet.kubeconfig")
	}
	if _, err := kubeapi.Config(kubeconfig); err != nil {
		return newFinding(Warn, "the agent cannot use kubelet's credentials: %v", err).withFix("set kubelet.kubeconfig")
	}
	return newFinding(OK, "the agent is running, with the credentials in %s", kubeconfig)
}

// checkShutdown checks that logind delays a shutdown for long enough, and that the agent holds a delay lock.
func (n *nodeState) checkShutdown(ctx context.Context) Finding {
	shutdownTime := n.config.Notices.ShutdownTime.Duration
	delayInOtherFiles, _ := install.LogindDelayWithoutInstaller()
	logind, err := source.QueryLogind(ctx)
	if err != nil {
		return newFinding(Warn, "logind does not answer, so the power button may do nothing: %v", err).
			withFix("install D-Bus and start systemd-logind")
	}

	delay := units.Seconds(logind.Delay)
	switch {
	case logind.Delay < shutdownTime:
		return newFinding(Fail, "logind delays a shutdown by %s, so kubelet stops before the %s of notices.shutdown_time are over",
			delay, units.Seconds(shutdownTime)).
			withFix(`run "gpuguard install", which raises InhibitDelayMaxSec; ` +
				`if a file already sets it high enough, run "systemctl kill -s HUP systemd-logind"`)
	case logind.Delay < min(delayInOtherFiles, source.MaxDelay):
		return newFinding(Fail, "logind delays a shutdown by %s, but a file that is not gpuguard's now asks for %s",
			delay, units.Seconds(delayInOtherFiles)).
			withFix(`run "gpuguard install", which removes gpuguard's own file`)
	case !logind.Locked:
		return newFinding(Fail, "the agent does not hold a logind delay lock").
			withFix(`run "systemctl restart gpuguard-agent"`)
	default:
		return newFinding(OK, "logind delays a shutdown by up to %s, and the agent holds a lock", delay)
	}
}
