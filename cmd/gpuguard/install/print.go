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

// Print returns what to give a tool that writes the node's files itself. For k3s
// and RKE2, and for EKS with a hint of its distribution, it needs no node.
func Print(ctx context.Context, site NodeLayout, wish Options) (string, error) {
	p := &Plan{layout: site, opts: wish, draft: draft{}, record: record{Files: map[string]Part{}}}
	var handler string
	var err error
	if wish.needsHandler() {
		if handler, err = p.printHandler(ctx); err != nil {
			return "", err
		}
	}
	if site.Distribution == EKS {
		return nodeConfig(handler, wish.enables(Reserve))
	}
	handlerPlace, kubeletPlace, endpoint := "containerd's settings", "kubelet's KubeletConfiguration", endpointLine
	if site.Distribution.isRancher() {
		handlerPlace, kubeletPlace, endpoint = rancherTemplate(filepath.Dir(site.Containerd.Config), 3), site.rancherDropIn(), rancherDropIn
	}
	var parts []string
	if handler != "" {
		parts = append(parts, "# For "+handlerPlace+"\n"+handler)
	}
	if wish.enables(Reserve) {
		parts = append(parts, "# For "+kubeletPlace+", once the gate is enabled\n"+endpoint+"\n")
	}
	return strings.Join(parts, "\n"), nil
}

func (p *Plan) printHandler(ctx context.Context) (string, error) {
	c := p.layout.Containerd
	switch d := p.layout.Distribution; {
	case d.isRancher():
		lines, err := rancherHandler(3, p.layout.Shim)
		return rancherBase + "\n" + lines, err
	// nodeadm writes the file at boot, so only a node that runs has its handler to show.
	case d == EKS && (c.Process == 0 || !paths.Exists(eksBaseSpec)):
		return p.printEKSHandler(ctx)
	case c.Program == "":
		return "", fmt.Errorf("no containerd is installed whose handler could be cloned; run this on a node, or give --distribution %s, %s or %s", EKS, K3s, RKE2)
	}
	sources, settings, err := p.loadDraftConfig(ctx)
	if err != nil {
		return "", err
	}
	model, err := chooseBaseHandler(settings.handlers, p.opts.FromHandler)
	if err != nil {
		return "", err
	}
	version := settings.version
	if len(sources) > 0 {
		version = cmp.Or(sources[0].Version, 1)
	}
	return formatHandler(sectionsOf(version)[0], containerd.HandlerName, cloneHandler(settings.handler(model), p.layout.Shim))
}

const eksBaseSpec = "/etc/containerd/base-runtime-spec.json"

// printEKSHandler clones nodeadm's default one on AL2023, which is NVIDIA's on the images that have that.
func (p *Plan) printEKSHandler(ctx context.Context) (string, error) {
	const nvidiaRuntime = "/usr/bin/nvidia-container-runtime"
	runtime := "/usr/sbin/runc"
	if p.opts.FromHandler == "nvidia" || p.opts.FromHandler == "" && paths.Exists(nvidiaRuntime) {
		runtime = nvidiaRuntime
	}
	// nodeadm takes version 2 for any containerd, and refuses version 3 for one before 2.0.
	section := sectionV2
	if defaults, err := p.layout.Containerd.dump(ctx, nil); err == nil && paths.Exists("/usr/bin/nodeadm") {
		section = defaults.section
	}
	model := table{"runtime_type": containerd.RuncType, "base_runtime_spec": eksBaseSpec, "options": table{"BinaryName": runtime, "SystemdCgroup": true}}
	return formatHandler(section, containerd.HandlerName, cloneHandler(model, p.layout.Shim))
}

func nodeConfig(handler string, withGate bool) (string, error) {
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
