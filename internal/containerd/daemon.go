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

// Daemon is how containerd was started. The zero value knows nothing.
type Daemon struct {
	PID int32

	args []string
	env  map[string]string
}

// FindDaemon looks at the process behind a socket.
func FindDaemon(ctx context.Context, address string) (Daemon, error) {
	pid, err := serverPID(ctx, address)
	if err != nil {
		return Daemon{}, err
	}
	process := procfs.Process(pid)
	variables, err := process.Environ()
	return Daemon{PID: pid, args: process.Args(), env: variables}, err
}

// Proxy returns the choice of proxy that its environment makes, or nil if that names none.
func (d Daemon) Proxy() func(*url.URL) (*url.URL, error) {
	get := func(name string) string { return cmp.Or(d.env[name], d.env[strings.ToLower(name)]) }
	config := httpproxy.Config{HTTPProxy: get("HTTP_PROXY"), HTTPSProxy: get("HTTPS_PROXY"), NoProxy: get("NO_PROXY")}
	if config.HTTPProxy == "" && config.HTTPSProxy == "" {
		return nil
	}
	return config.ProxyFunc()
}

// DefaultConfigFile is containerd's main settings file, unless a flag names another.
const DefaultConfigFile = "/etc/containerd/config.toml"

// ConfigFile returns its main settings file, as its command line has it.
func (d Daemon) ConfigFile() string {
	flags := procfs.NewFlagSet("containerd")
	path := flags.StringP("config", "c", DefaultConfigFile, "")
	// containerd takes its long flags with one dash too.
	args := slices.Clone(d.args)
	for i, arg := range args {
		if strings.HasPrefix(arg, "-config") {
			args[i] = "-" + arg
		}
	}
	_ = flags.Parse(args)
	return *path
}

// HostDirs returns the registry config_path in its main settings file, if it has one.
func (d Daemon) HostDirs() []string {
	type cri struct {
		Registry struct {
			ConfigPath string `toml:"config_path"`
		} `toml:"registry"`
	}
	var settings struct {
		Plugins struct {
			Version2 cri `toml:"io.containerd.grpc.v1.cri"`
			Later    cri `toml:"io.containerd.cri.v1.images"`
		} `toml:"plugins"`
	}
	data, err := os.ReadFile(d.ConfigFile())
	if err != nil || toml.Unmarshal(data, &settings) != nil {
		return nil
	}
	return filepath.SplitList(cmp.Or(settings.Plugins.Later.Registry.ConfigPath, settings.Plugins.Version2.Registry.ConfigPath))
}

func serverPID(ctx context.Context, path string) (int32, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", path)
	if err != nil {
		return 0, err
	}
	defer conn.Close()
	return socket.PeerPID(conn)
}
