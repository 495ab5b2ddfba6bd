package incident

import (
	"fmt"
	"os"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuguard/gpuguard/integration/node"
)

// uploadScript sends the artifact when it is stopped, which takes longer than
// an eviction's grace. It fails if the artifact is not there yet, or if its own
// child is signalled.
const uploadScript = `trap 'echo "$(date +%%s)000000000 signal terminated" >>%[1]s; cp /work/artifact /tmp && sleep 3 && cp /tmp/artifact %[1]s.sent; exit' TERM
echo "0 ready" >>%[1]s
sleep 10000 & wait`

// SpotWorker is a pod with a trainer, and a sidecar that uploads what that has saved.
type SpotWorker struct {
	Pod               *corev1.Pod
	Trainer, Uploader Trainer
}

// NewSpotWorker returns one whose uploader is a native sidecar, or else an ordinary container.
func NewSpotWorker(name string, save time.Duration, native bool) SpotWorker {
	w := SpotWorker{Trainer: Trainer(name + "-trainer"), Uploader: Trainer(name + "-uploader")}
	w.Pod = node.Pod(name, node.Guarded, node.Container("trainer", w.Trainer.Command(save, "-artifact", "/work/artifact")...))
	uploader := node.Container("uploader", "sh", "-c", fmt.Sprintf(uploadScript, w.Uploader.Path()))
	if native {
		uploader.RestartPolicy = new(corev1.ContainerRestartPolicyAlways)
		w.Pod.Spec.InitContainers = []corev1.Container{uploader}
	} else {
		w.Pod.Spec.Containers = append(w.Pod.Spec.Containers, uploader)
	}
	optIn(w.Pod)
	node.Mount(w.Pod, "/work", corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}})
	return w
}

// Uploaded reports whether the artifact has left the node.
func (w SpotWorker) Uploaded() bool {
	sent, _ := os.ReadFile(w.Uploader.Path() + ".sent")
	return string(sent) == "weights"
}
