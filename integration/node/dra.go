package node

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	corev1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typedresourcev1 "k8s.io/client-go/kubernetes/typed/resource/v1"
	drav1 "k8s.io/kubelet/pkg/apis/dra/v1"
	registrationv1 "k8s.io/kubelet/pkg/apis/pluginregistration/v1"
	cdi "tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpuguard/gpuguard/internal/socket"
)

// DRADriver describes the kubelet plugin of a Dynamic Resource Allocation driver.
// Like NVIDIA's driver, it writes a CDI spec for each claim that it prepares.
type DRADriver struct {
	Name string
	// Common holds the edits for a container that gets any of the devices.
	Common cdi.ContainerEdits
	// Devices holds the edits for each device, by the device's name.
	Devices map[string]cdi.ContainerEdits
}

type draServer struct {
	drav1.UnimplementedDRAPluginServer
	registrationv1.UnimplementedRegistrationServer
	DRADriver

	claims     typedresourcev1.ResourceClaimsGetter
	registered chan *registrationv1.RegistrationStatus
}

// RunDRADriver registers the driver with kubelet, and runs it until the test ends.
func (n *Node) RunDRADriver(t *testing.T, driver DRADriver) {
	t.Helper()
	plugin := &draServer{
		DRADriver:  driver,
		claims:     n.claims,
		registered: make(chan *registrationv1.RegistrationStatus, 8),
	}
	server := grpc.NewServer()
	drav1.RegisterDRAPluginServer(server, plugin)
	registrationv1.RegisterRegistrationServer(server, plugin)
	listener, err := socket.Listen(t.Context(), "/var/lib/kubelet/plugins_registry/"+driver.Name+".sock")
	require.NoError(t, err)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)

	ctx, cancel := context.WithTimeout(t.Context(), Timeout())
	defer cancel()
	select {
	case status := <-plugin.registered:
		require.True(t, status.GetPluginRegistered(), status.GetError())
	case <-ctx.Done():
		t.Fatal("kubelet has not registered the DRA driver")
	}
}

func (s *draServer) GetInfo(context.Context, *registrationv1.InfoRequest) (*registrationv1.PluginInfo, error) {
	return &registrationv1.PluginInfo{
		Type:              registrationv1.DRAPlugin,
		Name:              s.Name,
		SupportedVersions: []string{drav1.DRAPluginService},
	}, nil
}

func (s *draServer) NotifyRegistrationStatus(
	_ context.Context, status *registrationv1.RegistrationStatus,
) (*registrationv1.RegistrationStatusResponse, error) {
	s.registered <- status
	return &registrationv1.RegistrationStatusResponse{}, nil
}

func (s *draServer) specPath(claim *drav1.Claim) string {
	return fmt.Sprintf("/var/run/cdi/k8s.%s-claim_%s.json", s.Name, claim.GetUid())
}

func (s *draServer) NodePrepareResources(
	ctx context.Context, request *drav1.NodePrepareResourcesRequest,
) (*drav1.NodePrepareResourcesResponse, error) {
	reply := &drav1.NodePrepareResourcesResponse{Claims: map[string]*drav1.NodePrepareResourceResponse{}}
	for _, claim := range request.GetClaims() {
		prepared, err := s.prepareClaim(ctx, claim)
		if err != nil {
			return nil, err
		}
		reply.Claims[claim.GetUid()] = prepared
	}
	return reply, nil
}

// prepareClaim writes a CDI spec for the devices that are allocated to the claim, and returns their CDI names.
func (s *draServer) prepareClaim(ctx context.Context, claim *drav1.Claim) (*drav1.NodePrepareResourceResponse, error) {
	object, err := s.claims.ResourceClaims(claim.GetNamespace()).Get(ctx, claim.GetName(), metav1.GetOptions{})
	if err != nil {
		return nil, err
	}

	spec := cdi.Spec{Version: "0.7.0", Kind: "k8s." + s.Name + "/claim", ContainerEdits: s.Common}
	prepared := &drav1.NodePrepareResourceResponse{}
	for _, result := range object.Status.Allocation.Devices.Results {
		name := claim.GetUid() + "-" + result.Device
		spec.Devices = append(spec.Devices, cdi.Device{Name: name, ContainerEdits: s.Devices[result.Device]})
		prepared.Devices = append(prepared.Devices, &drav1.Device{
			RequestNames: []string{result.Request},
			PoolName:     result.Pool,
			DeviceName:   result.Device,
			CdiDeviceIds: []string{spec.Kind + "=" + name},
		})
	}

	text, err := json.Marshal(spec)
	if err != nil {
		return nil, err
	}
	if err := WriteFile(s.specPath(claim), string(text)); err != nil {
		return nil, err
	}
	return prepared, nil
}

func (s *draServer) NodeUnprepareResources(
	_ context.Context, request *drav1.NodeUnprepareResourcesRequest,
) (*drav1.NodeUnprepareResourcesResponse, error) {
	reply := &drav1.NodeUnprepareResourcesResponse{Claims: map[string]*drav1.NodeUnprepareResourceResponse{}}
	for _, claim := range request.GetClaims() {
		if err := os.RemoveAll(s.specPath(claim)); err != nil {
			return nil, err
		}
		reply.Claims[claim.GetUid()] = &drav1.NodeUnprepareResourceResponse{}
	}
	return reply, nil
}

// Claim describes a ResourceClaim that has one request for each device. Each request is named after its device.
type Claim struct {
	Name    string
	Driver  string
	Devices []string
}

// RunWithClaims runs a pod until the test ends. No scheduler runs, so RunWithClaims itself allocates the claims,
// reserves them for the pod, and binds the pod to the node.
func (n *Node) RunWithClaims(t *testing.T, pod *corev1.Pod, claims ...Claim) {
	t.Helper()
	client := n.claims.ResourceClaims(pod.Namespace)
	var created []*resourcev1.ResourceClaim
	for _, claim := range claims {
		object, err := client.Create(t.Context(), claim.object(pod.Name), metav1.CreateOptions{})
		require.NoError(t, err)
		undo(t, func(ctx context.Context) error { return client.Delete(ctx, object.Name, metav1.DeleteOptions{}) })
		object.Status.Allocation = claim.allocation()
		created = append(created, object)

		podClaim := corev1.PodResourceClaim{Name: claim.Name, ResourceClaimName: &object.Name}
		pod.Spec.ResourceClaims = append(pod.Spec.ResourceClaims, podClaim)
	}

	// Bind the pod only after its claims are reserved. Otherwise kubelet would fail to prepare them, and back off.
	pod.Spec.NodeName = ""
	n.DeleteLater(t, pod)
	require.NoError(t, n.Create(t.Context(), pod))
	for _, object := range created {
		consumer := resourcev1.ResourceClaimConsumerReference{Resource: "pods", Name: pod.Name, UID: pod.UID}
		object.Status.ReservedFor = []resourcev1.ResourceClaimConsumerReference{consumer}
		_, err := client.UpdateStatus(t.Context(), object, metav1.UpdateOptions{})
		require.NoError(t, err)
	}

	binding := &corev1.Binding{
		ObjectMeta: metav1.ObjectMeta{Name: pod.Name},
		Target:     corev1.ObjectReference{Kind: "Node", Name: Name},
	}
	require.NoError(t, n.API.Pods(pod.Namespace).Bind(t.Context(), binding, metav1.CreateOptions{}))
	require.NoError(t, n.WaitPod(t.Context(), pod, "run", func() bool { return pod.Status.Phase == corev1.PodRunning }))
}

// object returns the ResourceClaim to create for a pod.
func (c Claim) object(podName string) *resourcev1.ResourceClaim {
	object := &resourcev1.ResourceClaim{ObjectMeta: metav1.ObjectMeta{Name: podName + "-" + c.Name}}
	for _, device := range c.Devices {
		object.Spec.Devices.Requests = append(object.Spec.Devices.Requests, resourcev1.DeviceRequest{
			Name:    device,
			Exactly: &resourcev1.ExactDeviceRequest{DeviceClassName: c.Driver},
		})
	}
	return object
}

// allocation returns the result that gives each request the device of the same name.
func (c Claim) allocation() *resourcev1.AllocationResult {
	allocation := &resourcev1.AllocationResult{}
	for _, device := range c.Devices {
		allocation.Devices.Results = append(allocation.Devices.Results, resourcev1.DeviceRequestAllocationResult{
			Request: device,
			Driver:  c.Driver,
			Pool:    Name,
			Device:  device,
		})
	}
	return allocation
}
