package kubelet

import (
	"cmp"
	"fmt"
	"path/filepath"
	"strings"

	"github.com/spf13/pflag"

	"github.com/gpuguard/gpuguard/internal/eviction"
	"github.com/gpuguard/gpuguard/internal/procfs"
)

// fromArgs parses kubelet's command line, and reads the config files that it refers to. Flags override the files.
// Relative paths are resolved against cwd. On an error, fromArgs also returns what it has read so far.
func fromArgs(args []string, cwd string) (Kubelet, error) {
	k := Kubelet{NodeConfig: eviction.DefaultNodeConfig()}
	flags := procfs.NewFlagSet("kubelet")
	// Kubelet accepts underscores in place of dashes in flag names.
	flags.SetNormalizeFunc(func(_ *pflag.FlagSet, name string) pflag.NormalizedName {
		return pflag.NormalizedName(strings.ReplaceAll(name, "_", "-"))
	})
	var (
		configFile      = flags.String("config", "", "")
		dropInDir       = flags.String("config-dir", "", "")
		evictionHard    = flags.StringArray("eviction-hard", nil, "")
		evictionSoft    = flags.StringArray("eviction-soft", nil, "")
		minimumReclaim  = flags.StringArray("eviction-minimum-reclaim", nil, "")
		imageGCHigh     = flags.Int("image-gc-high-threshold", 0, "")
		imageMinimumAge = flags.Duration("minimum-image-ttl-duration", 0, "")
		requestTimeout  = flags.Duration("runtime-request-timeout", 0, "")
		serializePulls  = flags.Bool("serialize-image-pulls", true, "")
		certDir         = flags.String("cert-dir", "/var/lib/kubelet/pki", "")
		runtimeEndpoint = flags.String("container-runtime-endpoint", "", "")
		imageEndpoint   = flags.String("image-service-endpoint", "", "")
	)
	flags.StringVar(&k.server.address, "address", "", "")
	flags.IntVar(&k.server.port, "port", 0, "")
	flags.StringVar(&k.server.certFile, "tls-cert-file", "", "")
	flags.StringVar(&k.NodeConfig.KubeletRoot, "root-dir", k.NodeConfig.KubeletRoot, "")
	flags.StringVar(&k.Kubeconfig, "kubeconfig", "", "")
	flags.StringVar(&k.NodeName, "hostname-override", "", "")
	if err := flags.Parse(args); err != nil {
		return k, fmt.Errorf("kubelet's command line: %w", err)
	}
	makeAbsolute(cwd, configFile, dropInDir, certDir, &k.server.certFile, &k.NodeConfig.KubeletRoot, &k.Kubeconfig)

	// Startup and server are set even if a config file cannot be read.
	cfg, readErr := readConfigFiles(*configFile, *dropInDir)
	k.Startup = Startup{
		ConfigFile:      *configFile,
		DropInDir:       *dropInDir,
		RuntimeEndpoint: cmp.Or(*runtimeEndpoint, cfg.ContainerRuntimeEndpoint),
		ImageEndpoint:   cfg.ImageServiceEndpoint,
	}
	if flags.Changed("image-service-endpoint") {
		k.Startup.ImageEndpoint = *imageEndpoint
		k.Startup.ImageEndpointIsFlag = true
	}
	k.server = server{
		address:  cmp.Or(k.server.address, cfg.Address),
		port:     cmp.Or(k.server.port, cfg.Port),
		certFile: cmp.Or(k.server.certFile, cfg.TLSCertFile, filepath.Join(*certDir, "kubelet.crt")),
	}
	if readErr != nil {
		return k, readErr
	}

	// An eviction flag replaces the whole map from the files. The two are not merged.
	if flags.Changed("eviction-hard") {
		cfg.EvictionHard = splitThresholds(*evictionHard, "<")
	}
	if flags.Changed("eviction-soft") {
		cfg.EvictionSoft = splitThresholds(*evictionSoft, "<")
	}
	if flags.Changed("eviction-minimum-reclaim") {
		cfg.EvictionMinimumReclaim = splitThresholds(*minimumReclaim, "=")
	}
	if flags.Changed("serialize-image-pulls") {
		cfg.SerializeImagePulls = serializePulls
	}
	cfg.ImageGCHighThresholdPercent = cmp.Or(*imageGCHigh, cfg.ImageGCHighThresholdPercent)
	cfg.ImageMinimumGCAge.Duration = cmp.Or(*imageMinimumAge, cfg.ImageMinimumGCAge.Duration)
	cfg.RuntimeRequestTimeout.Duration = cmp.Or(*requestTimeout, cfg.RuntimeRequestTimeout.Duration)
	err := cfg.apply(&k.NodeConfig, sourceFiles)
	return k, err
}

// makeAbsolute resolves each relative path against dir, in place. Empty paths stay empty.
func makeAbsolute(dir string, paths ...*string) {
	for _, path := range paths {
		if *path != "" && !filepath.IsAbs(*path) {
			*path = filepath.Join(dir, *path)
		}
	}
}

// splitThresholds converts flag values such as "memory.available<1Gi,nodefs.available<10%" to a map
// from signal to level.
func splitThresholds(statements []string, operator string) map[string]string {
	thresholds := map[string]string{}
	for statement := range strings.SplitSeq(strings.Join(statements, ","), ",") {
		if signal, level, found := strings.Cut(statement, operator); found {
			thresholds[strings.TrimSpace(signal)] = strings.TrimSpace(level)
		}
	}
	return thresholds
}
