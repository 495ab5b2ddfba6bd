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

// Source says where an image comes from.
type Source struct {
	// Image is a name as a pod gives it.
	Image string
	// Auth is the pull's own credential, if it has one. It is never logged or stored.
	Auth *cri.AuthConfig
	// HostDirs are the directories of containerd's registry config_path.
	HostDirs []string
	// Proxy picks the proxy for a URL. If it is nil, this process's environment does.
	Proxy func(*url.URL) (*url.URL, error)
	// Root is what the name resolves to, where that is known already.
	Root ocispec.Descriptor
	// Snapshotter is the name of the one that will get the layers.
	Snapshotter string
}

// hosts passes each client that it makes to made.
func (s Source) hosts(ctx context.Context, made func(*http.Client)) docker.RegistryHosts {
	return dockerconfig.ConfigureHosts(ctx, dockerconfig.HostOptions{
		HostDir:     s.hostDir,
		Credentials: s.credentials,
		UpdateClient: func(client *http.Client) error {
			if transport, ok := client.Transport.(*http.Transport); ok {
				transport.MaxIdleConnsPerHost = parallelReads
				if s.Proxy != nil {
					transport.Proxy = func(request *http.Request) (*url.URL, error) { return s.Proxy(request.URL) }
				}
				// containerd may yet wrap the transport in one that cannot close its connections.
				made(&http.Client{Transport: transport})
			}
			return nil
		},
	})
}

func (s Source) hostDir(host string) (string, error) {
	for _, root := range s.HostDirs {
		if dir, err := dockerconfig.HostDirFromRoot(root)(host); !errdefs.IsNotFound(err) {
			return dir, err
		}
	}
	return "", nil
}

// credentials picks from Auth by the rules of containerd's CRI plugin.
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
