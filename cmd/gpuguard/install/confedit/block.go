// Package confedit adds marked blocks of lines to the config files of other programs. The blocks can be
// removed later without affecting other edits to the file. Blocks work in any format whose comments
// start with "#". The package can also set and delete keys in TOML files.
package confedit

import (
	"errors"
	"strings"
)

// The markers are stored in other programs' files, where later releases must find them. Do not change them.
const (
	beginMarker = "# BEGIN gpuguard"
	// beginAdvice follows beginMarker on the same line.
	beginAdvice = `: "gpuguard install" rewrites this block, and "gpuguard uninstall" removes it.`
	endMarker   = "# END gpuguard"
	// addedNewlineMarker follows endMarker if a newline had to be added before the block.
	addedNewlineMarker = " (the file had no final newline)"
	// commentedOutMarker starts each of the operator's lines that a block replaces.
	commentedOutMarker = "#gpuguard# "
	// newFileMarker ends the first line of a file that the installer created.
	newFileMarker = "# gpuguard install made this file."
)

const byteOrderMark = "\uFEFF"

const repairAdvice = "put that back, or remove the block by hand"

var (
	errMissingBegin = errors.New(`a line "` + endMarker + `" has lost its "` + beginMarker + `"; ` + repairAdvice)
	errMissingEnd   = errors.New(`a line "` + beginMarker + `" has lost its "` + endMarker + `"; ` + repairAdvice)
)

// NewFile returns the initial text of a file that the installer creates: firstLine, which may be empty,
// followed by a marker comment. That line is outside any block, so [Undo] keeps it. It is still needed
// if someone else has added to the file.
func NewFile(firstLine string) string {
	return strings.TrimSpace(firstLine+" "+newFileMarker) + "\n"
}

// IsNewFile reports whether text has only the line from [NewFile].
func IsNewFile(text string) bool {
	line := strings.TrimSpace(text)
	return strings.HasSuffix(line, newFileMarker) && !strings.Contains(line, "\n")
}

// HasBlock reports whether text contains a block.
func HasBlock(text string) bool {
	return strings.Contains(text, beginMarker)
}

// Append adds a block with the given lines to the end of text.
func Append(text, lines string) string {
	return insertBlock(text, len(text), lines)
}

// insertBlock adds a block at offset, which must be the start of a line or the end of text.
// The block has CRLF line endings if text has any.
func insertBlock(text string, offset int, lines string) string {
	block := beginMarker + beginAdvice + "\n" + strings.TrimSpace(lines) + "\n" + endMarker

	_, preceding := splitBOM(text[:offset])
	if preceding != "" && !strings.HasSuffix(preceding, "\n") {
		block = "\n" + block + addedNewlineMarker
	}
	block += "\n"

	if strings.Contains(text, "\r\n") {
		block = strings.ReplaceAll(block, "\n", "\r\n")
	}
	return text[:offset] + block + text[offset:]
}

// CommentOut turns the lines that match into comments, which [Undo] turns back.
func CommentOut(text string, matches func(line string) bool) string {
	bom, body := splitBOM(text)
	var result strings.Builder
	result.WriteString(bom)
	for line := range strings.Lines(body) {
		if matches(line) {
			result.WriteString(commentedOutMarker)
		}
		result.WriteString(line)
	}
	return result.String()
}

// Undo removes every block, and restores the lines that [CommentOut] turned into comments.
// It fails if a block lacks its first or its last line.
func Undo(text string) (string, error) {
	var (
		result  strings.Builder
		inBlock bool
		// blockNewline is the line ending of the current block.
		blockNewline string
		// addedNewline is a line ending that was added before a block. It ends at addedNewlineEnd in result.
		addedNewline    string
		addedNewlineEnd = -1
	)
	bom, body := splitBOM(text)
	result.WriteString(bom)

	for line := range strings.Lines(body) {
		trimmed := strings.TrimSpace(line)
		switch {
		case strings.HasPrefix(trimmed, beginMarker):
			if inBlock {
				return "", errMissingEnd
			}
			inBlock = true
			blockNewline = lineEnding(line)
		case strings.HasPrefix(trimmed, endMarker):
			if !inBlock {
				return "", errMissingBegin
			}
			inBlock = false
			if strings.HasSuffix(trimmed, addedNewlineMarker) {
				addedNewline = blockNewline
				addedNewlineEnd = result.Len()
			}
		case !inBlock:
			result.WriteString(strings.TrimPrefix(line, commentedOutMarker))
		}
	}
	if inBlock {
		return "", errMissingEnd
	}

	// The added newline must stay if someone has appended lines after the block.
	if result.Len() == addedNewlineEnd {
		return strings.TrimSuffix(result.String(), addedNewline), nil
	}
	return result.String(), nil
}

// lineEnding returns the CR and LF characters at the end of line.
func lineEnding(line string) string {
	return line[len(strings.TrimRight(line, "\r\n")):]
}

// splitBOM splits text into its byte order mark, which is empty if it has none, and the rest.
func splitBOM(text string) (bom, body string) {
	if body, found := strings.CutPrefix(text, byteOrderMark); found {
		return byteOrderMark, body
	}
	return "", text
}
