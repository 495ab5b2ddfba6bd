package nvml

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/NVIDIA/nvidia-container-toolkit/pkg/lookup"
	"github.com/sirupsen/logrus"

	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

// FindLibrary returns the file of NVML under a driver root.
func FindLibrary(root string) (string, error) {
	// It warns of a root that has no loader cache.
	quiet := logrus.New()
	quiet.SetLevel(logrus.ErrorLevel)
	found, err := lookup.NewLibraryLocator(lookup.WithRoot(root), lookup.WithLogger(quiet)).Locate("libnvidia-ml.so.1")
	if err != nil || len(found) == 0 {
		return "", fmt.Errorf("no libnvidia-ml.so.1 under %s", root)
	}
	return found[0], nil
}

// driverState returns a text that changes with anything that would change a
// scan. It is cheap, while a scan wakes every GPU.
func driverState(sources inventory.Sources, roots []string) (state string, loaded bool) {
	host, err := sources.ReadHost()
	if err == nil && len(host.GPUs) == 0 {
		return "", false
	}
	var text strings.Builder
	version, _ := os.ReadFile(filepath.Join(filepath.Dir(sources.GPUDir), "version"))
	fmt.Fprintln(&text, host, err, string(version))
	for _, root := range roots {
		library, _ := FindLibrary(root)
		fmt.Fprintln(&text, library)
		// These come some time after the driver, and the sockets with their daemons.
		for _, name := range []string{"dev/nvidia-uvm", "dev/nvidia-modeset", "run/nvidia-persistenced/socket", "run/nvidia-fabricmanager/socket"} {
			_, err := os.Stat(filepath.Join(root, name))
			fmt.Fprintln(&text, err == nil)
		}
	}
	return text.String(), true
}
