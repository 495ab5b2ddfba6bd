package node

import (
	"context"
	"fmt"
	"path/filepath"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
	podresourcesv1 "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/gpuguard/gpuguard/internal/socket"
)

const (
	// GPUResource is what the device plugin offers.
	GPUResource = "nvidia.com/gpu"
	// AllocatedVariable carries kubelet's allocation past gpuguard, which
	// rewrites NVIDIA_VISIBLE_DEVICES, for tests to compare against.
	AllocatedVariable = "TEST_ALLOCATED_GPUS"
	// DeviceCheckpoint is kubelet's record of allocations.
	DeviceCheckpoint = pluginapi.DevicePluginPath + "kubelet_internal_checkpoint"

	podResourcesSocket = "/var/lib/kubelet/pod-resources/kubelet.sock"
)

// devicePlugin behaves as NVIDIA's does by default: it sets a variable, and
// leaves the rest to the runtime.
type devicePlugin struct {
	pluginapi.UnimplementedDevicePluginServer

	server *grpc.Server
}

// startDevicePlugin is called for each kubelet, which removes the plugins' sockets as it starts.
func startDevicePlugin(ctx context.Context) (*devicePlugin, error) {
	const endpoint = "simulated-gpus.sock"
	// Kubelet opens its own socket only after it has cleared the directory.
	err := Eventually(ctx, Patience, "kubelet's plugin socket", func() error { return accepts("unix", pluginapi.KubeletSocket)(ctx) })
	if err != nil {
		return nil, err
	}
	listener, err := socket.Listen(ctx, filepath.Join(pluginapi.DevicePluginPath, endpoint))
	if err != nil {
		return nil, err
	}
	plugin := &devicePlugin{server: grpc.NewServer()}
	pluginapi.RegisterDevicePluginServer(plugin.server, plugin)
	go func() { _ = plugin.server.Serve(listener) }()

	conn, err := grpc.NewClient("unix://"+pluginapi.KubeletSocket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return plugin, err
	}
	defer conn.Close()
	request := &pluginapi.RegisterRequest{Version: pluginapi.Version, Endpoint: endpoint, ResourceName: GPUResource}
	if _, err := pluginapi.NewRegistrationClient(conn).Register(ctx, request); err != nil {
		return plugin, err
	}
	return plugin, Eventually(ctx, Patience, "kubelet to have the GPUs", func() error { return checkAllocatable(ctx) })
}

// checkAllocatable asks kubelet itself: the Node object may be its predecessor's.
func checkAllocatable(ctx context.Context) error {
	conn, err := grpc.NewClient("unix://"+podResourcesSocket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	defer conn.Close()
	reply, err := podresourcesv1.NewPodResourcesListerClient(conn).GetAllocatableResources(ctx, &podresourcesv1.AllocatableResourcesRequest{})
	if count := len(reply.GetDevices()); err == nil && count != len(GPUs) {
		return fmt.Errorf("it has %d", count)
	}
	return err
}

func (*devicePlugin) GetDevicePluginOptions(context.Context, *pluginapi.Empty) (*pluginapi.DevicePluginOptions, error) {
	return &pluginapi.DevicePluginOptions{}, nil
}

func (*devicePlugin) ListAndWatch(_ *pluginapi.Empty, stream pluginapi.DevicePlugin_ListAndWatchServer) error {
	listing := &pluginapi.ListAndWatchResponse{}
	for _, gpu := range GPUs {
		listing.Devices = append(listing.Devices, &pluginapi.Device{ID: gpu.UUID, Health: pluginapi.Healthy})
	}
	if err := stream.Send(listing); err != nil {
		return err
	}
	<-stream.Context().Done()
	return nil
}

func (*devicePlugin) Allocate(_ context.Context, request *pluginapi.AllocateRequest) (*pluginapi.AllocateResponse, error) {
	reply := &pluginapi.AllocateResponse{}
	for _, container := range request.GetContainerRequests() {
		ids := strings.Join(container.GetDevicesIds(), ",")
		reply.ContainerResponses = append(reply.ContainerResponses, &pluginapi.ContainerAllocateResponse{
			Envs: map[string]string{"NVIDIA_VISIBLE_DEVICES": ids, AllocatedVariable: ids},
		})
	}
	return reply, nil
}
