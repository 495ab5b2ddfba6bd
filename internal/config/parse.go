package config

import (
	"bytes"
	"errors"
	"fmt"
	"strings"

	"github.com/pelletier/go-toml/v2"
)

var byteOrderMark = []byte("\uFEFF")

// Parse reads a settings file's content. An error names the line at fault.
func Parse(data []byte) (Config, error) {
	data = bytes.TrimPrefix(data, byteOrderMark)
	cfg, err := decode(data)
	if err == nil {
		return cfg, nil
	}
	located, ok := errors.AsType[*toml.DecodeError](err)
	if !ok {
		return Config{}, addLineNumber(data, err)
	}
	line, _ := located.Position()
	problem := strings.TrimPrefix(located.Error(), "toml: ")
	if _, unknown := errors.AsType[*toml.StrictMissingError](err); unknown {
		problem = fmt.Sprintf("unknown key %q", strings.Join(located.Key(), "."))
	}
	return Config{}, fmt.Errorf("line %d: %s", line, problem)
}

// parseIgnoringUnknownKeys passes over unknown keys. A shim outlives an upgrade, and so meets
// files that a later release has found good.
func parseIgnoringUnknownKeys(data []byte) (Config, error) {
	cfg := Default()
	if err := toml.Unmarshal(bytes.TrimPrefix(data, byteOrderMark), &cfg); err != nil {
		return Config{}, err
	}
	return cfg, cfg.validate()
}

func decode(data []byte) (Config, error) {
	cfg := Default()
	if err := toml.NewDecoder(bytes.NewReader(data)).DisallowUnknownFields().Decode(&cfg); err != nil {
		return Config{}, err
	}
	return cfg, cfg.validate()
}

// addLineNumber finds the line of a bad value, for which neither the decoder nor
// validate keeps a position: it ends the shortest beginning of the file that
// is well-formed and still refused.
func addLineNumber(data []byte, err error) error {
	number, end := 0, 0
	for line := range bytes.Lines(data) {
		number, end = number+1, end+len(line)
		if text := bytes.TrimSpace(line); len(text) == 0 || text[0] == '#' {
			continue
		}
		_, partErr := decode(data[:end])
		if _, malformed := errors.AsType[*toml.DecodeError](partErr); partErr != nil && !malformed {
			return fmt.Errorf("line %d: %w", number, partErr)
		}
	}
	return err
}
