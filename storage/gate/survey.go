package gate

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/containerd/log"

	"github.com/gpuguard/gpuguard/storage/imagestore"
	"github.com/gpuguard/gpuguard/storage/ledger"
)

const (
	// A survey follows the last by four times what that took, or what the guard
	// pauses for, within these bounds.
	minSurveyPause = 20 * time.Millisecond
	maxSurveyPause = 5 * time.Second
	surveyTimeout  = time.Minute
	// unpackingPatience is how long an admission waits for a walk of snapshots, before it takes the last survey's.
	unpackingPatience = 250 * time.Millisecond
	// documentsSize is more than a pull that adds nothing downloads, in manifests and configs.
	documentsSize = 8 << 20
)

// survey asks containerd what each pull has written, and acts on that.
func (a *Admission) survey(ctx context.Context) {
	for pause := time.Duration(0); a.flight.toSurvey.wait(ctx, pause); {
		var pulls []*pull
		a.flight.locked(func() { pulls = a.flight.running() })
		if pause = 0; len(pulls) == 0 {
			continue
		}
		start, site := time.Now(), pulls[len(pulls)-1].site
		surveying, cancel := context.WithTimeout(ctx, surveyTimeout)
		a.refresh(surveying, site, needOf(pulls), surveyTimeout)
		pause = min(max(4*time.Since(start), 4*a.guardPause(), minSurveyPause), maxSurveyPause)

		a.flight.toKeepRoom.raise()
		a.cancelOverruns(surveying)
		a.cancelStalls(surveying, site)
		a.expireDoor(surveying)
		cancel()
	}
}

// refresh brings the progress of the pulls in flight up to date.
func (a *Admission) refresh(ctx context.Context, site *site, need ledger.Need, patience time.Duration) {
	// A freeze after this moment must not make an old measurement look fresh.
	start := time.Now()
	landings, err := a.measure(ctx, site, need, patience)
	if err != nil {
		log.G(ctx).WithError(err).Debug("cannot see how far the pulls are")
		return
	}
	var pulls []*pull
	a.flight.locked(func() {
		pulls = a.flight.where(func(p *pull) bool { return p.watched && covers(need, p.need) })
	})
	for _, p := range pulls {
		download, unpack := phases(landings, p.need)
		if p.blind() {
			// Whatever belongs to no other pull may be this one's.
			walking, cancel := context.WithTimeout(ctx, patience)
			downloaded, unpacked, _ := site.store.Unclaimed(walking, a.ledger.Reserved(), p.started)
			cancel()
			download.Done, unpack.Done = download.Done+downloaded, unpack.Done+unpacked
		}
		a.flight.locked(func() {
			p.progress.Observe(download, unpack, start)
			p.proven, p.writes = ledger.Union(p.proven, landings.Written(p.need)), p.writes || unpack.Done > 0 || download.Done > documentsSize
		})
	}
}

func covers(need, part ledger.Need) bool {
	for key := range part {
		if _, found := need[key]; !found {
			return false
		}
	}
	return true
}

// measure returns what has landed of a need, and keeps that for the pulls in flight.
func (a *Admission) measure(ctx context.Context, site *site, need ledger.Need, patience time.Duration) (imagestore.UsageByKey, error) {
	var (
		landings imagestore.UsageByKey
		since    = map[ledger.Key]time.Time{}
		open     []ledger.Key
	)
	a.flight.locked(func() {
		landings = a.flight.landingsOf(need)
		for key, landed := range landings {
			if !landed.Complete {
				open = append(open, key)
			}
		}
		// The earliest pull of a layer comes last.
		for _, p := range slices.Backward(a.flight.admitted()) {
			maps.Copy(since, p.snapshotsSince())
		}
	})
	maps.DeleteFunc(since, func(key ledger.Key, _ time.Time) bool {
		landed, asked := landings[key]
		return !asked || landed.Complete
	})
	if len(open) == 0 {
		return landings, nil
	}
	// The walk comes first: a snapshot that is committed meanwhile is then found whole.
	walking, cancel := context.WithTimeout(ctx, patience)
	unpacking, walkErr := site.store.Unpacking(walking, since)
	cancel()
	stored, err := site.store.Stored(ctx, open)
	if err != nil {
		return nil, err
	}
	for _, key := range open {
		if landed, walked := unpacking[key]; !key.Snapshot || stored[key].Complete {
			landings[key] = stored[key]
		} else if walked || walkErr == nil {
			landings[key] = landed
		}
	}
	a.flight.locked(func() {
		maps.Copy(a.flight.landings, landings)
		a.flight.forget()
	})
	return landings, nil
}
