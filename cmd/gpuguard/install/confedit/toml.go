package confedit

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/pelletier/go-toml/v2"
	"github.com/pelletier/go-toml/v2/unstable"
)

// Key is the full path of a TOML key, starting from the root table.
type Key []string

// bareKeyPattern matches a part of a key that TOML allows without quotes.
var bareKeyPattern = regexp.MustCompile(`^[\w-]+$`)

// String returns the key in TOML's dotted syntax.
func (k Key) String() string {
	parts := slices.Clone(k)
	for i, part := range parts {
		if !bareKeyPattern.MatchString(part) {
			parts[i] = strconv.Quote(part)
		}
	}
	return strings.Join(parts, ".")
}

// hasPrefix reports whether k is prefix itself, or a key below it.
func (k Key) hasPrefix(prefix Key) bool {
	return len(k) >= len(prefix) && slices.Equal(k[:len(prefix)], prefix)
}

// DecodeTOML is like [toml.Unmarshal], but skips a byte order mark and adds the line number to a syntax error.
func DecodeTOML(text string, into any) error {
	_, body := splitBOM(text)
	err := toml.Unmarshal([]byte(body), into)
	if decodeErr, ok := errors.AsType[*toml.DecodeError](err); ok {
		line, _ := decodeErr.Position()
		return fmt.Errorf("line %d: %w", line, err)
	}
	return err
}

// statement is a table header or a key-value pair in a TOML text.
type statement struct {
	key      Key
	isHeader bool
	// text[start:end] is the whole lines of the statement, including the last newline.
	start, end int
}

// parseStatements returns the statements of a valid TOML text, in order.
func parseStatements(text string) ([]statement, error) {
	// The parser below checks only the syntax. Decoding also finds errors such as duplicate keys.
	if err := DecodeTOML(text, new(map[string]any)); err != nil {
		return nil, err
	}

	var (
		parser       unstable.Parser
		statements   []statement
		currentTable Key
	)
	bom, body := splitBOM(text)
	parser.Reset([]byte(body))
	for parser.NextExpression() {
		node := parser.Expression()
		key, lastKeyPart := parseKey(node)

		var s statement
		var span unstable.Range
		if node.Kind == unstable.KeyValue {
			s = statement{key: slices.Concat(currentTable, key)}
			span = node.Raw
		} else {
			s = statement{key: key, isHeader: true}
			// A header is always on one line, so any part of its key locates it.
			span = lastKeyPart
			currentTable = key
		}

		start, end := expandToLines(body, span)
		s.start = len(bom) + start
		s.end = len(bom) + end
		statements = append(statements, s)
	}
	return statements, parser.Error()
}

// parseKey returns the key of a header or a key-value pair as it is written, and the position of its last part.
func parseKey(node *unstable.Node) (key Key, lastPart unstable.Range) {
	parts := node.Key()
	for parts.Next() {
		part := parts.Node()
		key = append(key, string(part.Data))
		lastPart = part.Raw
	}
	return key, lastPart
}

// expandToLines returns the offsets of the whole lines of text that contain span.
func expandToLines(text string, span unstable.Range) (start, end int) {
	start = strings.LastIndexByte(text[:span.Offset], '\n') + 1

	spanEnd := int(span.Offset + span.Length)
	restOfLine, _, _ := strings.Cut(text[spanEnd:], "\n")
	end = min(spanEnd+len(restOfLine)+1, len(text))
	return start, end
}

// Set sets key to value, which must be in TOML syntax. It comments out any existing value, and adds a
// block below the header of the innermost table that contains the key. [Undo] reverts both changes.
func Set(text string, key Key, value string) (string, error) {
	text, err := rewriteStatements(text, key, func(lines string) string {
		return CommentOut(lines, func(string) bool { return true })
	})
	if err != nil {
		return "", err
	}
	statements, err := parseStatements(text)
	if err != nil {
		return "", err
	}

	// If no header matches, the block goes at the top of the file with a dotted key. Unlike a new
	// header, that does not conflict with other dotted keys there.
	bom, _ := splitBOM(text)
	offset := len(bom)
	var table Key
	for _, s := range statements {
		if s.isHeader && key.hasPrefix(s.key) && len(s.key) > len(table) {
			table = s.key
			offset = s.end
		}
	}

	relativeKey := key[len(table):]
	return insertBlock(text, offset, fmt.Sprintf("%s = %s", relativeKey, value)), nil
}

// Delete removes a key, or a table and everything below it. [Undo] cannot revert that.
// Comments that are on their own lines stay.
func Delete(text string, key Key) (string, error) {
	return rewriteStatements(text, key, func(string) string { return "" })
}

// rewriteStatements replaces the lines of each statement at or below key with the result of replace.
func rewriteStatements(text string, key Key, replace func(lines string) string) (string, error) {
	statements, err := parseStatements(text)
	if err != nil {
		return "", err
	}
	// Start at the end, so that a replacement does not shift the offsets that are still needed.
	for _, s := range slices.Backward(statements) {
		if s.key.hasPrefix(key) {
			text = text[:s.start] + replace(text[s.start:s.end]) + text[s.end:]
		}
	}
	return text, nil
}
