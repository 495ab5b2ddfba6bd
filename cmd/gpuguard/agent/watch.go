package agent

import (
	"context"
	"errors"
	"os"

	"github.com/fsnotify/fsnotify"
)

// watchDir creates dir if it is missing, and returns a channel that receives a value after each
// change in dir, until ctx ends. Changes that happen close together may produce only one value.
func watchDir(ctx context.Context, dir string) (<-chan struct{}, error) {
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

	changed := make(chan struct{}, 1)
	go func() {
		defer watcher.Close()
		for {
			select {
			case <-ctx.Done():
				return
			case <-watcher.Events:
			case <-watcher.Errors: // An error such as a queue overflow means that changes were missed.
			}
			select {
			case changed <- struct{}{}:
			default:
			}
		}
	}()
	return changed, nil
}
