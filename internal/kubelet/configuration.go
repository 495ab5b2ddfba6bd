package kubelet

import (
	"cmp"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/api/resource"
	"sigs.k8s.io/yaml"

	"github.com/gpuguard/gpuguard/internal/eviction"
	"github.com/gpuguard/gpuguard/internal/units"
)

// configuration is the part of a KubeletConfiguration that gpuguard needs.
type configuration struct {
	EvictionHard                 map[string]string `json:"evictionHard"`
	EvictionSoft                 map[string]string `json:"evictionSoft"`
	MergeDefaultEvictionSettings bool              `json:"mergeDefaultEvictionSettings"`
	RuntimeRequestTimeout        units.Duration    `json:"runtimeRequestTimeout"`
	SerializeImagePulls          *bool             `json:"serializeImagePulls"`
	MaxParallelImagePulls        int               `json:"maxParallelImagePulls"`
	Address                      string            `json:"address"`
	Port                         int               `json:"port"`
	TLSCertFile                  string            `json:"tlsCertFile"`
	ContainerRuntimeEndpoint     string            `json:"containerRuntimeEndpoint"`
	ImageServiceEndpoint         string            `json:"imageServiceEndpoint"`
}

// The values of [node.NodeConfig.Source].
const (
	sourceConfigz = "kubelet's /configz"
	sourceFiles   = "kubelet's flags and files"
	sourceK3s     = "k3s's defaults and files"
)

// apply changes nothing if the settings are bad.
func (s configuration) apply(facts *eviction.NodeConfig, source string) error {
	thresholds, err := s.thresholds()
	if err != nil {
		return err
	}
	facts.Thresholds, facts.Source = thresholds, source
	facts.RequestTimeout.Duration = cmp.Or(s.RuntimeRequestTimeout.Duration, facts.RequestTimeout.Duration)
	if facts.ParallelPulls = s.MaxParallelImagePulls > 1; s.SerializeImagePulls != nil {
		facts.ParallelPulls = !*s.SerializeImagePulls
	}
	return nil
}

// readConfigFiles loads the main file and then the drop-ins, as kubelet does.
// Decoding into the same value merges their maps.
func readConfigFiles(file, dropInDir string) (configuration, error) {
	var s configuration
	if file != "" {
		if err := s.read(file); err != nil {
			return s, err
		}
	}
	if s.TLSCertFile != "" && !filepath.IsAbs(s.TLSCertFile) {
		s.TLSCertFile = filepath.Join(filepath.Dir(file), s.TLSCertFile)
	}
	// The defaults come with the main file, and any hard threshold there drops them all.
	if file != "" && (s.EvictionHard == nil || s.MergeDefaultEvictionSettings) {
		merged := map[string]string{}
		for _, threshold := range eviction.DefaultNodeConfig().Thresholds {
			merged[string(threshold.Signal)] = threshold.Level.String()
		}
		maps.Copy(merged, s.EvictionHard)
		s.EvictionHard = merged
	}
	if dropInDir == "" {
		return s, nil
	}
	err := filepath.WalkDir(dropInDir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() || filepath.Ext(path) != ".conf" {
			return err
		}
		return s.read(path)
	})
	return s, err
}

func (s *configuration) read(path string) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	if err := yaml.Unmarshal(data, s); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return nil
}

// thresholds lists hard and soft ones alike: kubelet reports pressure at the
// first sight of either.
func (s configuration) thresholds() ([]eviction.Threshold, error) {
	var thresholds []eviction.Threshold
	for _, set := range []map[string]string{s.EvictionHard, s.EvictionSoft} {
		for _, signal := range slices.Sorted(maps.Keys(set)) {
			level, err := parseLevel(set[signal])
			if err != nil {
				return nil, fmt.Errorf("kubelet's threshold for %s: %w", signal, err)
			}
			if level != (units.Amount{}) {
				thresholds = append(thresholds, eviction.Threshold{Signal: eviction.Signal(signal), Level: level})
			}
		}
	}
	return thresholds, nil
}

// maxLevel is the most that [units.ParseAmount] reads exactly, as the shims must.
const maxLevel = 1 << 53

// parseLevel returns zero for a threshold that is switched off.
func parseLevel(text string) (units.Amount, error) {
	if text == "" || text == "100%" {
		return units.Amount{}, nil
	}
	if strings.HasSuffix(text, "%") {
		return units.ParseAmount(text)
	}
	quantity, err := resource.ParseQuantity(text)
	if err != nil || quantity.Sign() < 0 {
		return units.Amount{}, err
	}
	if quantity.CmpInt64(maxLevel) > 0 {
		return units.Amount{Absolute: maxLevel}, nil
	}
	return units.Amount{Absolute: quantity.Value()}, nil
}
