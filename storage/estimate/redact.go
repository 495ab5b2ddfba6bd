package estimate

import (
	"context"
	"io"
	"regexp"

	"github.com/containerd/log"
	"github.com/sirupsen/logrus"
)

// These patterns match a URL with a query, and capture the part before the query.
const (
	// quotedURL is a URL in quotes, as net/http prints it. Its query can contain spaces and escaped quotes.
	quotedURL   = `("\w+://[^\s"?]*)\?(?:\\.|[^"\\])*`
	unquotedURL = `(://[^\s"?]*)\?[^\s"]*`
)

var urlWithQuery = regexp.MustCompile(quotedURL + "|" + unquotedURL)

// redactedError is an error whose message has no URL queries.
type redactedError struct {
	err error
}

func (r redactedError) Error() string {
	return urlWithQuery.ReplaceAllString(r.err.Error(), "$1$2")
}

func (r redactedError) Unwrap() error {
	return r.err
}

// redact removes the query of every URL from an error's message. Registries redirect to signed URLs,
// in which the query is a credential.
func redact(err error) error {
	if err == nil {
		return nil
	}
	return redactedError{err: err}
}

// withoutLog returns a context whose logger discards everything. containerd's registry client would
// otherwise log signed URLs.
func withoutLog(ctx context.Context) context.Context {
	silent := &logrus.Logger{Out: io.Discard, Level: logrus.PanicLevel}
	return log.WithLogger(ctx, logrus.NewEntry(silent))
}
