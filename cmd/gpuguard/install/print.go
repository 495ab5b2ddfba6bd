package install

import (
	"cmp"
	"context"
	"fmt"
	"path/filepath"
	"strings"

	"sigs.k8s.io/yaml"

	"github.com/gpuguard/gpuguard/internal/containerd"
	"github.com/gpuguard/gpuguard/internal/paths"
)

// Paths on an EKS node with Amazon Linux 2023.
const (
	eksBaseSpec      = "/etc/containerd/base-runtime-spec.json"
	eksRunc          = "/usr/sbin/runc"
	eksNvidiaRuntime = "/usr/bin/nvidia-container-runtime"
	eksNodeadm       = "/usr/bin/nodeadm"
)

// printedRancherVersion is the containerd config version for which Print writes a k3s or RKE2 template.
const printedRancherVersion = 3

// Print returns the config lines for containerd and kubelet, for use with a tool that writes the node's
// files itself. For k3s, RKE2 and EKS it also works on another machine, if the distribution is given as a hint.
func Print(ctx context.Context, layout NodeLayout, opts Options) (string, error) {
	var handler string
	if opts.needsHandler() {
		var err error
		handler, err = handlerToPrint(ctx, layout, opts.FromHandler)
		if err != nil {
			return "", err
		}
	}
	if layout.Distribution == EKS {
		return formatEKSNodeConfig(handler, opts.enables(Reserve))
	}

	handlerLocation := "containerd's config"
	endpointLocation := "kubelet's KubeletConfiguration"
	endpoint := endpointLine
	if layout.Distribution.isRancher() {
		handlerLocation = rancherTemplatePath(filepath.Dir(layout.Containerd.Config), printedRancherVersion)
		endpointLocation = layout.rancherDropInPath()
		endpoint = rancherDropIn
	}

	var sections []string
	if handler != "" {
		sections = append(sections, "# For "+handlerLocation+"\n"+handler)
	}
	if opts.enables(Reserve) {
		sections = append(sections, "# For "+endpointLocation+", once the gate is enabled\n"+endpoint+"\n")
	}
	return strings.Join(sections, "\n"), nil
}

// handlerToPrint returns the text that defines gpuguard's handler. fromHandler is [Options.FromHandler].
func handlerToPrint(ctx context.Context, layout NodeLayout, fromHandler string) (string, error) {
	daemon := layout.Containerd
	if layout.Distribution.isRancher() {
		lines, err := formatRancherHandler(printedRancherVersion, layout.Shim)
		return rancherBaseTemplate + "\n" + lines, err
	}
	if layout.Distribution == EKS {
		// nodeadm writes containerd's config at boot, so only a booted node has a handler to clone.
		booted := daemon.Process != 0 && paths.Exists(eksBaseSpec)
		if !booted {
			return formatDefaultEKSHandler(ctx, layout, fromHandler)
		}
	}
	if daemon.Program == "" {
		return "", fmt.Errorf("containerd is not installed, so there is no handler to clone; "+
			"run this on a node, or give --distribution %s, %s or %s", EKS, K3s, RKE2)
	}

	sources, dump, err := daemon.loadConfig(ctx, draft{})
	if err != nil {
		return "", err
	}
	baseName, err := chooseBaseHandler(dump.handlers, fromHandler)
	if err != nil {
		return "", err
	}

	// The lines must match the version of the main file, if there is one. The dump may have a newer version.
	version := dump.version
	if len(sources) > 0 {
		version = cmp.Or(sources[0].Version, 1)
	}
	clone := cloneHandler(dump.handlerTable(baseName), layout.Shim)
	return formatHandler(sectionsForVersion(version)[0], containerd.HandlerName, clone)
}

// formatDefaultEKSHandler returns a clone of the default handler that nodeadm writes on Amazon Linux 2023.
// On images that have NVIDIA's runtime, the default handler uses that runtime.
func formatDefaultEKSHandler(ctx context.Context, layout NodeLayout, fromHandler string) (string, error) {
	useNvidia := fromHandler == "nvidia"
	if fromHandler == "" {
		useNvidia = paths.Exists(eksNvidiaRuntime)
	}
	runtime := eksRunc
	if useNvidia {
		runtime = eksNvidiaRuntime
	}

	// nodeadm accepts version 2 for any containerd, but refuses version 3 for a containerd before 2.0.
	// So use version 2, unless this is an EKS image whose containerd can report its own version.
	section := sectionV2
	defaults, err := layout.Containerd.dumpSources(ctx, nil)
	if err == nil && paths.Exists(eksNodeadm) {
		section = defaults.section
	}

	base := table{
		"runtime_type":      containerd.RuncType,
		"base_runtime_spec": eksBaseSpec,
		"options":           table{"BinaryName": runtime, "SystemdCgroup": true},
	}
	return formatHandler(section, containerd.HandlerName, cloneHandler(base, layout.Shim))
}

// formatEKSNodeConfig returns a nodeadm NodeConfig, which goes into the node's user data.
func formatEKSNodeConfig(handler string, withGate bool) (string, error) {
	spec := table{}
	if handler != "" {
		spec["containerd"] = table{"config": handler}
	}
	if withGate {
		spec["kubelet"] = table{"config": table{endpointKey: gateEndpoint}}
	}
	text, err := yaml.Marshal(table{"apiVersion": "node.eks.aws/v1alpha1", "kind": "NodeConfig", "spec": spec})
	return string(text), err
}
