package estimate

import (
	"context"
	"encoding/base64"
	"errors"
	"net/http"
	"net/url"
	"strings"

	"github.com/containerd/containerd/v2/core/remotes/docker"
	dockerconfig "github.com/containerd/containerd/v2/core/remotes/docker/config"
	"github.com/containerd/errdefs"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// Source names an image and says how to reach its registry.
type Source struct {
	// Image is the image's name, as written in a pod spec.
	Image string
	// Auth is the credential from the CRI PullImage request, if there is one. It is never logged or stored.
	Auth *cri.AuthConfig
	// HostDirs are the directories of containerd's registry config_path.
	HostDirs []string
	// Proxy returns the proxy for a URL. If Proxy is nil, this process's environment variables select the proxy.
	Proxy func(*url.URL) (*url.URL, error)
	// Root is the index or manifest that the name resolves to, if the caller already knows it.
	Root ocispec.Descriptor
	// Snapshotter is the name of the snapshotter that the layers will be unpacked into.
	Snapshotter string
}

// hosts configures registry hosts from hosts.toml files, as containerd does. It calls onClient for each HTTP
// client that is created, so that the caller can close the client's connections later.
func (s Source) hosts(ctx context.Context, onClient func(*http.Client)) docker.RegistryHosts {
	return dockerconfig.ConfigureHosts(ctx, dockerconfig.HostOptions{
		HostDir:     s.hostDir,
		Credentials: s.credentials,
		UpdateClient: func(client *http.Client) error {
			transport, ok := client.Transport.(*http.Transport)
			if !ok {
				return nil
			}
			transport.MaxIdleConnsPerHost = parallelReads
			if s.Proxy != nil {
				transport.Proxy = func(request *http.Request) (*url.URL, error) {
					return s.Proxy(request.URL)
				}
			}
			// Pass a separate client, because containerd may later wrap the transport of the
			// original client in a type that cannot close idle connections.
			onClient(&http.Client{Transport: transport})
			return nil
		},
	})
}

// hostDir returns the first directory under HostDirs that configures the host, or "" if there is none.
func (s Source) hostDir(host string) (string, error) {
	for _, root := range s.HostDirs {
		dir, err := dockerconfig.HostDirFromRoot(root)(host)
		if !errdefs.IsNotFound(err) {
			return dir, err
		}
	}
	return "", nil
}

// credentials returns the user name and secret in Auth for a host. It follows the rules of containerd's CRI plugin.
func (s Source) credentials(host string) (user, secret string, err error) {
	if address := s.Auth.GetServerAddress(); address != "" {
		server, err := url.Parse(address)
		if err != nil {
			return "", "", errors.New("the credential's server address is not a URL")
		}
		if server.Host != host {
			return "", "", nil
		}
	}

	switch {
	case s.Auth.GetUsername() != "":
		return s.Auth.GetUsername(), s.Auth.GetPassword(), nil
	case s.Auth.GetIdentityToken() != "":
		return "", s.Auth.GetIdentityToken(), nil
	case s.Auth.GetAuth() == "":
		return "", "", nil
	}

	pair, err := base64.StdEncoding.DecodeString(s.Auth.GetAuth())
	user, secret, found := strings.Cut(string(pair), ":")
	if err != nil || !found {
		return "", "", errors.New("the credential is not user:password in base64")
	}
	return user, strings.Trim(secret, "\x00"), nil
}
