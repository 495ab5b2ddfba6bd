package shim

import (
	"context"
	"encoding/json"

	"github.com/gpuguard/gpuguard/hooks/checkpoint"
	"github.com/gpuguard/gpuguard/hooks/checkpoint/saver"
	"github.com/gpuguard/gpuguard/internal/api/v1"
	"github.com/gpuguard/gpuguard/internal/printable"
)

func (c *controlServer) PodStatus(context.Context, *api.PodStatusRequest) (*api.PodStatusResponse, error) {
	status := c.supervisor.Status()
	reply := &api.PodStatusResponse{
		Pod:                api.NewPod(status.Pod),
		ActsOnNotices:      status.ActsOnNotices,
		TimeoutNanoseconds: status.Timeout.Nanoseconds(),
	}
	for _, container := range status.Containers {
		reply.Containers = append(reply.Containers, &api.PodStatusResponse_Container{
			Name:        container.Name,
			Running:     container.Running,
			Saving:      container.Saving,
			Interrupted: container.Interrupted,
			Finished:    container.Finished,
			ExitCode:    container.ExitCode,
		})
	}
	return reply, nil
}

func (c *controlServer) Checkpoint(ctx context.Context, r *api.CheckpointRequest) (*api.CheckpointResponse, error) {
	reply := &api.CheckpointResponse{}
	for _, plan := range c.supervisor.Plan(r.GetPod().Workload()) {
		reply.Containers = append(reply.Containers, planToWire(plan))
	}
	if r.GetDryRun() || len(reply.GetContainers()) == 0 {
		return reply, nil
	}

	entries, err := c.supervisor.Rehearse(ctx)
	if err != nil {
		reply.Refusal = err.Error()
		return reply, ctx.Err()
	}
	reply.Timeline, err = json.Marshal(entries)
	return reply, err
}

func planToWire(plan checkpoint.ContainerPlan) *api.CheckpointResponse_Container {
	container := &api.CheckpointResponse_Container{Name: plan.Name, Signal: plan.Signal, Awaited: plan.Awaited}
	add := func(processes []saver.Process, signalled bool) {
		for _, p := range processes {
			container.Processes = append(container.Processes, &api.CheckpointResponse_Process{
				Pid: int64(p.PID),
				// A process chooses its own name, and protobuf requires valid UTF-8.
				Name:      printable.String(p.Name),
				Signalled: signalled,
				Reason:    p.Reason,
			})
		}
	}
	add(plan.Choice.Savers, true)
	add(plan.Choice.PassedOver, false)
	return container
}
