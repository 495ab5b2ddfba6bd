package procfs

import (
	"io"

	"github.com/spf13/pflag"
)

// NewFlagSet returns a set that passes over the flags it is not told of, and prints nothing.
func NewFlagSet(program string) *pflag.FlagSet {
	flags := pflag.NewFlagSet(program, pflag.ContinueOnError)
	flags.ParseErrorsAllowlist.UnknownFlags = true
	flags.SetOutput(io.Discard)
	return flags
}
