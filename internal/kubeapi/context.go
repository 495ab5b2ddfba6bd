package kubeapi

import "context"

// CallWithContext returns when call does, or when ctx ends. A request alone may not: a
// kubeconfig's credential program, as on EKS, heeds no deadline.
func CallWithContext[T any](ctx context.Context, call func() (T, error)) (T, error) {
	type answer struct {
		value T
		err   error
	}
	answered := make(chan answer, 1)
	go func() {
		value, err := call()
		answered <- answer{value, err}
	}()
	select {
	case got := <-answered:
		return got.value, got.err
	case <-ctx.Done():
		var zero T
		return zero, ctx.Err()
	}
}
