package watchdog

import "time"

// usualUnpackSpeed stands in, in bytes a second, until a pull has unpacked something.
const defaultUnpackSpeed = 150e6

// Progress follows one pull.
type Progress struct {
	Download, Unpack Phase
	// Moved is when something last landed, and Seen when that was last looked at.
	Moved, Seen time.Time
}

// Phase is the download of a pull's blobs, or their unpacking.
type Phase struct {
	Done, Left int64
	// Speed is the bytes a second between the last two looks.
	Speed float64

	// gained bytes took busy.
	gained int64
	busy   time.Duration
}

// Start returns the progress of a pull that begins now, part of which may have landed before.
func Start(download, unpack Phase, now time.Time) Progress {
	return Progress{Download: download, Unpack: unpack, Moved: now, Seen: now}
}

// Observe takes the Done and Left of both phases.
func (p *Progress) Observe(download, unpack Phase, now time.Time) {
	elapsed := now.Sub(p.Seen)
	if elapsed <= 0 {
		return
	}
	if download.Done != p.Download.Done || unpack.Done != p.Unpack.Done {
		p.Moved = now
	}
	// Unpacking waits for downloads, and that wait is not its own.
	p.Download.advance(download, elapsed, p.Download.Left > 0)
	p.Unpack.advance(unpack, elapsed, unpack.Done > p.Unpack.Done && p.Unpack.Done > 0)
	p.Seen = now
}

func (p *Phase) advance(to Phase, elapsed time.Duration, busy bool) {
	gain := max(to.Done-p.Done, 0)
	if busy {
		p.gained, p.busy = p.gained+gain, p.busy+elapsed
	}
	p.Done, p.Left, p.Speed = to.Done, to.Left, float64(gain)/elapsed.Seconds()
}

func (p Phase) meanSpeed() float64 {
	if p.busy == 0 {
		return 0
	}
	return float64(p.gained) / p.busy.Seconds()
}

// Stalled reports whether the pull was seen not to move for a whole timeout. Time
// in which nobody looked, as when the gate was frozen, proves nothing.
func (p Progress) Stalled(timeout time.Duration) bool {
	return timeout > 0 && p.Seen.Sub(p.Moved) >= timeout
}

// TimeLeft is not known before the first bytes have arrived.
func (p Progress) TimeLeft() (left time.Duration, known bool) {
	unpack := p.Unpack.meanSpeed()
	if p.Unpack.busy < time.Second || unpack == 0 {
		unpack = defaultUnpackSpeed
	}
	seconds := float64(p.Unpack.Left) / unpack
	if p.Download.Left > 0 {
		if p.Download.gained == 0 {
			return 0, false
		}
		seconds += float64(p.Download.Left) / p.Download.meanSpeed()
	}
	const year = 365 * 24 * 3600
	return time.Duration(min(seconds, year) * float64(time.Second)), true
}
