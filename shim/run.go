// Package shim wraps containerd's runc task service.
package shim

import (
	"context"
	"fmt"
	"os"

	// containerd makes no promise of stability for cmd/..., so only this file imports it.
	"github.com/containerd/containerd/v2/cmd/containerd-shim-runc-v2/manager"
	"github.com/containerd/containerd/v2/cmd/containerd-shim-runc-v2/runc"
	"github.com/containerd/containerd/v2/cmd/containerd-shim-runc-v2/task"
	ctrshim "github.com/containerd/containerd/v2/pkg/shim"
	"github.com/containerd/containerd/v2/pkg/shutdown"
	"github.com/containerd/containerd/v2/plugins"
	"github.com/containerd/plugin"
	"github.com/containerd/plugin/registry"
)

const runtimeName = "io.containerd.gpuguard.v2"

// Run is the shim's main function.
func Run(ctx context.Context) {
	stock := manager.NewShimManager(runtimeName)
	if flags, isStart := parseStartFlags(os.Args[1:]); isStart {
		if err := start(ctx, stock, flags, os.Stdin, os.Stdout); err != nil {
			fmt.Fprintf(os.Stderr, "%s: %s", runtimeName, err)
			os.Exit(1)
		}
		return
	}
	registry.Register(&plugin.Registration{
		Type:     plugins.TTRPCPlugin,
		ID:       "task",
		Requires: []plugin.Type{plugins.EventPlugin, plugins.InternalPlugin},
		InitFn:   initTaskPlugin,
	})
	ctrshim.RunShim(ctx, shimManager{stock})
}

func initTaskPlugin(ic *plugin.InitContext) (any, error) {
	publisher, err := requiredPlugin[ctrshim.Publisher](ic, plugins.EventPlugin, "publisher")
	if err != nil {
		return nil, err
	}
	lifetime, err := requiredPlugin[shutdown.Service](ic, plugins.InternalPlugin, "shutdown")
	if err != nil {
		return nil, err
	}
	s := newService(ic.Context, lifetime)
	s.TTRPCTaskService, err = task.NewTaskService(ic.Context, observedPublisher{publisher, s}, lifetime)
	return s, err
}

func requiredPlugin[T any](ic *plugin.InitContext, kind plugin.Type, id string) (T, error) {
	instance, err := ic.GetByID(kind, id)
	typed, ok := instance.(T)
	if err == nil && !ok {
		err = fmt.Errorf("plugin %s has the unexpected type %T", id, instance)
	}
	return typed, err
}

// overwriteExitStatus changes the exit code that "delete" reports if this process dies before containerd has heard it.
func overwriteExitStatus(bundle string, code uint32) error {
	exit, err := runc.ReadExitStatus(bundle)
	if err != nil {
		return err
	}
	exit.Status = int(code)
	return runc.WriteExitStatus(bundle, exit)
}
