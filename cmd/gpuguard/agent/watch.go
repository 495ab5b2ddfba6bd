package agent

import (
	"context"
	"errors"
	"os"
	"time"

	"github.com/containerd/log"
	"github.com/fsnotify/fsnotify"

	"github.com/gpuguard/gpuguard/internal/clock"
)

// dirPollInterval is how often a directory counts as changed while it cannot be watched.
const dirPollInterval = 500 * time.Millisecond

// watchDir creates dir if it is missing, and returns a channel that receives a value after each
// change in dir, until ctx ends. Changes that happen close together may produce only one value.
//
// While dir cannot be watched, the channel receives a value every dirPollInterval. That happens
// when root has no inotify instance left, because the limit is shared with root in the pods.
func watchDir(ctx context.Context, dir string) <-chan struct{} {
	changed := make(chan struct{}, 1)
	notify := func() {
		select {
		case changed <- struct{}{}:
		default:
		}
	}
	watcher, err := newWatcher(dir)
	if err != nil {
		log.G(ctx).WithError(err).WithField("dir", dir).Warn("cannot watch the directory; polling it")
	}
	go func() {
		for {
			if err == nil {
				forwardChanges(ctx, watcher, dir, notify)
			}
			if !clock.Sleep(ctx, dirPollInterval) {
				return
			}
			watcher, err = newWatcher(dir)
			notify()
		}
	}()
	return changed
}

func newWatcher(dir string) (*fsnotify.Watcher, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	watcher, err := fsnotify.NewWatcher()
	if err != nil {
		return nil, err
	}
	if err := watcher.Add(dir); err != nil {
		closeErr := watcher.Close()
		return nil, errors.Join(err, closeErr)
	}
	return watcher, nil
}

// forwardChanges calls notify for each change, until ctx ends or dir is removed. It closes the watcher.
func forwardChanges(ctx context.Context, watcher *fsnotify.Watcher, dir string, notify func()) {
	defer watcher.Close()
	for {
		select {
		case <-ctx.Done():
			return
		case event := <-watcher.Events:
			if event.Name == dir && event.Has(fsnotify.Remove|fsnotify.Rename) {
				return
			}
		case <-watcher.Errors: // An error such as a queue overflow means that changes were missed.
		}
		notify()
	}
}
