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

func (p *nodeState) checkDriver(context.Context) Finding {
	const regenerate = `run "nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml"`
	gpus := inventory.Usable(p.usage.Host.GPUs)
	if p.usageErr != nil && p.handlersErr == nil {
		return newFinding(Fail, "%v", p.usageErr).withFix(`see whether "nvidia-smi" and "crictl pods" answer; a hung driver takes a reboot`)
	}
	if len(gpus) == 0 {
		return newFinding(Warn, "%s lists no GPU", inventory.ProcDir).withFix("install NVIDIA's driver, or load it with nvidia-smi")
	}
	hosts, hostErr := inject.LoadDriver(p.config.Fence.CDISpecDirs)
	hostErr = cmp.Or(hostErr, hosts.Check(gpus))
	// Any program will do for the hook, which the handler's check looks for.
	scanned := inject.ScannedDriver(p.usage.Scan.Spec, "/proc/self/exe")
	scanErr := scanned.Check(gpus)
	if !scanned.Found() {
		scanErr = fmt.Errorf("the agent has made none (%s)", cmp.Or(strings.Join(p.usage.Scan.Errors, "; "), "it has not found the driver's libraries"))
	}
	driver := fmt.Sprintf("%d GPUs, driver %s", len(gpus), cmp.Or(p.usage.Scan.DriverVersion, "of unknown version"))
	switch {
	case hosts.Found() && hostErr == nil:
		return newFinding(OK, "%s, with the host's CDI spec", driver)
	case scanErr == nil && hostErr == nil:
		return newFinding(OK, "%s, with the agent's CDI spec", driver)
	case scanErr == nil:
		return newFinding(Warn, "the agent's CDI spec stands in for the host's: %v", hostErr).withFix("%s, or delete the host's spec", regenerate)
	}
	return newFinding(Fail, "no CDI spec describes the GPUs: %v", cmp.Or(hostErr, scanErr)).withFix("start the agent and set fence.driver_roots to where the driver is, or %s", regenerate)
}

func (p *nodeState) checkAllocations(ctx context.Context) Finding {
	if p.usageErr != nil || p.kubelet.Startup.Process == 0 {
		return newFinding(Skip, "that takes a running kubelet, and the lists of GPUs and pods")
	}
	listing, err := podresources.List(ctx, p.config.Kubelet.LoadRootDir())
	if err != nil {
		return newFinding(Fail, "%v", err).withFix("start the agent, which finds kubelet's directory, or set kubelet.root_dir")
	}
	if err := p.usage.Err(); err != nil {
		return newFinding(Fail, "%v", err).withFix("see that the driver lists the device plugin's GPUs; if kubelet's file is at fault, restart kubelet, or upgrade gpuguard")
	}
	withGPUs := 0
	for _, pod := range p.usage.Pods {
		// A pod that has just ended or been replaced is not listed, or twice.
		listed, _ := listing.Of(pod.Sandbox.Pod)
		if missing := allocation.Missing(pod.Record.Allocations, listed); len(missing) > 0 {
			return newFinding(Fail, "PodResources gives pod %s %s, and kubelet's files do not", pod, joinFirstFew(missing)).
				withFix("restart kubelet, which writes them anew; if they still differ, upgrade gpuguard for this kubelet")
		}
		if len(pod.Devices.GPUs) > 0 {
			withGPUs++
		}
	}
	return newFinding(OK, "kubelet's files agree with PodResources (pods with GPUs: %d)", withGPUs)
}

func (p *nodeState) checkPrivilegedPods(context.Context) Finding {
	if p.usageErr != nil {
		return newFinding(Skip, "%v", p.usageErr)
	}
	var unfenced, unknown, others []string
	for _, pod := range p.usage.Pods {
		switch {
		case slices.Contains(p.config.Fence.ExemptNamespaces, pod.Namespace):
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
		return newFinding(Fail, "privileged GPU pods outside the RuntimeClass can open every GPU: %s", joinFirstFew(unfenced)).
			withFix(`give them "runtimeClassName: gpuguard", or add their namespace to fence.exempt_namespaces`)
	case len(unknown) > 0:
		return newFinding(Warn, "these run outside the RuntimeClass, and may be privileged GPU pods: %s", joinFirstFew(unknown)).withFix("run this again, and see the check of allocations")
	case len(others) > 0:
		return newFinding(OK, "none with GPUs runs outside the RuntimeClass; these have asked for none, but can open all: %s", joinFirstFew(others))
	}
	return newFinding(OK, "none runs outside the RuntimeClass")
}
