package agent

import (
	"context"
	"errors"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/gpuguard/gpuguard/internal/kubeapi"
)

func TestOutboxRetriesDuringAnOutageButNotAfterAPermanentError(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		outageEnd := time.Now().Add(time.Minute)
		var sent []string
		o := newOutbox(func(_ context.Context, event kubeapi.Event) error {
			switch {
			case time.Now().Before(outageEnd):
				return syscall.ECONNREFUSED
			case event.Reason == "webhook" && len(sent) < 2:
				return apierrors.NewInternalError(errors.New("it does not answer"))
			case event.Reason == "refused":
				return apierrors.NewForbidden(schema.GroupResource{}, "", errors.New("the namespace is being deleted"))
			}
			sent = append(sent, event.Reason)
			return nil
		})
		go o.run(t.Context())

		// This Event becomes too old to send during the outage.
		o.add(t.Context(), kubeapi.Event{Reason: "stale", Time: time.Now().Add(time.Second - maxEventAge)})
		for _, reason := range []string{"webhook", "first", "refused", "last"} {
			o.add(t.Context(), kubeapi.Event{Reason: reason, Time: time.Now()})
		}
		o.flush(t.Context())
		assert.Equal(t, []string{"first", "last", "webhook"}, sent)
	})
}
