// Package confedit adds lines to other programs' settings files, in a way that
// can be undone whatever else has been edited since. It suits any format whose
// comments start with "#".
package confedit

import (
	"errors"
	"strings"
)

const (
	beginMark   = "# BEGIN gpuguard"
	beginAdvice = `: "gpuguard install" rewrites this block, and "gpuguard uninstall" removes it.`
	endMark     = "# END gpuguard"
	// addedNewline follows endMark where the line before the block had no end.
	addedNewline = " (the file had no final newline)"
	// displacedMark starts each of the operator's lines that a block takes the place of.
	displacedMark = "#gpuguard# "
	madeMark      = "# gpuguard install made this file."

	byteOrderMark = "\uFEFF"
)

// NewFile returns the text of a file that does not exist yet. Its one line, which
// may be empty, stays if someone else has added to the file by the time of [Undo].
func NewFile(line string) string { return strings.TrimSpace(line+" "+madeMark) + "\n" }

// IsNewFile reports whether the text is what [NewFile] returns, and no more.
func IsNewFile(text string) bool {
	line := strings.TrimSpace(text)
	return strings.HasSuffix(line, madeMark) && !strings.Contains(line, "\n")
}

// HasBlock reports whether the text has lines of gpuguard's.
func HasBlock(text string) bool { return strings.Contains(text, beginMark) }

// Append adds a block with the given lines at the end.
func Append(text, lines string) string { return insert(text, len(text), lines) }

// insert adds a block at an offset that starts a line or ends the text.
func insert(text string, at int, lines string) string {
	block := beginMark + beginAdvice + "\n" + strings.TrimSpace(lines) + "\n" + endMark
	if before := strings.TrimPrefix(text[:at], byteOrderMark); before != "" && !strings.HasSuffix(before, "\n") {
		block = "\n" + block + addedNewline
	}
	block += "\n"
	if strings.Contains(text, "\r\n") {
		block = strings.ReplaceAll(block, "\n", "\r\n")
	}
	return text[:at] + block + text[at:]
}

// Displace turns the lines that match into comments.
func Displace(text string, matches func(line string) bool) string {
	var result strings.Builder
	result.WriteString(text[:start(text)])
	for line := range strings.Lines(text[start(text):]) {
		if matches(line) {
			result.WriteString(displacedMark)
		}
		result.WriteString(line)
	}
	return result.String()
}

// Undo removes every block, and brings back the lines that were displaced.
func Undo(text string) (string, error) {
	kept, inBlock, unendedAt := []byte(text[:start(text)]), false, -1
	var newline, added string
	for line := range strings.Lines(text[start(text):]) {
		switch mark := strings.TrimSpace(line); {
		case strings.HasPrefix(mark, beginMark):
			if inBlock {
				return "", errUnended
			}
			inBlock, newline = true, line[len(strings.TrimRight(line, "\r\n")):]
		case strings.HasPrefix(mark, endMark):
			if !inBlock {
				return "", errors.New(`a line "` + endMark + `" has lost its "` + beginMark + `"; put that back, or remove the block by hand`)
			}
			if inBlock = false; strings.HasSuffix(mark, addedNewline) {
				unendedAt, added = len(kept), newline
			}
		case !inBlock:
			kept = append(kept, strings.TrimPrefix(line, displacedMark)...)
		}
	}
	if inBlock {
		return "", errUnended
	}
	if len(kept) == unendedAt {
		return strings.TrimSuffix(string(kept), added), nil
	}
	return string(kept), nil
}

var errUnended = errors.New(`a line "` + beginMark + `" has lost its "` + endMark + `"; put that back, or remove the block by hand`)

// start returns the offset of the first line.
func start(text string) int { return len(text) - len(strings.TrimPrefix(text, byteOrderMark)) }
