package doctor

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"github.com/gpuguard/gpuguard/nvidia/allocation"
	"github.com/gpuguard/gpuguard/nvidia/allocation/podresources"
	"github.com/gpuguard/gpuguard/nvidia/inject"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

// checkDriver checks that the node has GPUs, and that a CDI spec describes them: either the
// host's spec, or the spec that the agent generates.
func (n *nodeState) checkDriver(context.Context) Finding {
	const regenerateAdvice = `run "nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml"`
	if n.usageErr != nil && n.handlersErr == nil {
		return newFinding(Fail, "%v", n.usageErr).
			withFix(`check whether "nvidia-smi" and "crictl pods" respond; a hung driver needs a reboot`)
	}
	gpus := inventory.Usable(n.usage.Host.GPUs)
	if len(gpus) == 0 {
		return newFinding(Warn, "%s lists no GPU", inventory.ProcDir).
			withFix("install NVIDIA's driver, or load it with nvidia-smi")
	}

	// hostSpecErr is nil if the host has no spec.
	hostSpec, hostSpecErr := inject.LoadDriver(n.config.Fence.CDISpecDirs)
	if hostSpecErr == nil {
		hostSpecErr = hostSpec.Check(gpus)
	}
	agentSpecErr := n.validateAgentSpec(gpus)

	summary := fmt.Sprintf("%d GPUs, driver %s", len(gpus), cmp.Or(n.usage.Scan.DriverVersion, "of unknown version"))
	switch {
	case hostSpec.Found() && hostSpecErr == nil:
		return newFinding(OK, "%s, with the host's CDI spec", summary)
	case agentSpecErr == nil && hostSpecErr == nil:
		return newFinding(OK, "%s, with the agent's CDI spec", summary)
	case agentSpecErr == nil:
		return newFinding(Warn, "the agent's CDI spec is used instead of the host's spec: %v", hostSpecErr).
			withFix("%s, or delete the host's spec", regenerateAdvice)
	}
	return newFinding(Fail, "no CDI spec describes the GPUs: %v", cmp.Or(hostSpecErr, agentSpecErr)).
		withFix("start the agent and set fence.driver_roots to where the driver is, or %s", regenerateAdvice)
}

// validateAgentSpec returns an error if the agent has generated no CDI spec, or if a
// container with the GPUs could not start with that spec.
func (n *nodeState) validateAgentSpec(gpus []inventory.GPU) error {
	// Any existing program can serve as the hook here. checkHandler looks for the real hook.
	agentSpec := inject.ScannedDriver(n.usage.Scan.Spec, "/proc/self/exe")
	if !agentSpec.Found() {
		reason := cmp.Or(strings.Join(n.usage.Scan.Errors, "; "), "it has not found the driver's libraries")
		return fmt.Errorf("the agent has not generated a spec (%s)", reason)
	}
	return agentSpec.Check(gpus)
}

// checkAllocations checks that kubelet's files, which the shim reads, list every GPU that
// kubelet's PodResources API lists.
func (n *nodeState) checkAllocations(ctx context.Context) Finding {
	if n.usageErr != nil || n.kubelet.Startup.Process == 0 {
		return newFinding(Skip, "this check needs a running kubelet, and the lists of GPUs and pods")
	}
	listing, err := podresources.List(ctx, n.config.Kubelet.LoadRootDir())
	if err != nil {
		return newFinding(Fail, "%v", err).
			withFix("start the agent, which finds kubelet's directory, or set kubelet.root_dir")
	}
	if err := n.usage.Err(); err != nil {
		return newFinding(Fail, "%v", err).
			withFix("check that the driver lists the device plugin's GPUs; " +
				"if the error is in kubelet's file, restart kubelet, or upgrade gpuguard")
	}

	podsWithGPUs := 0
	for _, pod := range n.usage.Pods {
		// The error is ignored because a pod that has just ended or been replaced can be
		// missing from the listing, or be in it twice.
		listed, _ := listing.Of(pod.Pod)
		if missing := allocation.Missing(pod.Record.Allocations, listed); len(missing) > 0 {
			return newFinding(Fail, "PodResources gives pod %s %s, and kubelet's files do not", pod, joinFirstFew(missing)).
				withFix("restart kubelet, which rewrites its files; if they still differ, upgrade gpuguard for this kubelet")
		}
		if len(pod.Devices.GPUs) > 0 {
			podsWithGPUs++
		}
	}
	return newFinding(OK, "kubelet's files agree with PodResources (pods with GPUs: %d)", podsWithGPUs)
}

// checkPrivilegedPods looks for privileged pods that do not run under the shim. Such a pod can open every GPU.
func (n *nodeState) checkPrivilegedPods(context.Context) Finding {
	if n.usageErr != nil {
		return newFinding(Skip, "%v", n.usageErr)
	}

	var withGPUs, unknown, withoutGPUs []string
	for _, pod := range n.usage.Pods {
		if pod.Guarded || n.isExempt(pod) {
			continue
		}
		mayBePrivileged := pod.InspectErr != nil
		privilegedAndMayHaveGPUs := pod.Privileged && pod.Err != nil
		switch {
		case pod.Unfenced():
			withGPUs = append(withGPUs, pod.String())
		case mayBePrivileged || privilegedAndMayHaveGPUs:
			unknown = append(unknown, pod.String())
		case pod.Privileged:
			withoutGPUs = append(withoutGPUs, pod.String())
		}
	}

	switch {
	case len(withGPUs) > 0:
		return newFinding(Fail, "privileged GPU pods outside the RuntimeClass can open every GPU: %s", joinFirstFew(withGPUs)).
			withFix(`give them "runtimeClassName: gpuguard", or add their namespace to fence.exempt_namespaces`)
	case len(unknown) > 0:
		return newFinding(Warn, "these pods run outside the RuntimeClass, and may be privileged GPU pods: %s", joinFirstFew(unknown)).
			withFix(`run the doctor again, and see the "allocations" check`)
	case len(withoutGPUs) > 0:
		return newFinding(OK, "no privileged GPU pod runs outside the RuntimeClass; "+
			"these privileged pods request no GPU, but can open every GPU: %s", joinFirstFew(withoutGPUs))
	}
	return newFinding(OK, "no privileged pod runs outside the RuntimeClass")
}
