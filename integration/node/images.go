package node

import (
	"context"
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

// registryName is the host name in image references. It is not in DNS: containerd finds the registry through hosts.toml.
const registryName = "registry.test"

// Image returns the full name of an image in the node's registry.
// The image "base" has only the base layer, which holds busybox and the workload program.
func Image(name string) string { return registryName + "/" + name + ":latest" }

// startRegistry starts the node's registry, and pushes the images "pause" and "base" to it.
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
	n.baseLayer, err = registry.NewLayer(ocispec.MediaTypeImageLayerGzip, files...)
	if err != nil {
		return err
	}
	if err := n.PushImage("pause"); err != nil {
		return err
	}
	return n.PushImage("base")
}

// baseFiles returns the files of the base layer.
func baseFiles(ctx context.Context) ([]registry.File, error) {
	files := []registry.File{
		{Name: "bin/"},
		{Name: "run/"},
		{Name: "tmp/"},
		{Name: "var/"},
		{Name: "var/run", Link: "/run"},
	}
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
	if err != nil {
		return nil, err
	}
	for applet := range strings.FieldsSeq(applets) {
		if applet != "busybox" {
			files = append(files, registry.File{Name: "bin/" + applet, Link: "busybox"})
		}
	}
	return files, nil
}

// PushImage pushes an image that has the given layers on top of the base layer.
// The image's default command waits until it is stopped.
func (n *Node) PushImage(name string, layers ...registry.Layer) error {
	return n.Registry.Push(name, imageConfig(name), n.withBaseLayer(layers)...)
}

// PushImageAs is like [Node.PushImage], but the caller chooses the tag and the image config.
func (n *Node) PushImageAs(name, tag string, config ocispec.ImageConfig, layers ...registry.Layer) error {
	image := ocispec.Image{Platform: ocispec.Platform{OS: "linux", Architecture: runtime.GOARCH}, Config: config}
	_, err := n.Registry.PushManifest(name, tag, registry.OCI, image, n.withBaseLayer(layers)...)
	return err
}

// PushImageWithVolume pushes an image of the base layer that declares a volume.
func (n *Node) PushImageWithVolume(name, path string) error {
	config := imageConfig(name)
	config.Volumes = map[string]struct{}{path: {}}
	return n.Registry.Push(name, config, n.baseLayer)
}

// PushImageWithStopSignal pushes an image of the base layer that has a STOPSIGNAL.
func (n *Node) PushImageWithStopSignal(name, signal string) error {
	config := imageConfig(name)
	config.StopSignal = signal
	return n.Registry.Push(name, config, n.baseLayer)
}

func (n *Node) withBaseLayer(layers []registry.Layer) []registry.Layer {
	return append([]registry.Layer{n.baseLayer}, layers...)
}

func imageConfig(name string) ocispec.ImageConfig {
	return ocispec.ImageConfig{Cmd: []string{"workload", "pause"}, Env: []string{"PATH=/usr/bin:/bin", "IMAGE=" + name}}
}

// RemoveImages removes every image except "pause" and "base" from containerd, and waits until their disk space is free.
func (n *Node) RemoveImages(ctx context.Context) error {
	listing, err := n.Images.ListImages(ctx, &cri.ListImagesRequest{})
	if err != nil {
		return err
	}
	for _, image := range listing.GetImages() {
		tags := image.GetRepoTags()
		if slices.Contains(tags, Image("pause")) || slices.Contains(tags, Image("base")) {
			continue
		}
		request := &cri.RemoveImageRequest{Image: &cri.ImageSpec{Image: image.GetId()}}
		if _, err := n.Images.RemoveImage(ctx, request); err != nil {
			return err
		}
	}
	// An image's snapshots stay until kubelet has removed the exited containers that use them.
	return Eventually(ctx, Timeout(), "the images' space to be freed", n.checkDiskMostlyFree)
}

// checkDiskMostlyFree returns an error if less than 90% of the disk is free. The ballast file counts as free space.
func (n *Node) checkDiskMostlyFree() error {
	usage, err := n.Disk()
	if err != nil {
		return err
	}
	if ballast, err := os.Stat(ballastPath); err == nil {
		usage.Available += ballast.Size()
	}
	if usage.Available < usage.Capacity*9/10 {
		return fmt.Errorf("%d of %d bytes are free", usage.Available, usage.Capacity)
	}
	return nil
}
