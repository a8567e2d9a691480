package store

import (
	"context"

	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

// ReadEvents returns the session's stored audit events, oldest first. It creates no consumer, and skips events that
// cannot be decoded.
func (s *Store) ReadEvents(ctx context.Context, token subjects.Token) (events []wire.Event, _ error) {
	shard := s.selectShard(token)
	for message, err := range s.scanSubject(ctx, shard.logStream, shard.formatAuditSubject(token), 1) {
		if err != nil {
			return nil, err
		}
		var event wire.Event
		if wire.JSON.Unmarshal(message.Data, &event) == nil {
			events = append(events, event)
		}
	}
	return events, nil
}
