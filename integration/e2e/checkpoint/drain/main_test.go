// Package drain tests what a notice does to pods under the real Job, Deployment and disruption controllers and the scheduler.
package drain

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
)

var suite node.Suite

func TestMain(m *testing.M) { suite.Run(m, node.Options{Kind: node.Kubernetes}) }

// cluster is the test node with the controllers and the scheduler running.
type cluster struct {
	*node.Node

	t *testing.T
}

func startCluster(t *testing.T) cluster {
	t.Helper()
	n := suite.Node(t)
	n.WaitCordon(t, false)
	require.NoError(t, incident.MakeTraceDir())
	// This runs after the controllers have stopped, so that no pod is replaced.
	t.Cleanup(func() {
		ctx := context.WithoutCancel(t.Context())
		for _, kinds := range []string{"jobs,deployments,replicasets,daemonsets,poddisruptionbudgets", "pods"} {
			_, err := node.Run(ctx, "kubectl", "delete", kinds, "--all", "--grace-period=1", "--wait=false")
			assert.NoError(t, err)
		}
	})
	n.RunController(t, "kube-controller-manager", "--controllers=job,deployment,replicaset,daemonset,disruption")
	n.RunController(t, "kube-scheduler")
	return cluster{Node: n, t: t}
}

// template returns a pod template with the label app=trainer, and with a pod that the scheduler places.
func template(trainer incident.Trainer, command []string) corev1.PodTemplateSpec {
	pod := incident.TrainerPod("", node.Guarded, node.Container("trainer", command...))
	pod.Labels = map[string]string{"app": string(trainer)}
	pod.Spec.NodeName = ""
	pod.Spec.TerminationGracePeriodSeconds = new(int64(10))
	return corev1.PodTemplateSpec{ObjectMeta: pod.ObjectMeta, Spec: pod.Spec}
}

func (c cluster) create(object any) {
	c.t.Helper()
	manifest, err := json.Marshal(object)
	require.NoError(c.t, err)
	path := c.t.TempDir() + "/manifest.json"
	require.NoError(c.t, node.WriteFile(path, string(manifest)))
	node.Must(c.t, node.Run, "kubectl", "create", "--validate=false", "-f", path)
}

func (c cluster) createJob(spec batchv1.JobSpec) {
	c.t.Helper()
	c.create(batchv1.Job{
		TypeMeta:   metav1.TypeMeta{APIVersion: "batch/v1", Kind: "Job"},
		ObjectMeta: metav1.ObjectMeta{Name: spec.Template.Labels["app"]},
		Spec:       spec,
	})
}

func (c cluster) createDeployment(pod corev1.PodTemplateSpec) {
	c.t.Helper()
	pod.Spec.RestartPolicy = corev1.RestartPolicyAlways
	c.create(appsv1.Deployment{
		TypeMeta:   metav1.TypeMeta{APIVersion: "apps/v1", Kind: "Deployment"},
		ObjectMeta: metav1.ObjectMeta{Name: pod.Labels["app"]},
		Spec:       appsv1.DeploymentSpec{Selector: &metav1.LabelSelector{MatchLabels: pod.Labels}, Template: pod},
	})
}

func (c cluster) pods(trainer incident.Trainer) []corev1.Pod {
	c.t.Helper()
	list, err := c.API.Pods(metav1.NamespaceDefault).List(c.t.Context(), metav1.ListOptions{LabelSelector: "app=" + string(trainer)})
	require.NoError(c.t, err)
	return list.Items
}

// waitPod waits for a pod of the trainer that passes the test, and returns that pod.
func (c cluster) waitPod(trainer incident.Trainer, what string, test func(corev1.Pod) bool) (found *corev1.Pod) {
	c.t.Helper()
	require.NoError(c.t, node.Eventually(c.t.Context(), node.Timeout(), what+" of "+string(trainer), func() error {
		pods := c.pods(trainer)
		i := slices.IndexFunc(pods, test)
		if i < 0 {
			return fmt.Errorf("none of %d pods matches", len(pods))
		}
		found = &pods[i]
		return nil
	}))
	return found
}

// firstPod waits until the trainer is ready, and returns its pod.
func (c cluster) firstPod(trainer incident.Trainer) *corev1.Pod {
	c.t.Helper()
	require.NoError(c.t, trainer.Wait(c.t.Context(), "ready"))
	return c.waitPod(trainer, "the first pod", func(pod corev1.Pod) bool { return pod.Status.StartTime != nil })
}

// replacement waits until the trainer's controller has made a pod other than the given pod.
func (c cluster) replacement(trainer incident.Trainer, old *corev1.Pod) *corev1.Pod {
	c.t.Helper()
	return c.waitPod(trainer, "the replacement", func(pod corev1.Pod) bool { return pod.UID != old.UID })
}

// requireNotEvicted checks that the pod is still there, and is not being deleted.
func (c cluster) requireNotEvicted(pod *corev1.Pod) {
	c.t.Helper()
	require.NoError(c.t, c.Refresh(c.t.Context(), pod))
	require.Nil(c.t, pod.DeletionTimestamp, pod.Name)
}

func (c cluster) requireEvent(pod *corev1.Pod, text string) {
	c.t.Helper()
	_, err := c.WaitEvent(c.t.Context(), pod, text)
	require.NoError(c.t, err)
}

// waitStarts waits until the trainer has started the given number of times.
func (c cluster) waitStarts(trainer incident.Trainer, count int) {
	c.t.Helper()
	require.NoError(c.t, node.Eventually(c.t.Context(), node.Timeout(), fmt.Sprintf("start %d of %s", count, trainer), func() error {
		if starts := len(trainer.TraceLines("ready")); starts < count {
			return fmt.Errorf("it has started %d times", starts)
		}
		return nil
	}))
}
