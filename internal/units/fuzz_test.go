package units

import (
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func FuzzParseAmount(f *testing.F) {
	for _, text := range []string{"15%", "12.5 %", "10GB", "1.5GiB", "4097", "1e30", "-0%"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		amount, err := ParseAmount(text)
		if err != nil {
			assert.ErrorContains(t, err, strconv.Quote(text))
			return
		}
		assert.GreaterOrEqual(t, amount.Of(1<<40), int64(0))
		assert.LessOrEqual(t, amount.Of(1<<40), max(amount.Absolute, 1<<40))
		reparsed, err := ParseAmount(amount.String())
		require.NoError(t, err)
		assert.Equal(t, amount, reparsed)
	})
}

func FuzzParseDuration(f *testing.F) {
	for _, text := range []string{"90", "0.5", "1m30s", "-5", "2562047h"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		d, err := ParseDuration(text)
		if err != nil {
			assert.ErrorContains(t, err, strconv.Quote(text))
			return
		}
		assert.GreaterOrEqual(t, d.Nanoseconds(), int64(0))
		reparsed, err := ParseDuration(d.String())
		require.NoError(t, err)
		assert.Equal(t, d, reparsed)
	})
}
