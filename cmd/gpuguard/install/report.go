package install

import (
	"fmt"

	"github.com/aymanbagabas/go-udiff"
)

// Report is the JSON output of install and uninstall.
type Report struct {
	Distribution Distribution `json:"distribution"`
	Files        []FileChange `json:"files"`
	// Done lists the actions taken other than file edits, such as restarts.
	Done []string `json:"done"`
	// ToDo lists the actions that the operator still has to take.
	ToDo  []string `json:"toDo"`
	Notes []string `json:"notes"`
}

// FileChange is the change to one file, as a unified diff.
type FileChange struct {
	Path string `json:"path"`
	Diff string `json:"diff"`
}

// newReport returns an empty report. Its lists are not nil, so that JSON shows them as [] and not as null.
func newReport(distro Distribution) Report {
	return Report{
		Distribution: distro,
		Files:        []FileChange{},
		Done:         []string{},
		ToDo:         []string{},
		Notes:        []string{},
	}
}

func (r *Report) addFileChange(path string, e edit) {
	diff := udiff.Unified(diffLabel(path, e.before), diffLabel(path, e.after), e.before.text, e.after.text)
	r.Files = append(r.Files, FileChange{Path: path, Diff: diff})
}

func (r *Report) addDone(format string, args ...any) {
	r.Done = append(r.Done, fmt.Sprintf(format, args...))
}

func (r *Report) addToDo(format string, args ...any) {
	r.ToDo = append(r.ToDo, fmt.Sprintf(format, args...))
}

func (r *Report) addNote(format string, args ...any) {
	r.Notes = append(r.Notes, fmt.Sprintf(format, args...))
}

// diffLabel returns the name of one side of a diff.
func diffLabel(path string, file content) string {
	if !file.exists {
		return "/dev/null"
	}
	return path
}
