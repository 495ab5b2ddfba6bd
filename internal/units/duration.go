// Package units parses and formats human-readable durations and sizes.
package units

import (
	"fmt"
	"strconv"
	"time"
)

// ParseDuration parses a duration that is not negative. A number without a unit
// means seconds, as it does for grace periods in Kubernetes.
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

// Seconds formats a duration for a message, rounded to a tenth of a second: "12 s", "0.4 s".
func Seconds(d time.Duration) string {
	return strconv.FormatFloat(d.Round(100*time.Millisecond).Seconds(), 'f', -1, 64) + " s"
}

// Duration is a duration in a config or state file. It is a struct and not an
// integer type, so that no decoder reads a plain 90 as 90 nanoseconds.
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
