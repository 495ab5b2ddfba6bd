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
	// GPUResource is what the node's own device plugin offers.
	GPUResource = "nvidia.com/gpu"
	// AllocatedVariable carries kubelet's allocation past gpuguard, which
	// rewrites NVIDIA_VISIBLE_DEVICES, for tests to compare against.
	AllocatedVariable = "TEST_ALLOCATED_GPUS"
	// DeviceCheckpoint is kubelet's record of allocations.
	DeviceCheckpoint = pluginapi.DevicePluginPath + "kubelet_internal_checkpoint"

	podResourcesSocket = "/var/lib/kubelet/pod-resources/kubelet.sock"
)

// Plugin is a device plugin.
type Plugin struct {
	Resource string
	IDs      []string
	// Answer is what a container with the given devices is to get. Without it
	// the plugin behaves as NVIDIA's does by default: it sets a variable, and
	// leaves the rest to the runtime.
	Answer func(ids []string) *pluginapi.ContainerAllocateResponse
}

type pluginServer struct {
	pluginapi.UnimplementedDevicePluginServer
	Plugin

	server *grpc.Server
}

// startGPUPlugin is called for each kubelet, which removes the plugins' sockets as it starts.
func (n *Node) startGPUPlugin(ctx context.Context) (err error) {
	plugin := Plugin{Resource: GPUResource}
	for _, gpu := range GPUs {
		plugin.IDs = append(plugin.IDs, gpu.UUID)
	}
	n.plugin, err = plugin.start(ctx)
	return err
}

// RunPlugin offers a further resource for the length of the test.
func (n *Node) RunPlugin(t *testing.T, plugin Plugin) {
	t.Helper()
	running, err := plugin.start(t.Context())
	require.NoError(t, err)
	t.Cleanup(running.server.Stop)
	require.NoError(t, n.waitAllocatable(t.Context(), plugin.Resource, len(plugin.IDs)))
}

func (p Plugin) start(ctx context.Context) (*pluginServer, error) {
	endpoint := path.Base(p.Resource) + ".sock"
	listener, err := socket.Listen(ctx, filepath.Join(pluginapi.DevicePluginPath, endpoint))
	if err != nil {
		return nil, err
	}
	plugin := &pluginServer{Plugin: p, server: grpc.NewServer()}
	pluginapi.RegisterDevicePluginServer(plugin.server, plugin)
	go func() { _ = plugin.server.Serve(listener) }()

	conn, err := grpc.NewClient("unix://"+pluginapi.KubeletSocket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return plugin, err
	}
	defer conn.Close()
	request := &pluginapi.RegisterRequest{Version: pluginapi.Version, Endpoint: endpoint, ResourceName: p.Resource}
	if _, err := pluginapi.NewRegistrationClient(conn).Register(ctx, request); err != nil {
		return plugin, err
	}
	return plugin, Eventually(ctx, Timeout(), "kubelet to have "+p.Resource, func() error { return p.checkAllocatable(ctx) })
}

// checkAllocatable asks kubelet itself: the Node object may be its predecessor's.
func (p Plugin) checkAllocatable(ctx context.Context) error {
	conn, err := grpc.NewClient("unix://"+podResourcesSocket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	defer conn.Close()
	reply, err := podresourcesv1.NewPodResourcesListerClient(conn).GetAllocatableResources(ctx, &podresourcesv1.AllocatableResourcesRequest{})
	count := 0
	for _, device := range reply.GetDevices() {
		if device.GetResourceName() == p.Resource {
			count++
		}
	}
	if err == nil && count != len(p.IDs) {
		return fmt.Errorf("it has %d", count)
	}
	return err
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
		answer := &pluginapi.ContainerAllocateResponse{Envs: map[string]string{"NVIDIA_VISIBLE_DEVICES": ids}}
		if p.Answer != nil {
			answer = p.Answer(container.GetDevicesIds())
		}
		if answer.Envs == nil {
			answer.Envs = map[string]string{}
		}
		answer.Envs[AllocatedVariable] = ids
		reply.ContainerResponses = append(reply.ContainerResponses, answer)
	}
	return reply, nil
}
