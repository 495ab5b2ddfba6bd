package install

import (
	"errors"
	"fmt"
	"maps"
	"reflect"
	"regexp"
	"strings"

	"sigs.k8s.io/yaml"

	"github.com/gpuguard/gpuguard/cmd/gpuguard/install/confedit"
	"github.com/gpuguard/gpuguard/internal/paths"
)

// The text that sets kubelet's image endpoint to the gate, in each format.
const (
	gateEndpoint     = "unix://" + paths.GateSocket
	gateEndpointJSON = `"` + gateEndpoint + `"`

	endpointKey  = "imageServiceEndpoint"
	endpointLine = endpointKey + ": " + gateEndpoint
	endpointFlag = "image-service-endpoint=" + gateEndpoint

	kubeletDropIn = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n" + endpointLine
	// The "+" in rancherDropIn appends to the kubelet flags from k3s's other files, and does not replace them.
	rancherDropIn = "kubelet-arg+:\n- " + endpointFlag
)

// jsonKeyExpr matches the endpoint's key and the colon after it in JSON.
const jsonKeyExpr = `"` + endpointKey + `"\s*:\s*`

var (
	// gateSocketPattern matches the gate's socket path outside a comment.
	gateSocketPattern = regexp.MustCompile(`(?m)^[^#\n]*` + paths.GateSocket)

	// These match the image endpoint with any value. The JSON pattern captures the quoted value.
	endpointFlagPattern = regexp.MustCompile(`^\s*--image-service-endpoint[= ]\S*\s*$`)
	endpointYAMLPattern = regexp.MustCompile(`^["']?` + endpointKey + `["']?\s*:`)
	endpointJSONPattern = regexp.MustCompile(jsonKeyExpr + `("[^"]*")`)

	// gateJSONPattern matches a JSON member that sets the endpoint to the gate, with the comma after or before it.
	gateJSONPattern = regexp.MustCompile(
		`\s*` + jsonKeyExpr + gateEndpointJSON + `\s*,|,\s*` + jsonKeyExpr + gateEndpointJSON)
	// gateYAMLPattern matches a whole YAML line that sets the endpoint to the gate.
	gateYAMLPattern = regexp.MustCompile(`(?m)^` + endpointKey + `: *["']?` + gateEndpoint + `["']? *\r?\n`)
)

// isJSON detects JSON in the same way as kubelet. Kubelet's JSON parser accepts no comments, so such a
// file cannot have a marked block.
func isJSON(text string) bool {
	return strings.HasPrefix(strings.TrimSpace(text), "{")
}

// setEndpointInArgs sets the endpoint to the gate in a file with one kubelet flag per line, as MicroK8s has.
func setEndpointInArgs(text string) (string, error) {
	text = confedit.CommentOut(text, endpointFlagPattern.MatchString)
	return confedit.Append(text, "--"+endpointFlag), nil
}

// setEndpoint sets the endpoint to the gate in the text of kubelet's main config file.
// It fails if any other setting would change.
func (r *record) setEndpoint(text string) (string, error) {
	var edited string
	if isJSON(text) {
		edited, r.ReplacedJSON = setEndpointInJSON(text)
	} else {
		edited = confedit.CommentOut(text, endpointYAMLPattern.MatchString)
		edited = confedit.Append(edited, endpointLine)
	}

	if err := checkOnlyEndpointChanged(text, edited); err != nil {
		return "", err
	}
	return edited, nil
}

// setEndpointInJSON returns the edited text and the quoted value that it replaced, which is empty if
// the text had no endpoint.
func setEndpointInJSON(text string) (edited, replaced string) {
	match := endpointJSONPattern.FindStringSubmatchIndex(text)
	if match == nil {
		opening := fmt.Sprintf("{\n  %q: %q,", endpointKey, gateEndpoint)
		return strings.Replace(text, "{", opening, 1), ""
	}
	valueStart := match[2]
	valueEnd := match[3]
	return text[:valueStart] + gateEndpointJSON + text[valueEnd:], text[valueStart:valueEnd]
}

// checkOnlyEndpointChanged verifies that edited has the gate as its endpoint, and is otherwise the same
// config as original.
func checkOnlyEndpointChanged(original, edited string) error {
	unsafeErr := fmt.Errorf("the file's layout cannot be edited safely; add %q by hand, once the gate is enabled",
		endpointLine)

	var before, after map[string]any
	if err := yaml.Unmarshal([]byte(original), &before); err != nil {
		return errors.Join(unsafeErr, err)
	}
	if err := yaml.Unmarshal([]byte(edited), &after); err != nil {
		return errors.Join(unsafeErr, err)
	}

	expected := map[string]any{}
	maps.Copy(expected, before)
	expected[endpointKey] = gateEndpoint
	if !reflect.DeepEqual(expected, after) {
		return unsafeErr
	}
	return nil
}

// unsetUnmarkedEndpoint reverts [record.setEndpoint] in a file without block markers. That is a JSON
// file, or a YAML file whose comments another tool has removed.
func (r *record) unsetUnmarkedEndpoint(text string) (string, error) {
	switch {
	case isJSON(text) && r.ReplacedJSON != "":
		return strings.Replace(text, gateEndpointJSON, r.ReplacedJSON, 1), nil
	case isJSON(text):
		return gateJSONPattern.ReplaceAllString(text, ""), nil
	case r.ImageEndpoint != "":
		previousLine := fmt.Sprintf("%s: %q\n", endpointKey, r.ImageEndpoint)
		return gateYAMLPattern.ReplaceAllLiteralString(text, previousLine), nil
	default:
		return gateYAMLPattern.ReplaceAllString(text, ""), nil
	}
}
