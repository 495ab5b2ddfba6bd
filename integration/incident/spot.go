package incident

import (
	"fmt"
	"os"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuguard/gpuguard/integration/node"
)

// uploadScript is the uploader's shell script. Its format argument is the path of the uploader's trace.
//
// On SIGTERM the script uploads the artifact, which takes longer than the grace period of an eviction. The upload fails
// if the trainer has not written the artifact yet, or if a child process of the script receives a signal.
const uploadScript = `trap 'echo "$(date +%%s)000000000 signal terminated" >>%[1]s; ` +
	`cp /work/artifact /tmp && sleep 3 && cp /tmp/artifact %[1]s.sent; exit' TERM
echo "0 ready" >>%[1]s
sleep 10000 & wait`

// SpotWorker is a pod with a trainer, and a sidecar that uploads the artifact that the trainer saves.
type SpotWorker struct {
	Pod     *corev1.Pod
	Trainer Trainer
	// Uploader gives access to the uploader's trace, which has the same format as the trace of a trainer.
	Uploader Trainer
}

// NewSpotWorker returns a SpotWorker whose trainer needs saveTime to save. If nativeSidecar is true, the uploader is an
// init container with restartPolicy Always. Otherwise it is an ordinary container.
func NewSpotWorker(name string, saveTime time.Duration, nativeSidecar bool) SpotWorker {
	w := SpotWorker{Trainer: Trainer(name + "-trainer"), Uploader: Trainer(name + "-uploader")}
	trainer := node.Container("trainer", w.Trainer.Command(saveTime, "-artifact", "/work/artifact")...)
	w.Pod = node.Pod(name, node.Guarded, trainer)

	uploader := node.Container("uploader", "sh", "-c", fmt.Sprintf(uploadScript, w.Uploader.Path()))
	if nativeSidecar {
		uploader.RestartPolicy = new(corev1.ContainerRestartPolicyAlways)
		w.Pod.Spec.InitContainers = []corev1.Container{uploader}
	} else {
		w.Pod.Spec.Containers = append(w.Pod.Spec.Containers, uploader)
	}

	enableCheckpoint(w.Pod)
	node.Mount(w.Pod, "/work", corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}})
	return w
}

// Uploaded reports whether the uploader has copied the complete artifact to [TraceDir].
func (w SpotWorker) Uploaded() bool {
	sent, _ := os.ReadFile(w.Uploader.Path() + ".sent")
	return string(sent) == "weights"
}
