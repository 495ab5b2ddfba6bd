package devicefilter

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

func TestRulesV1CoverOnlyCapabilitiesThatCanExist(t *testing.T) {
	denied := func(listed []uint32, granted ...inventory.DeviceNode) []string {
		_, deny := For(inventory.Host{CapsMajor: 400, Capabilities: listed}, nil, granted).rulesV1()
		return slices.DeleteFunc(deny, func(rule string) bool { return !strings.HasPrefix(rule, "c 400:") })
	}
	capability := inventory.CapabilityNode(400, 3)
	assert.Equal(t, []string{"c 400:* rw"}, denied([]uint32{1, 3, 4323}))
	assert.Equal(t, []string{"c 400:1 rw", "c 400:4323 rw"}, denied([]uint32{1, 3, 4323}, capability))
	assert.Len(t, denied(nil, capability), capabilityMinors-1, "all other minors are denied if the driver's tables could not be read")
}
