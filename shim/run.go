// Package shim is gpuguard's containerd shim. It wraps the task service of containerd's runc
// shim, called the upstream service here, and adds the Fence and Checkpoint features.
package shim

import (
	"context"
	"fmt"
	"os"

	// containerd may change its cmd/... packages in any release, so only this file imports them.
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
	upstream := manager.NewShimManager(runtimeName)
	if flags, isStart := parseStartFlags(os.Args[1:]); isStart {
		if err := start(ctx, upstream, flags, os.Stdin, os.Stdout); err != nil {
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
	ctrshim.RunShim(ctx, shimManager{upstream})
}

func initTaskPlugin(ic *plugin.InitContext) (any, error) {
	publisher, err := requiredPlugin[ctrshim.Publisher](ic, plugins.EventPlugin, "publisher")
	if err != nil {
		return nil, err
	}
	shutdownService, err := requiredPlugin[shutdown.Service](ic, plugins.InternalPlugin, "shutdown")
	if err != nil {
		return nil, err
	}

	s := newService(ic.Context, shutdownService)
	observed := observedPublisher{Publisher: publisher, service: s}
	s.TTRPCTaskService, err = task.NewTaskService(ic.Context, observed, shutdownService)
	return s, err
}

// requiredPlugin returns the instance of a plugin that the task plugin depends on.
func requiredPlugin[T any](ic *plugin.InitContext, kind plugin.Type, id string) (T, error) {
	instance, err := ic.GetByID(kind, id)
	if err != nil {
		var zero T
		return zero, err
	}
	typed, ok := instance.(T)
	if !ok {
		return typed, fmt.Errorf("plugin %s has the unexpected type %T", id, instance)
	}
	return typed, nil
}

// overwriteExitStatus changes the exit code that is stored in a bundle. The "delete" command
// reports that code if the shim dies before containerd has received the exit event.
func overwriteExitStatus(bundle string, code uint32) error {
	exit, err := runc.ReadExitStatus(bundle)
	if err != nil {
		return err
	}
	exit.Status = int(code)
	return runc.WriteExitStatus(bundle, exit)
}
