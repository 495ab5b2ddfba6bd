package commands

import (
	"io"
	"os"

	"golang.org/x/term"
)

// color is a terminal's code for one. The zero value is none.
type color string

const (
	red    color = "31"
	green  color = "32"
	yellow color = "33"
)

// palette is true where colours are welcome.
type palette bool

func paletteFor(out io.Writer) palette {
	file, isFile := out.(*os.File)
	return palette(isFile && term.IsTerminal(int(file.Fd())) && os.Getenv("NO_COLOR") == "" && os.Getenv("TERM") != "dumb")
}

// colorize adds to the text's length, so in a table it suits only the last column.
func (p palette) colorize(c color, text string) string {
	if !p || c == "" || text == "" {
		return text
	}
	return "\x1b[" + string(c) + "m" + text + "\x1b[0m"
}
