package incident

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/journal"
)

// WaitReport returns what "gpuguard why" says of a pod, once its timeline has
// an entry of each given kind.
func WaitReport(ctx context.Context, pod string, kinds ...journal.Kind) (report journal.Report, err error) {
	err = node.Eventually(ctx, node.Timeout(), "the journal to cover pod "+pod, func() error {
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

// Why is [WaitReport] for a test.
func Why(t *testing.T, pod *corev1.Pod, kinds ...journal.Kind) journal.Report {
	t.Helper()
	report, err := WaitReport(t.Context(), pod.Name, kinds...)
	require.NoError(t, err)
	return report
}

// Kinds returns those of a report's entries, in order.
func Kinds(report journal.Report) (all []journal.Kind) {
	for _, entry := range report.Timeline {
		all = append(all, entry.Kind)
	}
	return all
}
