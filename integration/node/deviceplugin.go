package node

import (
	"context"
	"fmt"
	"path"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
	podresourcesv1 "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/gpuguard/gpuguard/internal/socket"
)

const (
	// GPUResource is the resource that the node's built-in device plugin advertises.
	GPUResource = "nvidia.com/gpu"
	// AllocatedVariable is an environment variable that lists the devices that kubelet allocated to a container.
	// Tests cannot use NVIDIA_VISIBLE_DEVICES for that, because gpuguard rewrites it.
	AllocatedVariable = "TEST_ALLOCATED_GPUS"
	// DeviceCheckpoint is the file in which kubelet records device allocations.
	DeviceCheckpoint = pluginapi.DevicePluginPath + "kubelet_internal_checkpoint"

	podResourcesSocket = "/var/lib/kubelet/pod-resources/kubelet.sock"
)

// Plugin describes a kubelet device plugin.
type Plugin struct {
	Resource string
	IDs      []string
	// AllocateResponse returns the Allocate response for a container that gets the given devices. If Answer is nil, the plugin
	// behaves like NVIDIA's plugin with its defaults: it sets NVIDIA_VISIBLE_DEVICES and leaves the rest to the runtime.
	AllocateResponse func(ids []string) *pluginapi.ContainerAllocateResponse
}

type pluginServer struct {
	pluginapi.UnimplementedDevicePluginServer
	Plugin

	server *grpc.Server
}

// startGPUPlugin starts the device plugin for the simulated GPUs. It must be called after every start of kubelet,
// because kubelet removes the plugins' sockets when it starts.
func (n *Node) startGPUPlugin(ctx context.Context) (err error) {
	plugin := Plugin{Resource: GPUResource}
	for _, gpu := range GPUs {
		plugin.IDs = append(plugin.IDs, gpu.UUID)
	}
	n.plugin, err = plugin.start(ctx)
	return err
}

// RunPlugin runs an additional device plugin until the test ends.
func (n *Node) RunPlugin(t *testing.T, plugin Plugin) {
	t.Helper()
	running, err := plugin.start(t.Context())
	require.NoError(t, err)
	t.Cleanup(running.server.Stop)
	require.NoError(t, n.waitAllocatable(t.Context(), plugin.Resource, len(plugin.IDs)))
}

// start serves the plugin, registers it with kubelet, and waits until kubelet lists its devices.
func (p Plugin) start(ctx context.Context) (*pluginServer, error) {
	endpoint := path.Base(p.Resource) + ".sock"
	listener, err := socket.Listen(ctx, filepath.Join(pluginapi.DevicePluginPath, endpoint))
	if err != nil {
		return nil, err
	}
	plugin := &pluginServer{Plugin: p, server: grpc.NewServer()}
	pluginapi.RegisterDevicePluginServer(plugin.server, plugin)
	go func() { _ = plugin.server.Serve(listener) }()

	conn, err := dialKubelet(pluginapi.KubeletSocket)
	if err != nil {
		return plugin, err
	}
	defer conn.Close()
	request := &pluginapi.RegisterRequest{Version: pluginapi.Version, Endpoint: endpoint, ResourceName: p.Resource}
	if _, err := pluginapi.NewRegistrationClient(conn).Register(ctx, request); err != nil {
		return plugin, err
	}
	err = Eventually(ctx, Timeout(), "kubelet to list "+p.Resource, func() error { return p.checkAllocatable(ctx) })
	return plugin, err
}

func dialKubelet(socketPath string) (*grpc.ClientConn, error) {
	return grpc.NewClient("unix://"+socketPath, grpc.WithTransportCredentials(insecure.NewCredentials()))
}

// checkAllocatable returns an error unless kubelet lists all of the plugin's devices. It queries kubelet directly,
// because the Node object may still have the status that an earlier kubelet reported.
func (p Plugin) checkAllocatable(ctx context.Context) error {
	conn, err := dialKubelet(podResourcesSocket)
	if err != nil {
		return err
	}
	defer conn.Close()
	client := podresourcesv1.NewPodResourcesListerClient(conn)
	reply, err := client.GetAllocatableResources(ctx, &podresourcesv1.AllocatableResourcesRequest{})
	if err != nil {
		return err
	}

	count := 0
	for _, device := range reply.GetDevices() {
		if device.GetResourceName() == p.Resource {
			count++
		}
	}
	if count != len(p.IDs) {
		return fmt.Errorf("kubelet lists %d devices", count)
	}
	return nil
}

func (*pluginServer) GetDevicePluginOptions(context.Context, *pluginapi.Empty) (*pluginapi.DevicePluginOptions, error) {
	return &pluginapi.DevicePluginOptions{}, nil
}

func (p *pluginServer) ListAndWatch(_ *pluginapi.Empty, stream pluginapi.DevicePlugin_ListAndWatchServer) error {
	listing := &pluginapi.ListAndWatchResponse{}
	for _, id := range p.IDs {
		listing.Devices = append(listing.Devices, &pluginapi.Device{ID: id, Health: pluginapi.Healthy})
	}
	if err := stream.Send(listing); err != nil {
		return err
	}
	<-stream.Context().Done()
	return nil
}

func (p *pluginServer) Allocate(_ context.Context, request *pluginapi.AllocateRequest) (*pluginapi.AllocateResponse, error) {
	reply := &pluginapi.AllocateResponse{}
	for _, container := range request.GetContainerRequests() {
		ids := strings.Join(container.GetDevicesIds(), ",")
		response := &pluginapi.ContainerAllocateResponse{Envs: map[string]string{"NVIDIA_VISIBLE_DEVICES": ids}}
		if p.AllocateResponse != nil {
			response = p.AllocateResponse(container.GetDevicesIds())
		}
		if response.Envs == nil {
			response.Envs = map[string]string{}
		}
		response.Envs[AllocatedVariable] = ids
		reply.ContainerResponses = append(reply.ContainerResponses, response)
	}
	return reply, nil
}
