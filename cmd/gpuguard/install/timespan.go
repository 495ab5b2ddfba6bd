package install

import (
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"
)

// The long time units, as systemd.time(7) defines them.
const (
	day   = 24 * time.Hour
	week  = 7 * day
	month = 2629800 * time.Second  // 30.44 days
	year  = 31557600 * time.Second // 365.25 days
)

// maxDuration is the longest time.Duration, about 292 years.
const maxDuration = time.Duration(math.MaxInt64)

// timeSpanTermPattern matches the first term of a time span, and captures its number and its unit.
var timeSpanTermPattern = regexp.MustCompile(`^\s*(\d*\.?\d+)\s*([a-zA-Z]*)\s*`)

// parseTimeSpan parses a time span in the syntax of systemd.time(7), such as "1min 30s".
// systemd allows longer spans than a time.Duration can hold, so the result is capped at maxDuration.
func parseTimeSpan(text string) (span time.Duration, valid bool) {
	if text == "" {
		return 0, false
	}
	if strings.TrimSpace(text) == "infinity" {
		return maxDuration, true
	}

	for text != "" {
		match := timeSpanTermPattern.FindStringSubmatch(text)
		if match == nil {
			return 0, false
		}
		unit, known := parseTimeUnit(match[2])
		if !known {
			return 0, false
		}
		number, _ := strconv.ParseFloat(match[1], 64)

		term := number * float64(unit)
		if term < float64(maxDuration-span) {
			span += time.Duration(term)
		} else {
			span = maxDuration
		}
		text = text[len(match[0]):]
	}
	return span, true
}

// parseTimeUnit returns the length of a systemd time unit. A number without a unit is in seconds.
func parseTimeUnit(name string) (unit time.Duration, known bool) {
	switch name {
	case "us", "usec":
		return time.Microsecond, true
	case "ms", "msec":
		return time.Millisecond, true
	case "", "s", "sec", "second", "seconds":
		return time.Second, true
	case "m", "min", "minute", "minutes":
		return time.Minute, true
	case "h", "hr", "hour", "hours":
		return time.Hour, true
	case "d", "day", "days":
		return day, true
	case "w", "week", "weeks":
		return week, true
	case "M", "month", "months":
		return month, true
	case "y", "year", "years":
		return year, true
	default:
		return 0, false
	}
}
