package units

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestParseDuration(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"90":    90 * time.Second,
		"90s":   90 * time.Second,
		"1m30s": 90 * time.Second,
		"0.5":   time.Second / 2,
		"0":     0,
	} {
		got, err := ParseDuration(text)
		require.NoError(t, err)
		assert.Equal(t, want, got, text)
	}
	for _, text := range []string{"", "-5", "soon", "NaN", "1e99", "2d"} {
		_, err := ParseDuration(text)
		assert.ErrorContains(t, err, "is not a duration", text)
	}
}

func TestParseAmount(t *testing.T) {
	for text, want := range map[string]int64{
		"15%":    150,
		"12.5 %": 125,
		"10GB":   10e9,
		"10G":    10e9,
		"10 gb":  10e9,
		"10Gi":   10 << 30,
		"10GiB":  10 << 30,
		"1.5Mi":  3 << 19,
		"4097":   4097,
	} {
		amount, err := ParseAmount(text)
		require.NoError(t, err)
		assert.Equal(t, want, amount.Of(1000), text)
		reparsed, err := ParseAmount(amount.String())
		require.NoError(t, err)
		assert.Equal(t, amount, reparsed, "String must not round %s", text)
	}
	for _, text := range []string{"", "%", "101%", "-1%", "NaN%", "-1GB", "lots", "10XB", "1,5GB", "1e30", "Inf"} {
		_, err := ParseAmount(text)
		assert.Error(t, err, text)
	}
}

func TestBytesAndSeconds(t *testing.T) {
	assert.Equal(t, "21.7 GB", Bytes(21_700_000_000))
	assert.Equal(t, "12 s", Seconds(12020*time.Millisecond))
	assert.Equal(t, "0.4 s", Seconds(400*time.Millisecond))
}
