// Command demo plays the three incidents on a throwaway node, on the stock
// runtime and on gpuguard, and prints what it measured side by side.
package main

import (
	"context"
	"fmt"
	"os"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/cgroup"
	"github.com/gpuguard/gpuguard/internal/units"
)

func main() {
	if node.Outside() {
		fmt.Println("Building gpuguard and starting a throwaway node (real containerd, runc and kubelet; 4 simulated GPUs)")
	}
	status, err := node.Main(node.Options{Kind: node.Kubernetes}, func(ctx context.Context, n *node.Node) int {
		if err := run(ctx, n); err != nil {
			fmt.Fprintln(os.Stderr, "\ndemo:", err)
			return 1
		}
		return 0
	})
	if err != nil {
		fmt.Fprintln(os.Stderr, "\ndemo:", err)
	}
	os.Exit(status)
}

// comparison holds an incident's results on the stock runtime and on gpuguard.
type comparison[T any] [2]T

func runOnBothRuntimes[T any](title string, incident func(node.Runtime) (T, error)) (results comparison[T], err error) {
	for i, runtime := range []node.Runtime{node.Stock, node.Guarded} {
		fmt.Printf("%s, on %s ... ", title, runtime)
		start := time.Now()
		if results[i], err = incident(runtime); err != nil {
			return results, err
		}
		fmt.Println(time.Since(start).Round(time.Second))
	}
	return results, nil
}

func (b comparison[T]) row(label string, cell func(T) string) string {
	return "   " + label + "\t" + cell(b[0]) + "\t" + cell(b[1])
}

func run(ctx context.Context, n *node.Node) error {
	fence, err := runOnBothRuntimes("[1/3] Nested Docker", func(r node.Runtime) (incident.FenceResult, error) {
		return incident.NestedDocker(ctx, n, r, incident.CIPod{GPUs: 1, Sidecar: true})
	})
	if err != nil {
		return err
	}
	reserve, err := runOnBothRuntimes("[2/3] A huge image", func(r node.Runtime) (incident.ReserveResult, error) { return incident.HugeImage(ctx, n, r) })
	if err != nil {
		return err
	}
	saves, err := runOnBothRuntimes("[3/3] An eviction", func(r node.Runtime) (incident.CheckpointResult, error) { return incident.Eviction(ctx, n, r) })
	if err != nil {
		return err
	}

	version := "v1"
	if cgroup.Unified() {
		version = "v2"
	}
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 3, ' ', 0)
	for _, line := range []string{
		"\nSimulated GPUs, cgroup " + version + "\tstock\tgpuguard",
		"1. A CI pod with 1 of 4 GPUs runs Docker\t\t",
		fence.row("GPUs that a nested container opens", func(r incident.FenceResult) string { return strconv.Itoa(len(r.Opened)) }),
		fence.row("the same after mknod", func(r incident.FenceResult) string { return strconv.Itoa(len(r.OpenedAfterMknod)) }),
		fence.row("it stays in the pod's cgroup", func(r incident.FenceResult) string { return yesNo(r.InPodCgroup) }),
		fmt.Sprintf("2. A %s image meets a %s disk\t\t", units.Bytes(incident.HugeImageSize), units.Bytes(node.DefaultDiskSize)),
		reserve.row("read from the registry", func(r incident.ReserveResult) string { return units.Bytes(r.Downloaded) }),
		reserve.row("DiskPressure", func(r incident.ReserveResult) string { return yesNo(r.DiskPressure) }),
		reserve.row("neighbours evicted", func(r incident.ReserveResult) string { return fmt.Sprintf("%d of %d", r.Evicted, r.Neighbours) }),
		reserve.row("a small pod still starts", func(r incident.ReserveResult) string { return yesNo(r.SmallPodRan) }),
		fmt.Sprintf("3. A job that needs %s to save is evicted\t\t", units.Seconds(incident.SaveTime)),
		saves.row("time it got", func(r incident.CheckpointResult) string { return units.Seconds(r.TimeGiven) }),
		saves.row("saved", func(r incident.CheckpointResult) string { return yesNo(r.Saved) }),
	} {
		fmt.Fprintln(table, line)
	}
	if err := table.Flush(); err != nil {
		return err
	}
	fmt.Printf("\nThe refused pod's Event:\n  %s\n\ngpuguard why, after the evicted pod is gone:\n  %s\n",
		reserve[1].Refusal, strings.ReplaceAll(strings.TrimSpace(saves[1].Why), "\n", "\n  "))
	return nil
}

func yesNo(b bool) string {
	if b {
		return "yes"
	}
	return "no"
}
