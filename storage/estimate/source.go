package estimate

import (
	"context"
	"encoding/base64"
	"errors"
	"net/url"
	"strings"

	"github.com/containerd/containerd/v2/core/remotes/docker"
	dockerconfig "github.com/containerd/containerd/v2/core/remotes/docker/config"
	"github.com/containerd/errdefs"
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
}

func (s Source) hosts(ctx context.Context) docker.RegistryHosts {
	return dockerconfig.ConfigureHosts(ctx, dockerconfig.HostOptions{HostDir: s.hostDir, Credentials: s.credentials})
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
	return user, secret, nil
}
