package install

import (
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

var (
	timeSpanPart = regexp.MustCompile(`^\s*(\d*\.?\d+)\s*([a-zA-Z]*)\s*`)
	timeUnits    = map[time.Duration][]string{
		time.Microsecond: {"us", "usec"}, time.Millisecond: {"ms", "msec"}, time.Second: {"", "s", "sec", "second", "seconds"},
		time.Minute: {"m", "min", "minute", "minutes"}, time.Hour: {"h", "hr", "hour", "hours"},
		24 * time.Hour: {"d", "day", "days"}, 7 * 24 * time.Hour: {"w", "week", "weeks"},
		2629800 * time.Second: {"M", "month", "months"}, 31557600 * time.Second: {"y", "year", "years"},
	}
)

// parseTimeSpan reads one as systemd.time(7) has it. logind passes over one that is not valid.
func parseTimeSpan(text string) (span time.Duration, valid bool) {
	if strings.TrimSpace(text) == "infinity" {
		return math.MaxInt64, true
	}
	for ; text != ""; valid = true {
		part := timeSpanPart.FindStringSubmatch(text)
		if part == nil {
			return 0, false
		}
		var size time.Duration
		for candidate, names := range timeUnits {
			if slices.Contains(names, part[2]) {
				size = candidate
			}
		}
		if size == 0 {
			return 0, false
		}
		number, _ := strconv.ParseFloat(part[1], 64)
		// systemd's spans go beyond the 292 years that Go's can hold.
		if length := number * float64(size); length < float64(math.MaxInt64-span) {
			span += time.Duration(length)
		} else {
			span = math.MaxInt64
		}
		text = text[len(part[0]):]
	}
	return span, valid
}
