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

// Key is the whole path of a TOML key.
type Key []string

var bareKey = regexp.MustCompile(`^[\w-]+$`)

func (k Key) String() string {
	parts := slices.Clone(k)
	for i, part := range parts {
		if !bareKey.MatchString(part) {
			parts[i] = strconv.Quote(part)
		}
	}
	return strings.Join(parts, ".")
}

func (k Key) within(table Key) bool {
	return len(k) >= len(table) && slices.Equal(k[:len(table)], table)
}

// DecodeTOML is [toml.Unmarshal] with the line in its error.
func DecodeTOML(text string, into any) error {
	err := toml.Unmarshal([]byte(text[start(text):]), into)
	if located, ok := errors.AsType[*toml.DecodeError](err); ok {
		line, _ := located.Position()
		return fmt.Errorf("line %d: %w", line, err)
	}
	return err
}

// statement is a table's header or an assignment, with the offsets of its whole lines.
type statement struct {
	key      Key
	header   bool
	from, to int
}

func statements(text string) ([]statement, error) {
	if err := DecodeTOML(text, new(map[string]any)); err != nil {
		return nil, err
	}
	var (
		parser unstable.Parser
		found  []statement
		table  Key
		first  = start(text)
	)
	for parser.Reset([]byte(text[first:])); parser.NextExpression(); {
		node := parser.Expression()
		s, span := statement{header: node.Kind != unstable.KeyValue}, node.Raw
		if !s.header {
			s.key = slices.Clone(table)
		}
		for parts := node.Key(); parts.Next(); {
			if s.key = append(s.key, string(parts.Node().Data)); s.header {
				table, span = s.key, parts.Node().Raw
			}
		}
		end := first + int(span.Offset+span.Length)
		rest, _, _ := strings.Cut(text[end:], "\n")
		s.from = first + strings.LastIndexByte(text[first:first+int(span.Offset)], '\n') + 1
		s.to = min(end+len(rest)+1, len(text))
		found = append(found, s)
	}
	return found, parser.Error()
}

// Set gives a key a value, which is in TOML, in a block within the key's table.
func Set(text string, key Key, value string) (string, error) {
	text, err := rewrite(text, key, func(lines string) string { return Displace(lines, func(string) bool { return true }) })
	if err != nil {
		return "", err
	}
	all, err := statements(text)
	// With no header, a dotted key at the top agrees with any others there.
	table := statement{to: start(text)}
	for _, s := range all {
		if s.header && key.within(s.key) && len(s.key) > len(table.key) {
			table = s
		}
	}
	return insert(text, table.to, fmt.Sprintf("%s = %s", key[len(table.key):], value)), err
}

// Delete removes a key, or a table with all that is below it, for good. Comments on lines of their own stay.
func Delete(text string, key Key) (string, error) {
	return rewrite(text, key, func(string) string { return "" })
}

func rewrite(text string, key Key, replace func(lines string) string) (string, error) {
	all, err := statements(text)
	for _, s := range slices.Backward(all) {
		if s.key.within(key) {
			text = text[:s.from] + replace(text[s.from:s.to]) + text[s.to:]
		}
	}
	return text, err
}
