// Package podresources asks kubelet's PodResources service for allocations.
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

// Allocations returns the devices of the one pod that has the given name.
func Allocations(ctx context.Context, kubeletRoot string, pod workload.Pod) ([]allocation.Allocation, error) {
	listing, err := List(ctx, kubeletRoot)
	if err != nil {
		return nil, err
	}
	return listing.Of(pod)
}

// Listing is the devices of all the node's pods.
type Listing []*podresourcesv1.PodResources

// Of returns those of the one pod that has the given name.
func (l Listing) Of(pod workload.Pod) ([]allocation.Allocation, error) { return allocationsOf(l, pod) }

// List asks kubelet.
func List(ctx context.Context, kubeletRoot string) (Listing, error) {
	socket := filepath.Join(kubeletRoot, "pod-resources", "kubelet.sock")
	conn, err := grpc.NewClient("unix://"+socket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return nil, err
	}
	defer conn.Close()

	var listing *podresourcesv1.ListPodResourcesResponse
	// Kubelet has one rate limit for all its clients, and rejects at once past it.
	backoff := wait.Backoff{Duration: 50 * time.Millisecond, Factor: 2, Jitter: 1, Steps: 5}
	err = wait.ExponentialBackoffWithContext(ctx, backoff, func(ctx context.Context) (bool, error) {
		// Get is not there before Kubernetes 1.34.
		listing, err = podresourcesv1.NewPodResourcesListerClient(conn).List(ctx, &podresourcesv1.ListPodResourcesRequest{})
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
	// The service has no UIDs, so a pod cannot be told from its predecessor.
	if matches != 1 {
		return nil, fmt.Errorf("kubelet lists %d pods named %s", matches, pod)
	}
	return allocations, nil
}

func claimsOf(container *podresourcesv1.ContainerResources) (claims []allocation.Allocation) {
	for _, claim := range container.GetDynamicResources() {
		for _, device := range claim.GetClaimResources() {
			allocation := allocation.Allocation{Resource: allocation.ClaimPrefix + device.GetDriverName()}
			for _, name := range device.GetCdiDevices() {
				allocation.IDs = append(allocation.IDs, name.GetName())
			}
			claims = append(claims, allocation)
		}
	}
	return claims
}
