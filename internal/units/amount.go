package units

import (
	"fmt"
	"strconv"
	"strings"

	gounits "github.com/docker/go-units"
)

// Bytes formats a size in decimal units, such as "21.7 GB".
func Bytes(n int64) string {
	return gounits.CustomSize("%.4g %s", float64(n), 1000, []string{"B", "kB", "MB", "GB", "TB", "PB", "EB"})
}

// Inodes formats a number of inodes, such as "50 inodes".
func Inodes(n int64) string { return strconv.FormatInt(n, 10) + " inodes" }

// Amount is a number of bytes or inodes, or a percentage of their total. At most
// one of its fields is set.
type Amount struct {
	Absolute int64
	Percent  float64
}

// ParseAmount parses "15%", "10GB" or "10G" (decimal), "10Gi" or "10GiB"
// (binary), or a bare number.
func ParseAmount(text string) (Amount, error) {
	if number, ok := strings.CutSuffix(text, "%"); ok {
		percent, err := strconv.ParseFloat(strings.TrimSpace(number), 64)
		// inRange is false for NaN too.
		inRange := percent >= 0 && percent <= 100
		if err != nil || !inRange {
			return Amount{}, fmt.Errorf("%q is not a percentage from 0%% to 100%%", text)
		}
		return Amount{Percent: percent}, nil
	}
	n, err := parseSize(text)
	if err != nil || n < 0 {
		return Amount{}, fmt.Errorf("%q is not a size such as 10GB, 10Gi or 15%%", text)
	}
	return Amount{Absolute: n}, nil
}

// parseSize parses a size with a binary unit ("Gi", "GiB"), a decimal unit ("G", "GB") or no unit.
func parseSize(text string) (int64, error) {
	withoutB := strings.TrimRight(text, "bB")
	if strings.HasSuffix(withoutB, "i") {
		return gounits.RAMInBytes(withoutB + "B")
	}
	return gounits.FromHumanSize(text)
}

// Of returns the amount as an absolute number. A percentage refers to total.
func (a Amount) Of(total int64) int64 {
	return a.Absolute + int64(float64(total)*a.Percent/100)
}

// exactUnits are the units that [Amount.String] can use, largest first.
var exactUnits = []struct {
	size   int64
	suffix string
}{
	{size: 1 << 30, suffix: "Gi"},
	{size: 1e9, suffix: "GB"},
	{size: 1 << 20, suffix: "Mi"},
	{size: 1e6, suffix: "MB"},
}

// String formats the amount without rounding, in a form that [ParseAmount] accepts.
func (a Amount) String() string {
	if a.Percent != 0 {
		return strconv.FormatFloat(a.Percent, 'f', -1, 64) + "%"
	}
	for _, unit := range exactUnits {
		if a.Absolute != 0 && a.Absolute%unit.size == 0 {
			return strconv.FormatInt(a.Absolute/unit.size, 10) + unit.suffix
		}
	}
	return strconv.FormatInt(a.Absolute, 10)
}

// UnmarshalText implements [encoding.TextUnmarshaler].
func (a *Amount) UnmarshalText(text []byte) (err error) {
	*a, err = ParseAmount(string(text))
	return err
}

// MarshalText implements [encoding.TextMarshaler].
func (a Amount) MarshalText() ([]byte, error) {
	return []byte(a.String()), nil
}
