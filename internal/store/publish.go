package store

import (
	"context"
	"strconv"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/secateur/secateur/internal/jsonspan"
	"github.com/secateur/secateur/internal/wire"
)

// publish writes message to a stream and returns its sequence. It does not retry: the caller handles a stream without a
// leader. publish parses the acknowledgement itself because it is on every request's path, where the library's decoding
// costs as much as the pruning decision.
func (s *Store) publish(ctx context.Context, message *nats.Msg) (uint64, error) {
	reply, err := s.nc.RequestMsgWithContext(ctx, message)
	if err != nil {
		return 0, err
	}
	ack := jsonspan.ParseRoot(reply.Data)
	if errorField := ack.Get("error"); errorField.Kind() == jsonspan.Object {
		apiErr := new(jetstream.APIError)
		if err := wire.JSON.Unmarshal(errorField.Raw(), apiErr); err != nil {
			return 0, jetstream.ErrInvalidJSAck
		}
		return 0, apiErr
	}
	sequence, err := strconv.ParseUint(string(ack.Get("seq").Raw()), 10, 64)
	if err != nil || sequence == 0 {
		return 0, jetstream.ErrInvalidJSAck
	}
	return sequence, nil
}
