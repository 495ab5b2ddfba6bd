package kubelet

import (
	"cmp"
	"fmt"
	"io/fs"
	"maps"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/api/resource"
	"sigs.k8s.io/yaml"

	"github.com/gpuguard/gpuguard/internal/eviction"
	"github.com/gpuguard/gpuguard/internal/units"
)

// configuration is the part of a KubeletConfiguration that gpuguard needs.
type configuration struct {
	EvictionHard                 map[string]string `json:"evictionHard"`
	EvictionSoft                 map[string]string `json:"evictionSoft"`
	EvictionMinimumReclaim       map[string]string `json:"evictionMinimumReclaim"`
	ShutdownGracePeriod          units.Duration    `json:"shutdownGracePeriod"`
	ShutdownGracePeriodCritical  units.Duration    `json:"shutdownGracePeriodCriticalPods"`
	ShutdownByPriority           []shutdownPeriod  `json:"shutdownGracePeriodByPodPriority"`
	ImageGCHighThresholdPercent  int               `json:"imageGCHighThresholdPercent"`
	ImageMinimumGCAge            units.Duration    `json:"imageMinimumGCAge"`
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

const defaultImageMinimumGCAge = 2 * time.Minute

// shutdownPeriod is the time that a graceful node shutdown gives to the pods from a priority upwards.
type shutdownPeriod struct {
	Priority int32 `json:"priority"`
	Seconds  int64 `json:"shutdownGracePeriodSeconds"`
}

// The values of [eviction.NodeConfig.Source].
const (
	sourceConfigz = "kubelet's /configz"
	sourceFiles   = "kubelet's flags and files"
	sourceK3s     = "k3s's defaults and files"
)

// apply copies the configuration into nodeConfig, and records where it came from.
// If a threshold is invalid, apply changes nothing.
func (c configuration) apply(nodeConfig *eviction.NodeConfig, source string) error {
	thresholds, err := c.thresholds()
	if err != nil {
		return err
	}
	nodeConfig.Thresholds = thresholds
	nodeConfig.Source = source
	nodeConfig.RequestTimeout.Duration = cmp.Or(c.RuntimeRequestTimeout.Duration, nodeConfig.RequestTimeout.Duration)
	nodeConfig.ParallelPulls = c.pullsInParallel()
	nodeConfig.ShutdownGrace.Duration = c.shutdownGrace()
	nodeConfig.ImageGCOff = c.ImageGCHighThresholdPercent >= 100
	nodeConfig.ImageMinimumAge = units.Duration{}
	// Only a deliberate setting overrides reserve.keep_recent, and /configz also reports the default.
	if c.ImageMinimumGCAge.Duration != defaultImageMinimumGCAge {
		nodeConfig.ImageMinimumAge = c.ImageMinimumGCAge
	}
	return nil
}

// shutdownGrace returns the time that kubelet's graceful node shutdown gives to a pod with the default priority of 0.
func (c configuration) shutdownGrace() time.Duration {
	if len(c.ShutdownByPriority) == 0 {
		return max(c.ShutdownGracePeriod.Duration-c.ShutdownGracePeriodCritical.Duration, 0)
	}
	// A pod belongs to the highest group that is not above its priority, or else to the lowest group.
	periods := slices.SortedFunc(slices.Values(c.ShutdownByPriority), func(a, b shutdownPeriod) int {
		return cmp.Compare(a.Priority, b.Priority)
	})
	group := periods[0]
	for _, period := range periods {
		if period.Priority <= 0 {
			group = period
		}
	}
	return time.Duration(min(max(group.Seconds, 0), math.MaxInt32)) * time.Second
}

// pullsInParallel reports whether kubelet can pull several images at the same time.
func (c configuration) pullsInParallel() bool {
	if c.SerializeImagePulls != nil {
		return !*c.SerializeImagePulls
	}
	return c.MaxParallelImagePulls > 1
}

// readConfigFiles reads the main config file and then the drop-in files, as kubelet does.
// Either path can be empty. On an error, it also returns what it has read so far.
func readConfigFiles(configFile, dropInDir string) (configuration, error) {
	var cfg configuration
	if configFile != "" {
		if err := cfg.readMainFile(configFile); err != nil {
			return cfg, err
		}
	}
	if dropInDir == "" {
		return cfg, nil
	}
	err := filepath.WalkDir(dropInDir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		if entry.IsDir() || filepath.Ext(path) != ".conf" {
			return nil
		}
		return cfg.mergeFile(path)
	})
	return cfg, err
}

// readMainFile reads kubelet's main config file, and applies the rules that kubelet applies only to that file.
func (c *configuration) readMainFile(path string) error {
	if err := c.mergeFile(path); err != nil {
		return err
	}
	if c.TLSCertFile != "" && !filepath.IsAbs(c.TLSCertFile) {
		c.TLSCertFile = filepath.Join(filepath.Dir(path), c.TLSCertFile)
	}
	// If the file sets evictionHard, kubelet uses none of its default thresholds,
	// unless mergeDefaultEvictionSettings is true.
	if c.EvictionHard == nil || c.MergeDefaultEvictionSettings {
		merged := map[string]string{}
		for _, threshold := range eviction.DefaultNodeConfig().Thresholds {
			merged[string(threshold.Signal)] = threshold.Level.String()
		}
		maps.Copy(merged, c.EvictionHard)
		c.EvictionHard = merged
	}
	return nil
}

// mergeFile decodes a YAML or JSON file into c. Maps in the file are merged with the maps that c already has.
func (c *configuration) mergeFile(path string) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	if err := yaml.Unmarshal(data, c); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return nil
}

// thresholds returns both the hard and the soft eviction thresholds, because
// kubelet reports node pressure as soon as a threshold of either kind is crossed.
func (c configuration) thresholds() ([]eviction.Threshold, error) {
	var thresholds []eviction.Threshold
	for _, levels := range []map[string]string{c.EvictionHard, c.EvictionSoft} {
		for _, signal := range slices.Sorted(maps.Keys(levels)) {
			level, err := parseLevel(levels[signal])
			if err != nil {
				return nil, fmt.Errorf("kubelet's threshold for %s: %w", signal, err)
			}
			reclaim, err := parseLevel(c.EvictionMinimumReclaim[signal])
			if err != nil {
				return nil, fmt.Errorf("kubelet's minimum reclaim for %s: %w", signal, err)
			}
			if level != (units.Amount{}) {
				thresholds = append(thresholds, eviction.Threshold{Signal: eviction.Signal(signal), Level: level, MinimumReclaim: reclaim})
			}
		}
	}
	return thresholds, nil
}

// maxLevel is the largest number that [units.ParseAmount] parses exactly.
// Levels are capped at it, because the shims parse the published levels with that function.
const maxLevel = 1 << 53

// parseLevel parses the level of a threshold: a percentage or a Kubernetes quantity.
// It returns zero for a disabled threshold.
func parseLevel(text string) (units.Amount, error) {
	if text == "" || text == "100%" {
		return units.Amount{}, nil
	}
	if strings.HasSuffix(text, "%") {
		return units.ParseAmount(text)
	}
	quantity, err := resource.ParseQuantity(text)
	if err != nil {
		return units.Amount{}, err
	}
	if quantity.Sign() < 0 {
		return units.Amount{}, nil
	}
	if quantity.CmpInt64(maxLevel) > 0 {
		return units.Amount{Absolute: maxLevel}, nil
	}
	return units.Amount{Absolute: quantity.Value()}, nil
}
