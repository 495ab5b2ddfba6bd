package estimate

import (
	"context"
	"io"
	"regexp"

	"github.com/containerd/log"
	"github.com/sirupsen/logrus"
)

// A registry redirects to URLs whose query is a credential. Within
// quotes, as net/http prints it, a query can have spaces and escaped quotes.
var urlQuery = regexp.MustCompile(`("\w+://[^\s"?]*)\?(?:\\.|[^"\\])*|(://[^\s"?]*)\?[^\s"]*`)

type redactedError struct{ error }

func (r redactedError) Error() string { return urlQuery.ReplaceAllString(r.error.Error(), "$1$2") }

func (r redactedError) Unwrap() error { return r.error }

func redact(err error) error {
	if err == nil {
		return nil
	}
	return redactedError{err}
}

// withoutLog silences containerd's registry client, which logs such errors whole.
func withoutLog(ctx context.Context) context.Context {
	return log.WithLogger(ctx, logrus.NewEntry(&logrus.Logger{Out: io.Discard, Level: logrus.PanicLevel}))
}
