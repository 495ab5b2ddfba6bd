package gate

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"runtime/debug"
	"slices"
	"time"

	"github.com/containerd/log"
	"google.golang.org/grpc"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/disk"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/node"
	"github.com/gpuguard/gpuguard/internal/workload"
	"github.com/gpuguard/gpuguard/storage/estimate"
	"github.com/gpuguard/gpuguard/storage/floor"
	"github.com/gpuguard/gpuguard/storage/imagestore"
	"github.com/gpuguard/gpuguard/storage/ledger"
)

const (
	// estimateTimeout bounds the delay that a slow registry adds to a pull.
	estimateTimeout = 20 * time.Second
	// ledgerTimeout is separate, so that an estimate that used up its time still counts.
	ledgerTimeout = 5 * time.Second
)

// Admission decides which pulls fit.
type Admission struct {
	Containerd *grpc.ClientConn
	Settings   func(context.Context) config.Config
	Facts      func(context.Context, config.Config) node.Facts
	Record     func(context.Context, journal.Entry)

	ledger ledger.Ledger
}

// Admit is an [AdmitFunc]. It refuses only on the strength of an estimate:
// where it can make none, the pull goes on as it would without the gate.
func (a *Admission) Admit(ctx context.Context, request *cri.PullImageRequest) (release func(), refusal error) {
	unreserved := func() {}
	settings := a.Settings(ctx)
	if settings.Reserve.Mode == config.Off {
		return unreserved, nil
	}
	image, sandbox := request.GetImage().GetImage(), request.GetSandboxConfig().GetMetadata()
	pod := workload.Pod{Namespace: sandbox.GetNamespace(), Name: sandbox.GetName(), UID: sandbox.GetUid()}
	ctx = log.WithLogger(ctx, log.G(ctx).WithFields(log.Fields{"image": image, "pod": pod.String()}))

	release, err := a.reserve(ctx, settings, request)
	if err == nil {
		return release, nil
	}
	if _, tooLarge := errors.AsType[*ledger.Shortfall](err); !tooLarge {
		log.G(ctx).WithError(err).Warn("cannot tell whether the image fits: pulling it with no reservation")
		return unreserved, nil
	}
	refusal = fmt.Errorf("image %q does not fit on this node: %w", image, err)
	entry := journal.Entry{Kind: journal.KindPullRefused, Pod: pod, Cause: journal.CauseImageTooLarge, Message: refusal.Error()}
	if settings.Reserve.Mode == config.Audit {
		entry, refusal = journal.Entry{Kind: journal.KindAudit, Pod: pod, Message: "audit: would refuse: " + entry.Message}, nil
	}
	log.G(ctx).Warn(entry.Message)
	// crictl pulls for no pod.
	if pod.Name != "" {
		a.Record(ctx, entry)
	}
	return unreserved, refusal
}

func (a *Admission) reserve(ctx context.Context, settings config.Config, request *cri.PullImageRequest) (release func(), err error) {
	// Kubelet can neither start pods nor evict them without its image service.
	defer func() {
		if fault := recover(); fault != nil {
			err = fmt.Errorf("panic: %v\n%s", fault, debug.Stack())
		}
	}()
	estimating, cancel := context.WithTimeout(ctx, estimateTimeout)
	defer cancel()
	store, err := imagestore.Open(estimating, a.Containerd)
	if err != nil {
		return nil, err
	}
	source := estimate.Source{Image: request.GetImage().GetImage(), Auth: request.GetAuth(), HostDirs: store.HostDirs}
	if dirs := settings.Containerd.RegistryConfigPath; dirs != "" {
		source.HostDirs = filepath.SplitList(dirs)
	}
	layers, err := estimate.Image(estimating, source, store)
	if err != nil {
		return nil, err
	}

	disks := nodeDisks{Store: store, settings: settings.Reserve, facts: a.Facts(ctx, settings)}
	need, err := disks.need(layers)
	if err != nil {
		return nil, err
	}
	ctx, cancel = context.WithTimeout(ctx, ledgerTimeout)
	defer cancel()
	release, err = a.ledger.Reserve(ctx, disks, need)
	if err != nil && slices.ContainsFunc(layers, func(l estimate.Layer) bool { return l.Assumed }) {
		err = fmt.Errorf("%w (unpacked sizes are assumed, since the registry did not serve parts of the layers)", err)
	}
	return release, err
}

// nodeDisks is the [ledger.Node] of a real machine, where blobs and snapshots
// may lie on different filesystems.
type nodeDisks struct {
	*imagestore.Store

	settings config.Reserve
	facts    node.Facts
}

func (d nodeDisks) measure() (blobs, snapshots disk.Usage, err error) {
	if blobs, err = disk.Measure(d.ContentRoot); err == nil {
		snapshots, err = disk.Measure(d.SnapshotRoot)
	}
	return blobs, snapshots, err
}

func (d nodeDisks) need(layers []estimate.Layer) (ledger.Need, error) {
	blobs, snapshots, err := d.measure()
	need := ledger.Need{}
	for _, layer := range layers {
		need[ledger.Key{Digest: layer.Blob.String()}] = ledger.Item{Device: blobs.Device, Bytes: layer.Download, Inodes: 1}
		need[ledger.Key{Snapshot: true, Digest: layer.ChainID.String()}] = ledger.Item{
			Device: snapshots.Device, Bytes: layer.Snapshot.Bytes, Inodes: layer.Snapshot.Inodes,
		}
	}
	return need, err
}

func (d nodeDisks) Budgets() ([]ledger.Budget, error) {
	blobs, snapshots, err := d.measure()
	if err != nil {
		return nil, err
	}
	// With no kubelet here, there is no nodefs to watch.
	kubelet, _ := disk.Measure(d.facts.KubeletRoot)
	layout := floor.Layout{NodeFS: kubelet.Device, ImageFS: snapshots.Device}
	budget := func(usage disk.Usage) ledger.Budget {
		return ledger.Budget{Usage: usage, Floor: floor.Of(usage, layout, d.facts, d.settings.Floor), Margin: d.settings.Margin.Of(usage.Capacity)}
	}
	if blobs.Device == snapshots.Device {
		return []ledger.Budget{budget(snapshots)}, nil
	}
	return []ledger.Budget{budget(snapshots), budget(blobs)}, nil
}
