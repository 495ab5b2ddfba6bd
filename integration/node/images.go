package node

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/integration/registry"
)

// registryName resolves nowhere: only hosts.toml leads to the registry.
const registryName = "registry.test"

// Image returns the full name of an image in the node's registry. "base" has
// busybox and the workload program.
func Image(name string) string { return registryName + "/" + name + ":latest" }

func (n *Node) startRegistry(ctx context.Context) error {
	n.Registry = registry.Start()
	hosts := fmt.Sprintf("server = %q\n", "http://"+n.Registry.Host())
	if err := WriteFile("/etc/containerd/certs.d/"+registryName+"/hosts.toml", hosts); err != nil {
		return err
	}
	files, err := baseFiles(ctx)
	if err != nil {
		return err
	}
	if n.baseLayer, err = registry.NewLayer(ocispec.MediaTypeImageLayerGzip, files...); err != nil {
		return err
	}
	return errors.Join(n.PushImage("pause"), n.PushImage("base"))
}

func baseFiles(ctx context.Context) ([]registry.File, error) {
	files := []registry.File{{Name: "bin/"}, {Name: "run/"}, {Name: "tmp/"}, {Name: "var/"}, {Name: "var/run", Link: "/run"}}
	for _, name := range []string{"busybox", "workload"} {
		path, err := exec.LookPath(name)
		if err != nil {
			return nil, err
		}
		data, err := os.ReadFile(path)
		if err != nil {
			return nil, err
		}
		files = append(files, registry.File{Name: "bin/" + name, Data: data})
	}
	applets, err := Run(ctx, "busybox", "--list")
	for applet := range strings.FieldsSeq(applets) {
		if applet != "busybox" {
			files = append(files, registry.File{Name: "bin/" + applet, Link: "busybox"})
		}
	}
	return files, err
}

// PushImage stores an image of the base layer with the given ones on top. It
// waits until it is stopped.
func (n *Node) PushImage(name string, layers ...registry.Layer) error {
	return n.Registry.Push(name, imageConfig(name), append([]registry.Layer{n.baseLayer}, layers...)...)
}

// PushImageAs stores an image of the base layer and the given ones under any name, tag and settings.
func (n *Node) PushImageAs(name, tag string, config ocispec.ImageConfig, layers ...registry.Layer) error {
	image := ocispec.Image{Platform: ocispec.Platform{OS: "linux", Architecture: runtime.GOARCH}, Config: config}
	_, err := n.Registry.PushManifest(name, tag, registry.OCI, image, append([]registry.Layer{n.baseLayer}, layers...)...)
	return err
}

// PushImageWithVolume stores an image of the base layer that declares a volume.
func (n *Node) PushImageWithVolume(name, path string) error {
	config := imageConfig(name)
	config.Volumes = map[string]struct{}{path: {}}
	return n.Registry.Push(name, config, n.baseLayer)
}

// PushImageWithStopSignal stores an image of the base layer that has a STOPSIGNAL.
func (n *Node) PushImageWithStopSignal(name, signal string) error {
	config := imageConfig(name)
	config.StopSignal = signal
	return n.Registry.Push(name, config, n.baseLayer)
}

func imageConfig(name string) ocispec.ImageConfig {
	return ocispec.ImageConfig{Cmd: []string{"workload", "pause"}, Env: []string{"PATH=/usr/bin:/bin", "IMAGE=" + name}}
}

// RemoveImages removes every image but "pause" and "base", and waits for their space.
func (n *Node) RemoveImages(ctx context.Context) error {
	listing, err := n.Images.ListImages(ctx, &cri.ListImagesRequest{})
	if err != nil {
		return err
	}
	for _, image := range listing.GetImages() {
		if slices.Contains(image.GetRepoTags(), Image("pause")) || slices.Contains(image.GetRepoTags(), Image("base")) {
			continue
		}
		if _, err := n.Images.RemoveImage(ctx, &cri.RemoveImageRequest{Image: &cri.ImageSpec{Image: image.GetId()}}); err != nil {
			return err
		}
	}
	// An image's snapshots stay until kubelet has removed its dead containers.
	return Eventually(ctx, Timeout(), "the images' space to be freed", func() error {
		usage, err := n.Disk()
		if ballast, statErr := os.Stat(ballastPath); statErr == nil {
			usage.Available += ballast.Size()
		}
		if err == nil && usage.Available < usage.Capacity*9/10 {
			return fmt.Errorf("%d of %d bytes are free", usage.Available, usage.Capacity)
		}
		return err
	})
}
