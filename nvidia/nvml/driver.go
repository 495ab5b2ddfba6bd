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

// lateDriverFiles are files under a driver root that can appear after the driver has loaded.
// The device nodes are created some time later, and each socket when its daemon starts.
var lateDriverFiles = []string{
	"dev/nvidia-uvm",
	"dev/nvidia-modeset",
	"run/nvidia-persistenced/socket",
	"run/nvidia-fabricmanager/socket",
}

// FindLibrary returns the path of the NVML library under a driver root.
func FindLibrary(root string) (string, error) {
	locator := lookup.NewLibraryLocator(lookup.WithRoot(root), lookup.WithLogger(newQuietLogger()))
	paths, err := locator.Locate("libnvidia-ml.so.1")
	if err != nil || len(paths) == 0 {
		return "", fmt.Errorf("no libnvidia-ml.so.1 under %s", root)
	}
	return paths[0], nil
}

// newQuietLogger returns a logger for NVIDIA's toolkit that logs only errors. The toolkit
// warns about each optional file that it does not find, and about a root without an ld.so.cache.
func newQuietLogger() *logrus.Logger {
	logger := logrus.New()
	logger.SetLevel(logrus.ErrorLevel)
	return logger
}

// driverFingerprint returns a string that changes whenever the result of a scan would change.
// It is cheap to compute, whereas a scan wakes up every GPU. If the host has no GPUs,
// loaded is false.
func driverFingerprint(sources inventory.Sources, roots []string) (fingerprint string, loaded bool) {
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
		for _, name := range lateDriverFiles {
			_, err := os.Stat(filepath.Join(root, name))
			fmt.Fprintln(&text, err == nil)
		}
	}
	return text.String(), true
}
