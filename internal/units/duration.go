// Package units reads and prints durations and sizes as people write them.
package units

import (
	"fmt"
	"strconv"
	"time"
)

// ParseDuration reads a duration that is not negative. A bare number counts
// seconds, as in Kubernetes' own grace periods.
func ParseDuration(text string) (time.Duration, error) {
	withUnit := text
	if _, err := strconv.ParseFloat(text, 64); err == nil {
		withUnit += "s"
	}
	d, err := time.ParseDuration(withUnit)
	if err != nil || d < 0 {
		return 0, fmt.Errorf("%q is not a duration such as 90s, 2m or 90", text)
	}
	return d, nil
}

// Seconds prints a duration for a sentence: "12 s", "0.4 s".
func Seconds(d time.Duration) string {
	return strconv.FormatFloat(d.Round(100*time.Millisecond).Seconds(), 'f', -1, 64) + " s"
}

// Duration is a duration in a settings or state file. It is a struct so that
// no decoder takes a bare 90 for nanoseconds.
type Duration struct{ time.Duration }

// UnmarshalText implements [encoding.TextUnmarshaler].
func (d *Duration) UnmarshalText(text []byte) (err error) {
	d.Duration, err = ParseDuration(string(text))
	return err
}

// MarshalText implements [encoding.TextMarshaler].
func (d Duration) MarshalText() ([]byte, error) {
	return []byte(d.String()), nil
}
