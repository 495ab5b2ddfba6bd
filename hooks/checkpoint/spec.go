package checkpoint

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	specs "github.com/opencontainers/runtime-spec/specs-go"

	"github.com/gpuguard/gpuguard/hooks/checkpoint/sequence"
	"github.com/gpuguard/gpuguard/internal/paths"
)

const (
	// unitProperty starts the annotations that runc sets on a container's systemd scope.
	unitProperty = "org.systemd.property."
	// torchrunTimeout is the seconds between torchrun's SIGTERM to its workers and its SIGKILL.
	torchrunTimeout = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
)

// outliveAgent orders the container's scope within a shutdown, in which units stop
// in the reverse of their order. systemd then signals it only once the agent has
// stopped, which waits for saves, and keeps its log and its network up meanwhile.
func outliveAgent(spec *specs.Spec) {
	if spec.Annotations == nil {
		spec.Annotations = map[string]string{}
	}
	order := map[string]string{"Before": "['" + paths.AgentUnit + "']", "After": "['containerd.service', 'network.target']"}
	for name, units := range order {
		if _, set := spec.Annotations[unitProperty+name]; !set {
			spec.Annotations[unitProperty+name] = units
		}
	}
}

// giveLaunchersTime keeps a launcher from killing its workers after 30 s when
// the pod has longer. The image's or the pod's own setting stands.
func giveLaunchersTime(spec *specs.Spec, budget time.Duration) {
	const prefix = torchrunTimeout + "="
	if spec.Process != nil && !slices.ContainsFunc(spec.Process.Env, func(v string) bool { return strings.HasPrefix(v, prefix) }) {
		spec.Process.Env = append(spec.Process.Env, fmt.Sprintf("%s%.0f", prefix, math.Ceil(max(budget, sequence.EvictionGrace).Seconds())))
	}
}
