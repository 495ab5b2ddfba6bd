package imagestore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"strings"

	"github.com/pelletier/go-toml/v2"
	"golang.org/x/net/http/httpproxy"
	"golang.org/x/sys/unix"

	"github.com/gpuguard/gpuguard/internal/cmdline"
)

// Daemon is how containerd was started. The zero value knows nothing.
type Daemon struct {
	PID int32

	args      []string
	variables map[string]string
}

// FindDaemon looks at the process behind a socket.
func FindDaemon(ctx context.Context, socket string) (Daemon, error) {
	pid, err := serverPID(ctx, socket)
	if err != nil {
		return Daemon{}, err
	}
	args, argsErr := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
	environ, err := os.ReadFile(fmt.Sprintf("/proc/%d/environ", pid))
	d := Daemon{PID: pid, args: strings.Split(string(args), "\x00"), variables: map[string]string{}}
	for variable := range strings.SplitSeq(string(environ), "\x00") {
		name, value, _ := strings.Cut(variable, "=")
		d.variables[name] = value
	}
	return d, errors.Join(argsErr, err)
}

// Proxy returns the choice of proxy that its environment makes, or nil if that names none.
func (d Daemon) Proxy() func(*url.URL) (*url.URL, error) {
	get := func(name string) string { return cmp.Or(d.variables[name], d.variables[strings.ToLower(name)]) }
	config := httpproxy.Config{HTTPProxy: get("HTTP_PROXY"), HTTPSProxy: get("HTTPS_PROXY"), NoProxy: get("NO_PROXY")}
	if config.HTTPProxy == "" && config.HTTPSProxy == "" {
		return nil
	}
	return config.ProxyFunc()
}

// HostDirs returns the registry config_path in its main settings file, if it has one.
func (d Daemon) HostDirs() []string {
	flags := cmdline.Flags("containerd")
	path := flags.StringP("config", "c", "/etc/containerd/config.toml", "")
	_ = flags.Parse(d.args)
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
	data, err := os.ReadFile(*path)
	if err != nil || toml.Unmarshal(data, &settings) != nil {
		return nil
	}
	return filepath.SplitList(cmp.Or(settings.Plugins.Later.Registry.ConfigPath, settings.Plugins.Version2.Registry.ConfigPath))
}

func serverPID(ctx context.Context, socket string) (int32, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", socket)
	if err != nil {
		return 0, err
	}
	defer conn.Close()
	raw, err := conn.(*net.UnixConn).SyscallConn()
	if err != nil {
		return 0, err
	}
	var peer *unix.Ucred
	controlErr := raw.Control(func(fd uintptr) { peer, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	if err := errors.Join(controlErr, err); err != nil {
		return 0, err
	}
	return peer.Pid, nil
}
