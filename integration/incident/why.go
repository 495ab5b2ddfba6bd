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

// WaitReport waits until the last "gpuguard why" report for a pod has a timeline entry of each given kind, and returns
// that report.
func WaitReport(ctx context.Context, pod string, kinds ...journal.Kind) (report journal.Report, err error) {
	err = node.Eventually(ctx, node.Timeout(), "the journal entries of pod "+pod, func() error {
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
				return fmt.Errorf("the report has no %s entry: %s", kind, output)
			}
		}
		return nil
	})
	return report, err
}

// Why calls [WaitReport], and fails the test on an error.
func Why(t *testing.T, pod *corev1.Pod, kinds ...journal.Kind) journal.Report {
	t.Helper()
	report, err := WaitReport(t.Context(), pod.Name, kinds...)
	require.NoError(t, err)
	return report
}

// Kinds returns the kinds of the entries in a report's timeline, in order.
func Kinds(report journal.Report) (kinds []journal.Kind) {
	for _, entry := range report.Timeline {
		kinds = append(kinds, entry.Kind)
	}
	return kinds
}
