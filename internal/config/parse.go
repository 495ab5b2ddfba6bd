package config

import (
	"bytes"
	"errors"
	"fmt"
	"strings"

	"github.com/pelletier/go-toml/v2"
)

var byteOrderMark = []byte("\uFEFF")

// Parse parses and validates the content of a config file. An error includes the number of the invalid line.
func Parse(data []byte) (Config, error) {
	data = bytes.TrimPrefix(data, byteOrderMark)
	cfg, err := decode(data)
	if err == nil {
		return cfg, nil
	}

	decodeErr, hasPosition := errors.AsType[*toml.DecodeError](err)
	if !hasPosition {
		return Config{}, addLineNumber(data, err)
	}
	line, _ := decodeErr.Position()
	problem := strings.TrimPrefix(decodeErr.Error(), "toml: ")
	if _, isUnknownKey := errors.AsType[*toml.StrictMissingError](err); isUnknownKey {
		problem = fmt.Sprintf("unknown key %q", strings.Join(decodeErr.Key(), "."))
	}
	return Config{}, fmt.Errorf("line %d: %s", line, problem)
}

// parseIgnoringUnknownKeys parses the last good copy of the config file. A shim keeps running after
// an upgrade, so the copy can have keys that only a later release knows.
func parseIgnoringUnknownKeys(data []byte) (Config, error) {
	cfg := Default()
	if err := toml.Unmarshal(bytes.TrimPrefix(data, byteOrderMark), &cfg); err != nil {
		return Config{}, err
	}
	return cfg, cfg.validate()
}

// decode decodes and validates a config file. An unknown key is an error.
func decode(data []byte) (Config, error) {
	cfg := Default()
	if err := toml.NewDecoder(bytes.NewReader(data)).DisallowUnknownFields().Decode(&cfg); err != nil {
		return Config{}, err
	}
	return cfg, cfg.validate()
}

// addLineNumber returns the error for an invalid value together with its line number, which neither
// the decoder nor validate reports. It decodes the first line of the file, then the first two lines,
// and so on, until the text is well-formed TOML and has an invalid value. The last of these lines has
// the value. If no such line is found, addLineNumber returns err.
func addLineNumber(data []byte, err error) error {
	lineNumber := 0
	prefixLength := 0
	for line := range bytes.Lines(data) {
		lineNumber++
		prefixLength += len(line)
		if text := bytes.TrimSpace(line); len(text) == 0 || text[0] == '#' {
			continue
		}
		_, prefixErr := decode(data[:prefixLength])
		_, isMalformed := errors.AsType[*toml.DecodeError](prefixErr)
		if prefixErr != nil && !isMalformed {
			return fmt.Errorf("line %d: %w", lineNumber, prefixErr)
		}
	}
	return err
}
