package install

import (
	"encoding/json"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func FuzzParseTimeSpan(f *testing.F) {
	// commonSyntax matches the spans that both Go and systemd accept.
	commonSyntax := regexp.MustCompile(`^(\d{1,5}(\.\d{1,3})?(h|m|s|ms|us))+$`)
	for _, text := range []string{"90", "1min 30s", "1h0.5m", "infinity", "1000y", "200y 200y"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		span, valid := parseTimeSpan(text)
		// If a long delay overflowed to a negative value, the installer would lower logind's delay.
		assert.GreaterOrEqual(t, span, time.Duration(0))
		if want, err := time.ParseDuration(text); err == nil && commonSyntax.MatchString(text) {
			assert.True(t, valid)
			assert.InDelta(t, want, span, float64(time.Microsecond))
		}
	})
}

func FuzzSetEndpointInJSONIsReverted(f *testing.F) {
	f.Add(`{"kind": "KubeletConfiguration", "evictionHard": {"nodefs.available": "10%"}}`)
	f.Add("{\r\n  \"imageServiceEndpoint\" : \"unix:///run/stargz.sock\",\r\n" +
		"  \"kind\": \"KubeletConfiguration\"\r\n}\r\n")
	f.Fuzz(func(t *testing.T, text string) {
		var file struct{ Kind string }
		if json.Unmarshal([]byte(text), &file) != nil || file.Kind == "" || strings.Contains(text, "gpuguard") {
			return
		}
		var rec record
		edited, err := rec.setEndpoint(text)
		if err != nil {
			assert.ErrorContains(t, err, "by hand")
			return
		}
		assert.True(t, json.Valid([]byte(edited)), edited)
		undone, err := rec.unsetUnmarkedEndpoint(edited)
		require.NoError(t, err)
		assert.Equal(t, text, undone)
	})
}
