package config

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestSourceUsesTheLastGoodConfigWhenTheFileIsInvalid(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, "config.toml")
	// Each call uses a new Source, because each shim is a separate process.
	newSource := func() *Source {
		return &Source{Path: path, LastGoodPath: filepath.Join(dir, "state", "copy.toml")}
	}
	fenceModeAfterWriting := func(text string) Mode {
		require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
		return newSource().Current(t.Context()).Fence.Mode
	}

	assert.Equal(t, Enforce, fenceModeAfterWriting("[fence"), "there is no last good copy yet")
	assert.Equal(t, Audit, fenceModeAfterWriting("fence.mode = 'audit'"))
	assert.Equal(t, Audit, fenceModeAfterWriting("fence.mode = 'of'"))
	assert.Equal(t, Audit, fenceModeAfterWriting(strings.Repeat("#", maxFileSize+1)))
	_, err := newSource().Peek()
	require.ErrorContains(t, err, path+": larger than the limit of 64 KiB")

	require.NoError(t, os.Remove(path))
	assert.Equal(t, Default(), newSource().Current(t.Context()))
	assert.Equal(t, Enforce, fenceModeAfterWriting("[fence"), "removing the file emptied the last good copy")
}

func TestSourceDetectsAnEditThatKeepsTheFileSize(t *testing.T) {
	dir := t.TempDir()
	source := &Source{Path: dir + "/config.toml", LastGoodPath: dir + "/last-good.toml"}
	for _, seconds := range []time.Duration{10, 10, 20} {
		require.NoError(t, os.WriteFile(source.Path, fmt.Appendf(nil, "[checkpoint]\nmax_hold = %d", seconds), 0o600))
		assert.Equal(t, seconds*time.Second, source.Current(t.Context()).Checkpoint.MaxHold.Duration)
	}
	require.NoError(t, os.Remove(source.Path))
	assert.Equal(t, Default(), source.Current(t.Context()))
}

func TestSourceUsesALastGoodCopyFromALaterRelease(t *testing.T) {
	source := &Source{Path: t.TempDir() + "/config.toml", LastGoodPath: t.TempDir() + "/copy.toml"}
	for _, path := range []string{source.Path, source.LastGoodPath} {
		require.NoError(t, os.WriteFile(path, []byte("\uFEFF[checkpoint]\nmode = 'off'\n[later]\nkey = 1\n"), 0o600))
	}
	cfg, err := source.Peek()
	require.ErrorContains(t, err, `unknown key "later"`)
	assert.Equal(t, Off, cfg.Checkpoint.Mode)
}
