package install

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"

	"sigs.k8s.io/yaml"

	"github.com/gpuguard/gpuguard/cmd/gpuguard/install/confedit"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/internal/socket"
)

const (
	gateEndpoint = "unix://" + paths.GateSocket
	endpointKey  = "imageServiceEndpoint"
	endpointLine = endpointKey + ": " + gateEndpoint
	endpointFlag = "image-service-endpoint=" + gateEndpoint

	kubeletDropIn = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n" + endpointLine
	// rancherDropIn adds to the flags that the other files give.
	rancherDropIn = "kubelet-arg+:\n- " + endpointFlag
)

// The drop-ins' names come last, and so win.
func (s NodeLayout) kubeletDropIn() string {
	if s.Kubelet.DropInDir == "" {
		return ""
	}
	return filepath.Join(s.Kubelet.DropInDir, "zz-gpuguard.conf")
}

func (s NodeLayout) rancherDropIn() string {
	file := s.Kubelet.K3sFile
	if file == "" && s.Distribution.isRancher() {
		file = s.Distribution.rancherConfig()
	}
	if file == "" {
		return ""
	}
	return file + ".d/zz-gpuguard.yaml"
}

// kubeletFiles lists those that may have a block.
func (p *Plan) kubeletFiles() (files []string) {
	for _, path := range []string{p.layout.Kubelet.ConfigFile, withCurrentSnapRevision(p.layout.Kubelet.ArgsFile), p.layout.kubeletDropIn(), p.layout.rancherDropIn()} {
		if path != "" {
			files = append(files, path)
		}
	}
	return files
}

func (p *Plan) planKubelet() error {
	k := p.layout.Kubelet
	place, err := p.findManualGateSetting()
	byHand := place != ""
	switch {
	case err != nil:
		return err
	case !p.opts.enables(Reserve) && byHand:
		return fmt.Errorf("kubelet is set to use the gate in %s, by a line that the installer did not write; take that out and restart kubelet first", place)
	case !p.opts.enables(Reserve):
		return nil
	case byHand:
		p.gateConfigured = true
		p.note("kubelet is already set to use the gate, and stays as it is.")
		return nil
	case !socket.IsGate(k.ImageEndpoint):
		p.record.ImageEndpoint = k.ImageEndpoint
	}
	p.gateConfigured = true
	flagged := k.ImageEndpointIsFlag
	switch {
	case p.layout.Distribution == EKS && p.layout.Offline:
		p.gateConfigured = false
	case k.ArgsFile != "":
		return p.draft.change(PartKubelet, withCurrentSnapRevision(k.ArgsFile), "", func(text string) (string, error) {
			return confedit.Append(confedit.Displace(text, endpointArgument.MatchString), "--"+endpointFlag), nil
		})
	case k.K3sFlagsHideFile && (flagged || k.DropInDir == ""):
		p.requireManualKubeletEdit("k3s's command line has --kubelet-arg: add --kubelet-arg=%s to it, and restart k3s", endpointFlag)
	case p.layout.rancherDropIn() != "" && (flagged || k.DropInDir == ""):
		return p.draft.append(PartKubelet, p.layout.rancherDropIn(), "", rancherDropIn)
	case p.layout.Distribution == K0s:
		p.requireManualKubeletEdit("k0s writes kubelet's file at each start: add --kubelet-extra-args=--%s to its command line, and restart it", endpointFlag)
	case flagged:
		p.requireManualKubeletEdit("kubelet's flag overrides its files: change it to --%s, and restart kubelet", endpointFlag)
	case k.DropInDir != "":
		return p.draft.append(PartKubelet, p.layout.kubeletDropIn(), "", kubeletDropIn)
	case k.ConfigFile != "":
		return p.draft.change(PartKubelet, k.ConfigFile, "", p.setEndpoint)
	default:
		p.requireManualKubeletEdit("kubelet has no settings file yet: put %q in kubeadm's patch kubeletconfiguration+merge.yaml, or name the file with --kubelet-config", endpointLine)
	}
	return nil
}

// findManualGateSetting says what names the gate even without the installer's lines, if anything does.
func (p *Plan) findManualGateSetting() (place string, _ error) {
	k, files := p.layout.Kubelet, p.kubeletFiles()
	if k.DropInDir != "" {
		dropIns, _ := p.reverted.glob(filepath.Join(k.DropInDir, "*.conf"))
		files = append(files, dropIns...)
	}
	for _, path := range files {
		if file, err := p.reverted.read(path); err != nil || namesGate.MatchString(file.text) {
			return path, err
		}
	}
	// Only the distributions make flags of the installer's lines.
	if socket.IsGate(k.ImageEndpoint) && (!p.record.has(PartKubelet) || k.ImageEndpointIsFlag && k.ArgsFile == "" && p.layout.rancherDropIn() == "") {
		return "its flags", nil
	}
	return "", nil
}

func (p *Plan) requireManualKubeletEdit(format string, args ...any) {
	p.gateConfigured = false
	p.todo(format, args...)
}

var (
	namesGate        = regexp.MustCompile(`(?m)^[^#\n]*` + paths.GateSocket)
	endpointArgument = regexp.MustCompile(`^\s*--image-service-endpoint[= ]\S*\s*$`)
	endpointInYAML   = regexp.MustCompile(`^["']?` + endpointKey + `["']?\s*:`)
	endpointInJSON   = regexp.MustCompile(`"` + endpointKey + `"\s*:\s*("[^"]*")`)
	// gateMember is the gate's with the comma before it or after it, and gateLine the same in YAML.
	gateMember = regexp.MustCompile(`\s*"` + endpointKey + `"\s*:\s*"` + gateEndpoint + `"\s*,|,\s*"` + endpointKey + `"\s*:\s*"` + gateEndpoint + `"`)
	gateLine   = regexp.MustCompile(`(?m)^` + endpointKey + `: *["']?` + gateEndpoint + `["']? *\r?\n`)
)

// isJSON tells as kubelet does, whose parser of JSON takes no comments.
func isJSON(text string) bool { return strings.HasPrefix(strings.TrimSpace(text), "{") }

// setEndpoint edits kubelet's main file, and makes sure that nothing else in it changes.
func (p *Plan) setEndpoint(text string) (string, error) {
	var edited string
	switch value := endpointInJSON.FindStringSubmatchIndex(text); {
	case !isJSON(text):
		edited = confedit.Append(confedit.Displace(text, endpointInYAML.MatchString), endpointLine)
	case value != nil:
		p.record.ReplacedJSON = text[value[2]:value[3]]
		edited = text[:value[2]] + `"` + gateEndpoint + `"` + text[value[3]:]
	default:
		p.record.ReplacedJSON = ""
		edited = strings.Replace(text, "{", fmt.Sprintf("{\n  %q: %q,", endpointKey, gateEndpoint), 1)
	}
	var before, after map[string]any
	err := cmp.Or(yaml.Unmarshal([]byte(text), &before), yaml.Unmarshal([]byte(edited), &after))
	wanted := map[string]any{}
	maps.Copy(wanted, before)
	if wanted[endpointKey] = gateEndpoint; err != nil || !reflect.DeepEqual(wanted, after) {
		return "", errors.Join(fmt.Errorf("its layout is not one that can be edited safely; add %q by hand, once the gate is enabled", endpointLine), err)
	}
	return edited, nil
}

// unsetUnmarkedEndpoint undoes [Plan.setEndpoint] in JSON, and in YAML that has lost its comments.
func (p *Plan) unsetUnmarkedEndpoint(text string) (string, error) {
	former := p.record.ImageEndpoint
	switch {
	case isJSON(text) && p.record.ReplacedJSON != "":
		return strings.Replace(text, `"`+gateEndpoint+`"`, p.record.ReplacedJSON, 1), nil
	case isJSON(text):
		return gateMember.ReplaceAllString(text, ""), nil
	case former != "":
		return gateLine.ReplaceAllLiteralString(text, fmt.Sprintf("%s: %q\n", endpointKey, former)), nil
	default:
		return gateLine.ReplaceAllString(text, ""), nil
	}
}
