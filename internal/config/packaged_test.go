package config

import (
	"regexp"
	"testing"

	"github.com/pelletier/go-toml/v2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestPackagedConfigFileShowsEveryDefault(t *testing.T) {
	asShipped, text, err := ReadFile("../../packaging/config.toml")
	require.NoError(t, err)
	assert.Equal(t, Default(), asShipped)

	var shown Config
	uncommented := regexp.MustCompile(`(?m)^#(\w)`).ReplaceAll(text, []byte("$1"))
	require.NoError(t, toml.Unmarshal(uncommented, &shown))
	assert.Equal(t, Default(), shown)
}
