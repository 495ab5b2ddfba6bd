package kubeapi

import "context"

// CallWithContext returns the result of call, or ctx's error if ctx is done first. In that case, call continues
// in the background. Passing ctx to a request is not enough: a kubeconfig's exec credential plugin, as used
// on EKS, ignores the context and can block the request.
func CallWithContext[T any](ctx context.Context, call func() (T, error)) (T, error) {
	type result struct {
		value T
		err   error
	}
	done := make(chan result, 1)
	go func() {
		value, err := call()
		done <- result{value: value, err: err}
	}()
	select {
	case r := <-done:
		return r.value, r.err
	case <-ctx.Done():
		var zero T
		return zero, ctx.Err()
	}
}
