package commands

import (
	"io"
	"os"

	"golang.org/x/term"
)

// color is the ANSI code of a text color.
type color string

const (
	noColor color = ""
	red     color = "31"
	green   color = "32"
	yellow  color = "33"
)

// palette colors text. The zero value leaves all text unchanged.
type palette struct {
	enabled bool
}

// paletteFor enables colors if out is a terminal, unless NO_COLOR or TERM=dumb disables them.
func paletteFor(out io.Writer) palette {
	file, isFile := out.(*os.File)
	isTerminal := isFile && term.IsTerminal(int(file.Fd()))
	disabled := os.Getenv("NO_COLOR") != "" || os.Getenv("TERM") == "dumb"
	return palette{enabled: isTerminal && !disabled}
}

// colorize wraps text in the escape sequences for c. A tabwriter counts them as part of
// the width of a cell, so in a table only the last column can be colored.
func (p palette) colorize(c color, text string) string {
	if !p.enabled || c == noColor || text == "" {
		return text
	}
	return "\x1b[" + string(c) + "m" + text + "\x1b[0m"
}
