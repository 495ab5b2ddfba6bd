// Package podresources reads device allocations from kubelet's PodResources service.
// It needs gRPC, so the shim must not import it.
package podresources

import (
	"context"
	"fmt"
	"path/filepath"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/util/wait"
	podresourcesv1 "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/gpuguard/gpuguard/internal/workload"
	"github.com/gpuguard/gpuguard/nvidia/allocation"
)

// Allocations lists the node's pods, and returns the devices of one pod. See [Listing.Of].
func Allocations(ctx context.Context, kubeletRoot string, pod workload.Pod) ([]allocation.Allocation, error) {
	listing, err := List(ctx, kubeletRoot)
	if err != nil {
		return nil, err
	}
	return listing.Of(pod)
}

// Listing is the devices of all the node's pods.
type Listing []*podresourcesv1.PodResources

// Of returns the devices of a pod. It fails unless exactly one pod has the given namespace and name.
func (l Listing) Of(pod workload.Pod) ([]allocation.Allocation, error) {
	return allocationsOf(l, pod)
}

// List queries kubelet for the devices of all the node's pods.
func List(ctx context.Context, kubeletRoot string) (Listing, error) {
	socket := filepath.Join(kubeletRoot, "pod-resources", "kubelet.sock")
	conn, err := grpc.NewClient("unix://"+socket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return nil, err
	}
	defer conn.Close()

	client := podresourcesv1.NewPodResourcesListerClient(conn)
	var listing *podresourcesv1.ListPodResourcesResponse
	// Kubelet has one rate limit for all its clients, and immediately rejects a call over the limit.
	backoff := wait.Backoff{Duration: 50 * time.Millisecond, Factor: 2, Jitter: 1, Steps: 5}
	err = wait.ExponentialBackoffWithContext(ctx, backoff, func(ctx context.Context) (bool, error) {
		// Use List, because Get is not available by default before Kubernetes 1.34.
		listing, err = client.List(ctx, &podresourcesv1.ListPodResourcesRequest{})
		if status.Code(err) == codes.ResourceExhausted {
			return false, nil
		}
		return true, err
	})
	if err != nil {
		return nil, fmt.Errorf("list pod resources at %s: %w", socket, err)
	}
	return listing.GetPodResources(), nil
}

func allocationsOf(listing []*podresourcesv1.PodResources, pod workload.Pod) ([]allocation.Allocation, error) {
	var allocations []allocation.Allocation
	matches := 0
	for _, listed := range listing {
		if listed.GetNamespace() != pod.Namespace || listed.GetName() != pod.Name {
			continue
		}
		matches++
		for _, container := range listed.GetContainers() {
			for _, devices := range container.GetDevices() {
				allocations = append(allocations, allocation.Allocation{
					Container: container.GetName(),
					Resource:  devices.GetResourceName(),
					IDs:       devices.GetDeviceIds(),
				})
			}
			allocations = append(allocations, claimsOf(container)...)
		}
	}
	// The service does not report UIDs, so a pod cannot be distinguished from an earlier pod of the same name.
	if matches != 1 {
		return nil, fmt.Errorf("kubelet lists %d pods named %s", matches, pod)
	}
	return allocations, nil
}

func claimsOf(container *podresourcesv1.ContainerResources) (claims []allocation.Allocation) {
	for _, claim := range container.GetDynamicResources() {
		for _, device := range claim.GetClaimResources() {
			claimed := allocation.Allocation{Resource: allocation.ClaimPrefix + device.GetDriverName()}
			for _, cdiDevice := range device.GetCdiDevices() {
				claimed.IDs = append(claimed.IDs, cdiDevice.GetName())
			}
			claims = append(claims, claimed)
		}
	}
	return claims
}
