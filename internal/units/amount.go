package units

import (
	"fmt"
	"strconv"
	"strings"

	gounits "github.com/docker/go-units"
)

// Bytes prints a size in decimal units: "21.7 GB".
func Bytes(n int64) string {
	return gounits.CustomSize("%.4g %s", float64(n), 1000, []string{"B", "kB", "MB", "GB", "TB", "PB", "EB"})
}

// Inodes prints a count of inodes, where [Bytes] would print a size.
func Inodes(n int64) string { return strconv.FormatInt(n, 10) + " inodes" }

// Amount is a number of bytes or inodes, or a share of their total. At most
// one of its fields is set.
type Amount struct {
	Absolute int64
	Percent  float64
}

// ParseAmount reads "15%", "10GB" or "10G" (decimal), "10Gi" or "10GiB"
// (binary), or a bare number.
func ParseAmount(text string) (Amount, error) {
	if number, ok := strings.CutSuffix(text, "%"); ok {
		percent, err := strconv.ParseFloat(strings.TrimSpace(number), 64)
		if inRange := percent >= 0 && percent <= 100; err != nil || !inRange {
			return Amount{}, fmt.Errorf("%q is not a percentage from 0%% to 100%%", text)
		}
		return Amount{Percent: percent}, nil
	}
	parse, size := gounits.FromHumanSize, text
	if binary := strings.TrimRight(text, "bB"); strings.HasSuffix(binary, "i") {
		parse, size = gounits.RAMInBytes, binary+"B"
	}
	n, err := parse(size)
	if err != nil || n < 0 {
		return Amount{}, fmt.Errorf("%q is not a size such as 10GB, 10Gi or 15%%", text)
	}
	return Amount{Absolute: n}, nil
}

// Of resolves the amount against the total that a percentage refers to.
func (a Amount) Of(total int64) int64 {
	return a.Absolute + int64(float64(total)*a.Percent/100)
}

// String prints the amount exactly, in a form that [ParseAmount] reads.
func (a Amount) String() string {
	if a.Percent != 0 {
		return strconv.FormatFloat(a.Percent, 'f', -1, 64) + "%"
	}
	for _, unit := range []struct {
		size   int64
		suffix string
	}{{1 << 30, "Gi"}, {1e9, "GB"}, {1 << 20, "Mi"}, {1e6, "MB"}} {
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
