package devicefilter

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

func TestV1HasRulesOnlyForCapabilitiesThatCanExist(t *testing.T) {
	denied := func(listed []uint32, granted ...inventory.DeviceNode) []string {
		_, deny := For(inventory.Host{CapsMajor: 400, Capabilities: listed}, nil, granted).rulesV1()
		return slices.DeleteFunc(deny, func(rule string) bool { return !strings.HasPrefix(rule, "c 400:") })
	}
	own := inventory.CapabilityNode(400, 3)
	assert.Equal(t, []string{"c 400:* rw"}, denied([]uint32{1, 3, 4323}))
	assert.Equal(t, []string{"c 400:1 rw", "c 400:4323 rw"}, denied([]uint32{1, 3, 4323}, own))
	assert.Len(t, denied(nil, own), capabilityMinors-1, "where the driver's tables could not be read")
}
