package natsutil

import (
	"context"
	"errors"
	"strings"

	"github.com/nats-io/nats.go"
)

// WithPermissionCancel returns a context that is canceled when the server denies nc a subject, with the server's error
// as the cause, and a function that restores nc's error handler. Without it the denied call would only time out.
//
// Nested uses on one connection must be stopped in reverse order. A denied ping from a client to a worker is ignored,
// because the client works without pings.
func WithPermissionCancel(ctx context.Context, nc *nats.Conn) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	previousHandler := nc.ErrorHandler()
	nc.SetErrorHandler(func(nc *nats.Conn, subscription *nats.Subscription, err error) {
		if errors.Is(err, nats.ErrPermissionViolation) && !strings.Contains(err.Error(), `.ping"`) {
			cancel(err)
		} else if previousHandler != nil {
			previousHandler(nc, subscription, err)
		}
	})
	return ctx, func() {
		nc.SetErrorHandler(previousHandler)
		cancel(nil)
	}
}
