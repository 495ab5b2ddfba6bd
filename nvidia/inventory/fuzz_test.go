package inventory

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func FuzzReadNeverGuesses(f *testing.F) {
	dir := f.TempDir()
	require.NoError(f, os.Mkdir(filepath.Join(dir, "0000:17:00.0"), 0o755))
	f.Add("Model: \t\t NVIDIA H100\nGPU UUID: \t GPU-1234\nBus Location: \t 0000:17:00.0\nDevice Minor: \t 3\n")
	f.Add("GPU UUID: \t GPU-????????-????\nDevice Minor: \t 0")
	f.Add("Device Minor: \t 255\n")
	f.Fuzz(func(t *testing.T, information string) {
		require.NoError(t, os.WriteFile(filepath.Join(dir, "0000:17:00.0/information"), []byte(information), 0o600))
		gpus, err := ReadGPUs(dir)
		require.NoError(t, err)
		for _, gpu := range gpus {
			assert.True(t, IsGPU(Major, int64(gpu.Minor)), "a node that all GPUs share is none")
			assert.Regexp(t, fmt.Sprintf(`(?m)^Device Minor:\D*0*%d\D*$`, gpu.Minor), information)
			assert.Contains(t, information, gpu.UUID)
			assert.NotContains(t, gpu.UUID, "?")
		}
	})
}

func FuzzCharMajor(f *testing.F) {
	f.Add(uint32(511), "nvidia-caps-imex-channels")
	f.Add(uint32(7), "/dev/vc/0")
	f.Fuzz(func(t *testing.T, major uint32, other string) {
		if strings.TrimSpace(other) == "nvidia-caps" || strings.ContainsAny(other, ":\n") {
			return
		}
		listing := func(line string) string {
			return "Character devices:\n234 " + other + "\n" + line + "\nBlock devices:\n  8 nvidia-caps\n"
		}
		assert.Equal(t, major, charMajor(listing(fmt.Sprintf("%3d nvidia-caps\n", major)), "nvidia-caps"))
		assert.Zero(t, charMajor(listing(""), "nvidia-caps"))
	})
}

func FuzzCapabilitiesAreOfTheHostsGPUs(f *testing.F) {
	dir := f.TempDir()
	f.Add(uint8(1), uint8(10), uint32(138))
	f.Add(uint8(0), uint8(0), uint32(3))
	f.Fuzz(func(t *testing.T, present, listed uint8, minor uint32) {
		table := fmt.Sprintf("config 1\ngpu%d/gi0/ci0/access %d\n", listed, minor)
		require.NoError(t, os.WriteFile(filepath.Join(dir, "mig-minors"), []byte(table), 0o600))
		want := []uint32{1}
		if listed == present {
			want = append(want, minor)
		}
		assert.Equal(t, want, readCapabilities(dir, []GPU{{Minor: uint32(present)}}))
	})
}
