// Command demo reproduces three incidents on a throwaway node, first with
// containerd's runc shim and then with gpuguard, and prints the results side by side.
package main

import (
	"context"
	"fmt"
	"os"
	"slices"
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

// comparison holds the results of one incident with containerd's runc shim and with gpuguard.
type comparison[T any] struct {
	stock    T
	gpuguard T
}

func runOnBothRuntimes[T any](title string, reproduce func(node.Runtime) (T, error)) (comparison[T], error) {
	stock, err := runWithProgress(title, node.Stock, reproduce)
	if err != nil {
		return comparison[T]{}, err
	}
	gpuguard, err := runWithProgress(title, node.Guarded, reproduce)
	if err != nil {
		return comparison[T]{}, err
	}
	return comparison[T]{stock: stock, gpuguard: gpuguard}, nil
}

// runWithProgress reproduces an incident on one runtime, and prints its title and how long it took.
func runWithProgress[T any](title string, runtime node.Runtime, reproduce func(node.Runtime) (T, error)) (T, error) {
	fmt.Printf("%s, on %s ... ", title, runtime)
	start := time.Now()
	result, err := reproduce(runtime)
	if err != nil {
		return result, err
	}
	fmt.Println(time.Since(start).Round(time.Second))
	return result, nil
}

// row returns a table row that has the label, and a cell for each runtime's result.
func (c comparison[T]) row(label string, cell func(T) string) string {
	return "   " + label + "\t" + cell(c.stock) + "\t" + cell(c.gpuguard)
}

func run(ctx context.Context, n *node.Node) error {
	fence, err := runOnBothRuntimes("[1/3] Nested Docker", func(r node.Runtime) (incident.FenceResult, error) {
		return incident.NestedDocker(ctx, n, r, incident.CIPod{GPUs: 1, Sidecar: true})
	})
	if err != nil {
		return err
	}
	reserve, err := runOnBothRuntimes("[2/3] A huge image", func(r node.Runtime) (incident.ReserveResult, error) {
		return incident.HugeImage(ctx, n, r)
	})
	if err != nil {
		return err
	}
	checkpoint, err := runOnBothRuntimes("[3/3] An eviction", func(r node.Runtime) (incident.CheckpointResult, error) {
		return incident.Eviction(ctx, n, r)
	})
	if err != nil {
		return err
	}

	if err := printTable(slices.Concat(fenceRows(fence), reserveRows(reserve), checkpointRows(checkpoint))); err != nil {
		return err
	}
	why := strings.ReplaceAll(strings.TrimSpace(checkpoint.gpuguard.Why), "\n", "\n  ")
	fmt.Printf("\nThe refused pod's Event:\n  %s\n\ngpuguard why, after the evicted pod is gone:\n  %s\n",
		reserve.gpuguard.Refusal, why)
	return nil
}

func printTable(rows []string) error {
	version := "v1"
	if cgroup.Unified() {
		version = "v2"
	}
	const columnPadding = 3
	table := tabwriter.NewWriter(os.Stdout, 0, 0, columnPadding, ' ', 0)
	fmt.Fprintln(table, "\nSimulated GPUs, cgroup "+version+"\tstock\tgpuguard")
	for _, row := range rows {
		fmt.Fprintln(table, row)
	}
	return table.Flush()
}

func fenceRows(c comparison[incident.FenceResult]) []string {
	type result = incident.FenceResult
	return []string{
		"1. A CI pod with 1 of 4 GPUs runs Docker\t\t",
		c.row("GPUs that a nested container opens", func(r result) string { return strconv.Itoa(len(r.Opened)) }),
		c.row("the same after mknod", func(r result) string { return strconv.Itoa(len(r.OpenedAfterMknod)) }),
		c.row("it stays in the pod's cgroup", func(r result) string { return yesNo(r.InPodCgroup) }),
	}
}

func reserveRows(c comparison[incident.ReserveResult]) []string {
	type result = incident.ReserveResult
	return []string{
		fmt.Sprintf("2. A %s image meets a %s disk\t\t", units.Bytes(incident.HugeImageSize), units.Bytes(node.DefaultDiskSize)),
		c.row("read from the registry", func(r result) string { return units.Bytes(r.Downloaded) }),
		c.row("DiskPressure", func(r result) string { return yesNo(r.DiskPressure) }),
		c.row("neighbours evicted", func(r result) string { return fmt.Sprintf("%d of %d", r.Evicted, r.Neighbours) }),
		c.row("a small pod still starts", func(r result) string { return yesNo(r.SmallPodRan) }),
	}
}

func checkpointRows(c comparison[incident.CheckpointResult]) []string {
	type result = incident.CheckpointResult
	return []string{
		fmt.Sprintf("3. A job that needs %s to save is evicted\t\t", units.Seconds(incident.SaveTime)),
		c.row("time it got", func(r result) string { return units.Seconds(r.TimeGiven) }),
		c.row("saved", func(r result) string { return yesNo(r.Saved) }),
	}
}

func yesNo(b bool) string {
	if b {
		return "yes"
	}
	return "no"
}
