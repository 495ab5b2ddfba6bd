package incident

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/journal"
)

// WaitReport returns what "gpuguard why" says of a pod, once its timeline has
// an entry of each given kind.
func WaitReport(ctx context.Context, pod string, kinds ...journal.Kind) (report journal.Report, err error) {
	err = node.Eventually(ctx, node.Patience, "the journal to cover pod "+pod, func() error {
		output, err := node.Run(ctx, "gpuguard", "why", "--output", "json", "default/"+pod)
		if err != nil {
			return err
		}
		var reports []journal.Report
		if err := json.Unmarshal([]byte(output), &reports); err != nil {
			return err
		}
		report = reports[len(reports)-1]
		for _, kind := range kinds {
			if !slices.ContainsFunc(report.Timeline, func(e journal.Entry) bool { return e.Kind == kind }) {
				return fmt.Errorf("it has no %s entry: %s", kind, output)
			}
		}
		return nil
	})
	return report, err
}
