package containerd

import (
	"cmp"
	"context"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"
	"golang.org/x/net/http/httpproxy"

	"github.com/gpuguard/gpuguard/internal/procfs"
	"github.com/gpuguard/gpuguard/internal/socket"
)

// DefaultConfigFile is containerd's main config file when its command line has no --config flag.
const DefaultConfigFile = "/etc/containerd/config.toml"

// Daemon describes the running containerd process. The zero value has no arguments and an empty environment.
type Daemon struct {
	PID int32

	args []string
	env  map[string]string
}

// FindDaemon reads the command line and the environment of the process that listens on the socket at address.
func FindDaemon(ctx context.Context, address string) (Daemon, error) {
	pid, err := serverPID(ctx, address)
	if err != nil {
		return Daemon{}, err
	}
	process := procfs.Process(pid)
	env, err := process.Environ()
	return Daemon{PID: pid, args: process.Args(), env: env}, err
}

// Proxy returns a function that selects an HTTP proxy from containerd's environment variables.
// It returns nil if they set no proxy.
func (d Daemon) Proxy() func(*url.URL) (*url.URL, error) {
	config := httpproxy.Config{
		HTTPProxy:  d.proxyVariable("HTTP_PROXY"),
		HTTPSProxy: d.proxyVariable("HTTPS_PROXY"),
		NoProxy:    d.proxyVariable("NO_PROXY"),
	}
	if config.HTTPProxy == "" && config.HTTPSProxy == "" {
		return nil
	}
	return config.ProxyFunc()
}

// proxyVariable returns an environment variable of containerd, or its lower-case variant if the variable is empty.
func (d Daemon) proxyVariable(name string) string {
	return cmp.Or(d.env[name], d.env[strings.ToLower(name)])
}

// ConfigFile returns the path of containerd's main config file, from containerd's command line.
func (d Daemon) ConfigFile() string {
	flags := procfs.NewFlagSet("containerd")
	path := flags.StringP("config", "c", DefaultConfigFile, "")
	// containerd also accepts long flags with a single dash, but pflag does not.
	args := slices.Clone(d.args)
	for i, arg := range args {
		if strings.HasPrefix(arg, "-config") {
			args[i] = "-" + arg
		}
	}
	_ = flags.Parse(args)
	return *path
}

// HostDirs returns the directories in the registry config_path setting of containerd's main config file.
// It returns no directories if the setting is missing or the file cannot be read.
func (d Daemon) HostDirs() []string {
	type criPlugin struct {
		Registry struct {
			ConfigPath string `toml:"config_path"`
		} `toml:"registry"`
	}
	// The name of the plugin changed in version 3 of containerd's config format.
	var config struct {
		Plugins struct {
			Version2 criPlugin `toml:"io.containerd.grpc.v1.cri"`
			Version3 criPlugin `toml:"io.containerd.cri.v1.images"`
		} `toml:"plugins"`
	}

	data, err := os.ReadFile(d.ConfigFile())
	if err != nil {
		return nil
	}
	if err := toml.Unmarshal(data, &config); err != nil {
		return nil
	}
	configPath := cmp.Or(config.Plugins.Version3.Registry.ConfigPath, config.Plugins.Version2.Registry.ConfigPath)
	return filepath.SplitList(configPath)
}

// serverPID returns the ID of the process that listens on a Unix socket.
func serverPID(ctx context.Context, path string) (int32, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", path)
	if err != nil {
		return 0, err
	}
	defer conn.Close()
	return socket.PeerPID(conn)
}
