package watchdog

import "time"

const (
	// defaultUnpackSpeed is the speed, in bytes per second, that is assumed until a pull has been
	// unpacking for minUnpackTime.
	defaultUnpackSpeed = 150e6
	minUnpackTime      = time.Second
	// maxTimeLeft caps the result of [Progress.TimeLeft], so that it cannot overflow a time.Duration.
	maxTimeLeft = 365 * 24 * time.Hour
)

// Progress tracks the progress of one pull. It is not safe for concurrent use.
type Progress struct {
	Download Phase
	Unpack   Phase
	// LastChange is the time of the last observation in which the number of written bytes had changed.
	LastChange time.Time
	// LastObserved is the time of the last observation.
	LastObserved time.Time
}

// Phase is the progress of either the download or the unpacking of a pull's layers.
type Phase struct {
	// Done is the number of bytes that are written, and Left is the number that are still expected.
	Done, Left int64
	// Speed is the number of bytes per second between the last two observations.
	Speed float64

	// activeTime is the total time for which the phase was active, and activeBytes is what it wrote in that time.
	activeTime  time.Duration
	activeBytes int64
}

// Start returns the progress of a pull that begins now. A part of the image may already be on disk.
func Start(download, unpack Phase, now time.Time) Progress {
	return Progress{Download: download, Unpack: unpack, LastChange: now, LastObserved: now}
}

// Observe records a measurement of the pull. It uses only the Done and Left fields of download and unpack.
func (p *Progress) Observe(download, unpack Phase, now time.Time) {
	elapsed := now.Sub(p.LastObserved)
	if elapsed <= 0 {
		return
	}
	if download.Done != p.Download.Done || unpack.Done != p.Unpack.Done {
		p.LastChange = now
	}

	downloadActive := p.Download.Left > 0
	// Unpacking waits for downloads, and the wait must not lower its mean speed. So an interval counts only
	// if unpacking had begun before the interval, and advanced during it.
	unpackActive := p.Unpack.Done > 0 && unpack.Done > p.Unpack.Done
	p.Download.advance(download, elapsed, downloadActive)
	p.Unpack.advance(unpack, elapsed, unpackActive)
	p.LastObserved = now
}

// advance updates the phase with a new measurement. The elapsed time counts towards the mean
// speed only if active is set.
func (p *Phase) advance(measured Phase, elapsed time.Duration, active bool) {
	written := max(measured.Done-p.Done, 0)
	if active {
		p.activeBytes += written
		p.activeTime += elapsed
	}
	p.Done = measured.Done
	p.Left = measured.Left
	p.Speed = float64(written) / elapsed.Seconds()
}

// meanSpeed returns the bytes per second while the phase was active.
func (p Phase) meanSpeed() float64 {
	if p.activeTime == 0 {
		return 0
	}
	return float64(p.activeBytes) / p.activeTime.Seconds()
}

// Stalled reports whether the observations show no progress for at least timeout. A timeout of 0 disables the check.
// The time since the last observation does not count: if the gate was frozen, for example, the pull may have continued.
func (p Progress) Stalled(timeout time.Duration) bool {
	return timeout > 0 && p.LastObserved.Sub(p.LastChange) >= timeout
}

// TimeLeft estimates the remaining time of the pull. The time is not known if there is something
// to download and no download progress has been observed yet.
func (p Progress) TimeLeft() (left time.Duration, known bool) {
	unpackSpeed := p.Unpack.meanSpeed()
	if p.Unpack.activeTime < minUnpackTime || unpackSpeed == 0 {
		unpackSpeed = defaultUnpackSpeed
	}
	seconds := float64(p.Unpack.Left) / unpackSpeed

	if p.Download.Left > 0 {
		if p.Download.activeBytes == 0 {
			return 0, false
		}
		seconds += float64(p.Download.Left) / p.Download.meanSpeed()
	}
	seconds = min(seconds, maxTimeLeft.Seconds())
	return time.Duration(seconds * float64(time.Second)), true
}
