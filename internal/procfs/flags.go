package procfs

import (
	"io"

	"github.com/spf13/pflag"
)

// NewFlagSet returns a flag set for parsing another program's command line.
// It ignores unknown flags and prints nothing.
func NewFlagSet(program string) *pflag.FlagSet {
	flags := pflag.NewFlagSet(program, pflag.ContinueOnError)
	flags.ParseErrorsAllowlist.UnknownFlags = true
	flags.SetOutput(io.Discard)
	return flags
}
