package drain

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/internal/api/v1"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/journal"
)

var epoch = time.Unix(1_000_000, 0)

func at(seconds int) time.Time { return epoch.Add(time.Duration(seconds) * time.Second) }

// scenario starts as an opted-in pod of a Job, with 30 s of grace, that is saving for a notice of 120 s.
type scenario struct {
	situation
	candidate
}

func newScenario() *scenario {
	return &scenario{
		situation: situation{
			notice: notice.Notice{Source: "notify", Raised: epoch, Deadline: at(120)},
			active: true,
			mode:   config.DrainAll,
		},
		candidate: candidate{
			pod: &corev1.Pod{
				ObjectMeta: metav1.ObjectMeta{UID: "uid", OwnerReferences: []metav1.OwnerReference{{Kind: "Job", Controller: new(true)}}},
				Spec:       corev1.PodSpec{RestartPolicy: corev1.RestartPolicyNever, Containers: []corev1.Container{{Name: "main"}}},
				Status:     corev1.PodStatus{StartTime: &metav1.Time{Time: at(-100)}},
			},
			shim: &api.PodStatusResponse{
				ActsOnNotices: true,
				Containers:    []*api.PodStatusResponse_Container{{Name: "main", Running: true, Saving: true, Interrupted: true}},
			},
		},
	}
}

type edit func(*scenario)

func notOptedIn(s *scenario)  { s.shim.ActsOnNotices = false }
func saved(s *scenario)       { s.quietSince = at(10) }
func finished(s *scenario)    { s.shim.Containers[0].Finished = true }
func onFailure(s *scenario)   { s.pod.Spec.RestartPolicy = corev1.RestartPolicyOnFailure }
func maintenance(s *scenario) { s.notice.Detail = journal.DetailCloudMaintenance }
func shutdown(s *scenario)    { s.notice.Detail = journal.DetailNodeShutdown }
func bare(s *scenario)        { s.pod.OwnerReferences = nil }
func deleting(s *scenario)    { s.pod.DeletionTimestamp = &metav1.Time{} }
func longTimeout(s *scenario) { s.shim.TimeoutNanoseconds = int64(time.Minute) }
func wasPresent(s *scenario)  { s.present = map[string]bool{"uid": true} }

func longGrace(s *scenario)   { s.pod.Spec.TerminationGracePeriodSeconds = new(int64(600)) }
func stillSaving(s *scenario) { s.quietSince = time.Time{} }

func withEmptyDir(s *scenario) {
	s.pod.Spec.Volumes = []corev1.Volume{{VolumeSource: corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}}}}
}

func exited(s *scenario) {
	s.shim.Containers[0] = &api.PodStatusResponse_Container{Name: "main", Interrupted: true, ExitCode: 143}
	s.quietSince = epoch
}

func withSidecar(s *scenario) {
	s.pod.Spec.Containers = append(s.pod.Spec.Containers, corev1.Container{Name: "sidecar"})
	s.shim.Containers = append(s.shim.Containers, &api.PodStatusResponse_Container{Name: "sidecar", Running: true})
}

func inInitContainer(s *scenario) {
	s.pod.Spec.InitContainers = []corev1.Container{{Name: "init"}}
	s.shim.Containers = []*api.PodStatusResponse_Container{{Name: "init", Running: true}}
	s.quietSince = epoch
}

func ownedBy(kind string) edit      { return func(s *scenario) { s.pod.OwnerReferences[0].Kind = kind } }
func inMode(mode config.Drain) edit { return func(s *scenario) { s.mode = mode } }
func arrivedAt(seconds int) edit {
	return func(s *scenario) { s.pod.Status.StartTime.Time = at(seconds) }
}
func deadlineAt(seconds int) edit { return func(s *scenario) { s.notice.Deadline = at(seconds) } }

func TestEvictionTime(t *testing.T) {
	const never, justInTime = -1, 85
	for name, tc := range map[string]struct {
		want  int
		edits []edit
	}{
		"a Job's pod, after its save":                {12, []edit{saved}},
		"a save that lasts until the deadline":       {115, nil},
		"a pod that has ended":                       {never, []edit{exited}},
		"a pod that a sidecar keeps running":         {2, []edit{exited, withSidecar}},
		"a container that kubelet would restart":     {0, []edit{exited, onFailure}},
		"the same, before the notice is imminent":    {0, []edit{exited, onFailure, deadlineAt(3600)}},
		"a pod in its init container":                {2, []edit{inInitContainer}},
		"a pod whose work is finished":               {justInTime, []edit{saved, finished}},
		"a service":                                  {0, []edit{ownedBy("ReplicaSet")}},
		"a service that needs more than its grace":   {12, []edit{ownedBy("ReplicaSet"), longTimeout, saved}},
		"a pod that has not opted in":                {justInTime, []edit{notOptedIn}},
		"the same, with a short notice":              {0, []edit{notOptedIn, deadlineAt(30)}},
		"the same, before maintenance":               {never, []edit{notOptedIn, maintenance}},
		"the same, in a shutdown":                    {never, []edit{notOptedIn, shutdown}},
		"the same, in the mode opted-in":             {never, []edit{notOptedIn, inMode(config.DrainOptedIn)}},
		"an opted-in pod in the mode opted-in":       {12, []edit{saved, inMode(config.DrainOptedIn)}},
		"the mode off":                               {never, []edit{saved, inMode(config.DrainOff)}},
		"a pod that arrived after the notice":        {justInTime, []edit{saved, arrivedAt(5)}},
		"a pod that arrived in the notice's second":  {justInTime, []edit{saved, arrivedAt(0)}},
		"a pod that was there in the same second":    {12, []edit{saved, arrivedAt(0), wasPresent}},
		"the replacement of a pod that is pinned":    {never, []edit{saved, arrivedAt(justInTime)}},
		"a pod that arrived during a shutdown":       {never, []edit{saved, arrivedAt(5), shutdown}},
		"a service in a shutdown":                    {never, []edit{saved, ownedBy("ReplicaSet"), shutdown}},
		"a Job's restart in a shutdown":              {0, []edit{exited, onFailure, shutdown}},
		"the same, with an emptyDir":                 {never, []edit{exited, onFailure, shutdown, withEmptyDir}},
		"a restart beside a long save":               {115, []edit{exited, onFailure, longTimeout, stillSaving}},
		"a grace period of 10 minutes":               {95, []edit{notOptedIn, longGrace, deadlineAt(700)}},
		"the pinned replacement of that pod":         {never, []edit{notOptedIn, longGrace, deadlineAt(700), arrivedAt(96)}},
		"a pod with no controller":                   {never, []edit{saved, bare}},
		"a DaemonSet's pod":                          {never, []edit{saved, ownedBy("DaemonSet")}},
		"a static pod":                               {never, []edit{saved, ownedBy("Node")}},
		"a pod that another program has evicted":     {never, []edit{saved, deleting}},
		"a pod that another controller has launched": {12, []edit{saved, ownedBy("PyTorchJob")}},
	} {
		s := newScenario()
		for _, apply := range tc.edits {
			apply(s)
		}
		got := never
		for second := 200; second >= 0; second-- {
			s.now = at(second)
			if s.evictionDue(s.candidate) {
				got = second
			}
		}
		assert.Equal(t, tc.want, got, name)
	}
}
