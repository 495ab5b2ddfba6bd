package doctor

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/gpuguard/gpuguard/nvidia/allocation"
	"github.com/gpuguard/gpuguard/nvidia/allocation/podresources"
	"github.com/gpuguard/gpuguard/nvidia/inject"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

func (p *patient) checkDriver(context.Context) Finding {
	const regenerate = `run "nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml"`
	gpus := inventory.Usable(p.use.Host.GPUs)
	if p.useErr != nil && p.handlersErr == nil {
		return found(Fail, "%v", p.useErr).mend(`see whether "nvidia-smi" and "crictl pods" answer; a hung driver takes a reboot`)
	}
	if len(gpus) == 0 {
		return found(Warn, "%s lists no GPU", inventory.ProcDir).mend("install NVIDIA's driver, or load it with nvidia-smi")
	}
	hosts, hostErr := inject.LoadDriver(p.settings.Fence.CDISpecDirs)
	hostErr = cmp.Or(hostErr, hosts.Check(gpus))
	// Any program will do for the hook, which the handler's check looks for.
	scanned := inject.ScannedDriver(p.use.Scan.Spec, "/proc/self/exe")
	scanErr := scanned.Check(gpus)
	if !scanned.Found() {
		scanErr = fmt.Errorf("the agent has made none (%s)", cmp.Or(strings.Join(p.use.Scan.Errors, "; "), "it has not found the driver's libraries"))
	}
	driver := fmt.Sprintf("%d GPUs, driver %s", len(gpus), cmp.Or(p.use.Scan.DriverVersion, "of unknown version"))
	switch {
	case hosts.Found() && hostErr == nil:
		return found(OK, "%s, with the host's CDI spec", driver)
	case scanErr == nil && hostErr == nil:
		return found(OK, "%s, with the agent's CDI spec", driver)
	case scanErr == nil:
		return found(Warn, "the agent's CDI spec stands in for the host's: %v", hostErr).mend("%s, or delete the host's spec", regenerate)
	}
	return found(Fail, "no CDI spec describes the GPUs: %v", cmp.Or(hostErr, scanErr)).mend("start the agent and set fence.driver_roots to where the driver is, or %s", regenerate)
}

func (p *patient) checkAllocations(ctx context.Context) Finding {
	if p.useErr != nil || p.kubelet.Startup.Process == 0 {
		return found(Skip, "that takes a running kubelet, and the lists of GPUs and pods")
	}
	listing, err := podresources.List(ctx, p.settings.Kubelet.LoadRootDir())
	if err != nil {
		return found(Fail, "%v", err).mend("start the agent, which finds kubelet's directory, or set kubelet.root_dir")
	}
	if err := p.use.Err(); err != nil {
		return found(Fail, "%v", err).mend("see that the driver lists the device plugin's GPUs; if kubelet's file is at fault, restart kubelet, or upgrade gpuguard")
	}
	withGPUs := 0
	for _, pod := range p.use.Pods {
		// A pod that has just ended or been replaced is not listed, or twice.
		listed, _ := listing.Of(pod.Sandbox.Pod)
		if missing := allocation.Missing(pod.Record.Allocations, listed); len(missing) > 0 {
			return found(Fail, "PodResources gives pod %s %s, and kubelet's files do not", pod, some(missing)).
				mend("restart kubelet, which writes them anew; if they still differ, upgrade gpuguard for this kubelet")
		}
		if len(pod.Devices.GPUs) > 0 {
			withGPUs++
		}
	}
	return found(OK, "kubelet's files agree with PodResources (pods with GPUs: %d)", withGPUs)
}

func (p *patient) checkPrivilegedPods(context.Context) Finding {
	if p.useErr != nil {
		return found(Skip, "%v", p.useErr)
	}
	var unfenced, unknown, others []string
	for _, pod := range p.use.Pods {
		switch {
		case slices.Contains(p.settings.Fence.ExemptNamespaces, pod.Namespace):
		case pod.Unfenced():
			unfenced = append(unfenced, pod.String())
		case !pod.Guarded && (pod.InspectErr != nil || pod.Privileged && pod.Err != nil):
			unknown = append(unknown, pod.String())
		case pod.Privileged && !pod.Guarded:
			others = append(others, pod.String())
		}
	}
	switch {
	case len(unfenced) > 0:
		return found(Fail, "privileged GPU pods outside the RuntimeClass can open every GPU: %s", some(unfenced)).
			mend(`give them "runtimeClassName: gpuguard", or add their namespace to fence.exempt_namespaces`)
	case len(unknown) > 0:
		return found(Warn, "these run outside the RuntimeClass, and may be privileged GPU pods: %s", some(unknown)).mend("run this again, and see the check of allocations")
	case len(others) > 0:
		return found(OK, "none with GPUs runs outside the RuntimeClass; these have asked for none, but can open all: %s", some(others))
	}
	return found(OK, "none runs outside the RuntimeClass")
}
