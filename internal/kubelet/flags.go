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

// fromArgs reads kubelet's command line, and the files that it names.
func fromArgs(args []string, cwd string) (Kubelet, error) {
	k := Kubelet{NodeConfig: eviction.DefaultNodeConfig()}
	flags := procfs.NewFlagSet("kubelet")
	flags.SetNormalizeFunc(func(_ *pflag.FlagSet, name string) pflag.NormalizedName {
		return pflag.NormalizedName(strings.ReplaceAll(name, "_", "-"))
	})
	var (
		file    = flags.String("config", "", "")
		dropIns = flags.String("config-dir", "", "")
		hard    = flags.StringArray("eviction-hard", nil, "")
		soft    = flags.StringArray("eviction-soft", nil, "")
		timeout = flags.Duration("runtime-request-timeout", 0, "")
		serial  = flags.Bool("serialize-image-pulls", true, "")
		certDir = flags.String("cert-dir", "/var/lib/kubelet/pki", "")
		runtime = flags.String("container-runtime-endpoint", "", "")
		images  = flags.String("image-service-endpoint", "", "")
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
	for _, path := range []*string{file, dropIns, certDir, &k.server.certFile, &k.NodeConfig.KubeletRoot, &k.Kubeconfig} {
		if *path != "" && !filepath.IsAbs(*path) {
			*path = filepath.Join(cwd, *path)
		}
	}

	settings, err := readConfigFiles(*file, *dropIns)
	k.Startup = Startup{
		ConfigFile: *file, DropInDir: *dropIns, RuntimeEndpoint: cmp.Or(*runtime, settings.ContainerRuntimeEndpoint),
		ImageEndpoint: settings.ImageServiceEndpoint,
	}
	if flags.Changed("image-service-endpoint") {
		k.Startup.ImageEndpoint, k.Startup.ImageEndpointIsFlag = *images, true
	}
	k.server = server{
		address:  cmp.Or(k.server.address, settings.Address),
		port:     cmp.Or(k.server.port, settings.Port),
		certFile: cmp.Or(k.server.certFile, settings.TLSCertFile, filepath.Join(*certDir, "kubelet.crt")),
	}
	if err != nil {
		return k, err
	}
	// A flag replaces its whole map.
	if flags.Changed("eviction-hard") {
		settings.EvictionHard = splitThresholds(*hard)
	}
	if flags.Changed("eviction-soft") {
		settings.EvictionSoft = splitThresholds(*soft)
	}
	if flags.Changed("serialize-image-pulls") {
		settings.SerializeImagePulls = serial
	}
	settings.RuntimeRequestTimeout.Duration = cmp.Or(*timeout, settings.RuntimeRequestTimeout.Duration)
	err = settings.apply(&k.NodeConfig, sourceFiles)
	return k, err
}

func splitThresholds(statements []string) map[string]string {
	thresholds := map[string]string{}
	for statement := range strings.SplitSeq(strings.Join(statements, ","), ",") {
		if signal, level, found := strings.Cut(statement, "<"); found {
			thresholds[strings.TrimSpace(signal)] = strings.TrimSpace(level)
		}
	}
	return thresholds
}
