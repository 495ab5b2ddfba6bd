package source

import (
	"context"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/hooks/notice"
)

// The retry must not wait for the next read, because a long poll can block for a minute.
func TestPollRetriesANoticeThatCouldNotBeStored(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		// A file in the place of the store's directory makes every write fail.
		storeDir := filepath.Join(t.TempDir(), "store")
		require.NoError(t, os.WriteFile(storeDir, nil, 0o600))
		publisher := Publisher{Store: notice.Store(storeDir), ShimSockets: t.TempDir()}
		alreadyRead := false
		readOnce := func(ctx context.Context) (*event, error) {
			if alreadyRead {
				<-ctx.Done()
			}
			alreadyRead = true
			return &event{id: "once", timeLeft: time.Minute}, nil
		}
		go publisher.poll(t.Context(), feed{name: "once", interval: gcpPollInterval, read: readOnce})
		synctest.Wait()

		require.NoError(t, os.Remove(storeDir))
		time.Sleep(2 * retryInterval)
		_, stored := publisher.Store.Get("once")
		assert.True(t, stored)
	})
}
