// Package cmdline reads the command lines of other programs.
package cmdline

import (
	"io"

	"github.com/spf13/pflag"
)

// Flags returns a set that passes over the flags it is not told of, and prints nothing.
func Flags(program string) *pflag.FlagSet {
	flags := pflag.NewFlagSet(program, pflag.ContinueOnError)
	flags.ParseErrorsAllowlist.UnknownFlags = true
	flags.SetOutput(io.Discard)
	return flags
}
