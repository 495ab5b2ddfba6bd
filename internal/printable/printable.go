// Package printable makes untrusted text safe to print.
package printable

import (
	"strings"
	"unicode"
)

// String replaces each character that is not printable with a space. Text from a pod
// or a cloud then cannot send escape sequences to a terminal, or forge a log line.
func String(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return ' '
	}, text)
}
