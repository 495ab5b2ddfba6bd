package config

import (
	"testing"

	"github.com/pelletier/go-toml/v2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func FuzzParse(f *testing.F) {
	for _, text := range []string{
		sample,
		"\uFEFF[fence]\r\nmode = 'audit'",
		"[fence]\nmode = 'on'\n",
		"[log]\nlevl = 1\n",
		"[reserve]\nmargin = 5\nkeep_images = ['a/*']\n",
		"notices = {cloud = 'none', shutdown_time = 1.5}\nmetrics.address = ':9479'\n",
	} {
		f.Add([]byte(text))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		cfg, err := Parse(data)
		if err != nil {
			assert.Regexp(t, `^line [1-9]\d*: `, err.Error())
			return
		}
		printed, err := toml.Marshal(cfg)
		require.NoError(t, err)
		// The last good copy is read with the lenient parser, which must give the same result.
		lenient, err := parseIgnoringUnknownKeys(data)
		require.NoError(t, err)
		reparsed, err := Parse(printed)
		require.NoError(t, err)
		for _, other := range []Config{lenient, reparsed} {
			text, err := toml.Marshal(other)
			require.NoError(t, err)
			assert.Equal(t, string(printed), string(text))
		}
	})
}
