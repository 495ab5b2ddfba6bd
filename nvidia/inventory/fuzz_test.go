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

// FuzzReadGPUs checks that every minor and UUID in the result appears in the information file.
func FuzzReadGPUs(f *testing.F) {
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
			assert.True(t, IsGPU(Major, int64(gpu.Minor)), "a node that all GPUs share is not a GPU")
			assert.Regexp(t, fmt.Sprintf(`(?m)^Device Minor:\D*0*%d\D*$`, gpu.Minor), information)
			assert.Contains(t, information, gpu.UUID)
			assert.NotContains(t, gpu.UUID, "?")
		}
	})
}

func FuzzParseCharMajor(f *testing.F) {
	f.Add(uint32(511), "nvidia-caps-imex-channels")
	f.Add(uint32(7), "/dev/vc/0")
	f.Fuzz(func(t *testing.T, major uint32, otherDriver string) {
		if strings.TrimSpace(otherDriver) == "nvidia-caps" || strings.ContainsAny(otherDriver, ":\n") {
			return
		}
		procDevices := func(line string) string {
			return "Character devices:\n234 " + otherDriver + "\n" + line + "\nBlock devices:\n  8 nvidia-caps\n"
		}
		assert.Equal(t, major, parseCharMajor(procDevices(fmt.Sprintf("%3d nvidia-caps\n", major)), "nvidia-caps"))
		assert.Zero(t, parseCharMajor(procDevices(""), "nvidia-caps"))
	})
}

// FuzzReadCapabilities checks that a GPU's capabilities are listed only if the host has that GPU.
func FuzzReadCapabilities(f *testing.F) {
	dir := f.TempDir()
	f.Add(uint8(1), uint8(10), uint32(138))
	f.Add(uint8(0), uint8(0), uint32(3))
	f.Fuzz(func(t *testing.T, presentGPU, listedGPU uint8, minor uint32) {
		table := fmt.Sprintf("config 1\ngpu%d/gi0/ci0/access %d\n", listedGPU, minor)
		require.NoError(t, os.WriteFile(filepath.Join(dir, "mig-minors"), []byte(table), 0o600))
		want := []uint32{1}
		if listedGPU == presentGPU {
			want = append(want, minor)
		}
		assert.Equal(t, want, readCapabilities(dir, []GPU{{Minor: uint32(presentGPU)}}))
	})
}
