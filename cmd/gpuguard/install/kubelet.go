package install

import (
	"fmt"
	"path/filepath"
	"slices"

	"github.com/gpuguard/gpuguard/internal/socket"
)

// kubeletDropInPath returns the path of the installer's drop-in for kubelet, or "" if kubelet has no
// drop-in directory. The name sorts last, so the file overrides the other drop-ins.
func (l NodeLayout) kubeletDropInPath() string {
	if l.Kubelet.DropInDir == "" {
		return ""
	}
	return filepath.Join(l.Kubelet.DropInDir, "zz-gpuguard.conf")
}

// rancherDropInPath returns the path of the installer's drop-in for k3s's or RKE2's own config, or ""
// on other distributions. This name also sorts last.
func (l NodeLayout) rancherDropInPath() string {
	mainFile := l.Kubelet.K3sFile
	if mainFile == "" && l.Distribution.isRancher() {
		mainFile = l.Distribution.rancherConfigFile()
	}
	if mainFile == "" {
		return ""
	}
	return mainFile + ".d/zz-gpuguard.yaml"
}

// kubeletFiles returns the files in which an earlier run may have set kubelet's image endpoint.
func (l NodeLayout) kubeletFiles() []string {
	files := []string{
		l.Kubelet.ConfigFile,
		withCurrentSnapRevision(l.Kubelet.ArgsFile),
		l.kubeletDropInPath(),
		l.rancherDropInPath(),
	}
	return slices.DeleteFunc(files, func(path string) bool { return path == "" })
}

// planKubelet sets kubelet's image endpoint to the gate in the draft, if Reserve is enabled.
// Otherwise it checks that kubelet will not use the gate.
func (p *Plan) planKubelet() error {
	manualLocation, err := p.findManualGateSetting()
	if err != nil {
		return err
	}

	if !p.opts.enables(Reserve) {
		if manualLocation != "" {
			return fmt.Errorf("kubelet is set to use the gate in %s, by a line that the installer did not write; "+
				"remove that line and restart kubelet first", manualLocation)
		}
		return nil
	}

	p.gateConfigured = true
	if manualLocation != "" {
		p.addNote("kubelet is already set to use the gate, and stays as it is.")
		return nil
	}
	if !socket.IsGate(p.layout.Kubelet.ImageEndpoint) {
		p.record.ImageEndpoint = p.layout.Kubelet.ImageEndpoint
	}
	return p.planImageEndpoint()
}

// planImageEndpoint sets the gate's endpoint in the file that takes effect on this node.
// If the installer can edit no such file, it clears gateConfigured and tells the operator what to do.
func (p *Plan) planImageEndpoint() error {
	startup := p.layout.Kubelet
	rancherDropInPath := p.layout.rancherDropInPath()
	// A kubelet drop-in cannot be used if there is no directory for it, or if a flag overrides it.
	dropInUnusable := startup.ImageEndpointIsFlag || startup.DropInDir == ""

	switch {
	case p.layout.Distribution == EKS && p.layout.Offline:
		// nodeadm writes kubelet's files at boot. planContainerd adds the advice for that.
		p.gateConfigured = false
	case startup.ArgsFile != "":
		return p.draft.change(PartKubelet, withCurrentSnapRevision(startup.ArgsFile), "", setEndpointInArgs)
	case startup.K3sFlagsHideFile && dropInUnusable:
		p.requireManualKubeletEdit("k3s's command line has --kubelet-arg: "+
			"add --kubelet-arg=%s to it, and restart k3s", endpointFlag)
	case rancherDropInPath != "" && dropInUnusable:
		return p.draft.appendBlock(PartKubelet, rancherDropInPath, "", rancherDropIn)
	case p.layout.Distribution == K0s:
		p.requireManualKubeletEdit("k0s writes kubelet's file at each start: "+
			"add --kubelet-extra-args=--%s to its command line, and restart it", endpointFlag)
	case startup.ImageEndpointIsFlag:
		p.requireManualKubeletEdit("kubelet's flag overrides its files: "+
			"change it to --%s, and restart kubelet", endpointFlag)
	case startup.DropInDir != "":
		return p.draft.appendBlock(PartKubelet, p.layout.kubeletDropInPath(), "", kubeletDropIn)
	case startup.ConfigFile != "":
		return p.draft.change(PartKubelet, startup.ConfigFile, "", p.record.setEndpoint)
	default:
		p.requireManualKubeletEdit("kubelet has no config file yet: put %q in kubeadm's patch "+
			"kubeletconfiguration+merge.yaml, or name the file with --kubelet-config", endpointLine)
	}
	return nil
}

// requireManualKubeletEdit records that kubelet will not use the gate until the operator follows the advice.
func (p *Plan) requireManualKubeletEdit(format string, args ...any) {
	p.gateConfigured = false
	p.addToDo(format, args...)
}

// findManualGateSetting looks for a setting that makes kubelet use the gate, and that the installer did
// not write. It returns the setting's location for use in a message, or "" if there is no such setting.
func (p *Plan) findManualGateSetting() (string, error) {
	startup := p.layout.Kubelet
	files := p.layout.kubeletFiles()
	if startup.DropInDir != "" {
		dropIns, _ := p.reverted.glob(filepath.Join(startup.DropInDir, "*.conf"))
		files = append(files, dropIns...)
	}
	for _, path := range files {
		file, err := p.reverted.read(path)
		if err != nil {
			return "", err
		}
		if gateSocketPattern.MatchString(file.text) {
			return path, nil
		}
	}

	if !socket.IsGate(startup.ImageEndpoint) {
		return "", nil
	}
	// Only MicroK8s, k3s and RKE2 turn the installer's lines into kubelet flags.
	installerSetsFlag := startup.ArgsFile != "" || p.layout.rancherDropInPath() != ""
	isManualFlag := startup.ImageEndpointIsFlag && !installerSetsFlag
	if isManualFlag || !p.record.hasFilesOf(PartKubelet) {
		return "its flags", nil
	}
	return "", nil
}
