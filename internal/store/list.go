package store

import (
	"context"
	"errors"
	"iter"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/secateur/secateur/kv"
	"github.com/secateur/secateur/subjects"
)

// listTimeout allows for a shard with millions of subjects.
const listTimeout = 2 * time.Minute

// SessionListing identifies a session that has records.
type SessionListing struct {
	Token       subjects.Token
	RecordCount uint64
}

// ListSessions yields the sessions shard by shard, sorted by token within each shard.
func (s *Store) ListSessions(ctx context.Context) iter.Seq2[SessionListing, error] {
	return func(yield func(SessionListing, error) bool) {
		for _, shard := range s.shards {
			countsBySubject, err := s.countBySubject(ctx, shard.logStream, shard.formatLogSubject(subjects.AnySession))
			if err != nil {
				yield(SessionListing{}, err)
				return
			}
			for _, subject := range slices.Sorted(maps.Keys(countsBySubject)) {
				if !yield(SessionListing{extractToken(subject), countsBySubject[subject]}, nil) {
					return
				}
			}
		}
	}
}

// ListSnapshotTokens returns the set of sessions that have a snapshot, whether or not they have records.
func (s *Store) ListSnapshotTokens(ctx context.Context) (map[subjects.Token]bool, error) {
	if info, err := fetchStreamInfo(ctx, s.js, stateStream); err != nil || info == nil {
		return nil, err
	}
	const prefix = "$KV." + kv.Bucket + "."
	countsBySubject, err := s.countBySubject(ctx, stateStream, prefix+"*")
	tokens := make(map[subjects.Token]bool, len(countsBySubject))
	for subject := range countsBySubject {
		tokens[subjects.Token(strings.TrimPrefix(subject, prefix))] = true
	}
	return tokens, err
}

// ReadLastWriteTime returns the server timestamp of the session's last record, or the zero time if there is no record.
func (s *Store) ReadLastWriteTime(ctx context.Context, token subjects.Token) (time.Time, error) {
	shard := s.selectShard(token)
	_, lastWriteTime, err := s.findLastMessage(ctx, shard.logStream, shard.formatLogSubject(token))
	return lastWriteTime, err
}

// findLastMessage returns the sequence and timestamp of the last message that matches filter, or zero values if none
// does.
func (s *Store) findLastMessage(ctx context.Context, streamName, filter string) (uint64, time.Time, error) {
	stream, err := s.lookupStream(ctx, streamName)
	if err != nil {
		return 0, time.Time{}, err
	}
	message, err := stream.GetLastMsgForSubject(ctx, filter)
	if errors.Is(err, jetstream.ErrMsgNotFound) {
		return 0, time.Time{}, nil
	} else if err != nil {
		return 0, time.Time{}, classifyError("read "+streamName, err)
	}
	return message.Sequence, message.Time, nil
}

func (s *Store) countBySubject(ctx context.Context, streamName, filter string) (map[string]uint64, error) {
	// The lookup runs before listTimeout applies, so that a stream without a leader, which never replies, fails early.
	stream, err := s.js.Stream(ctx, streamName)
	if err != nil {
		return nil, classifyError("list "+streamName, err)
	}
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	info, err := stream.Info(ctx, jetstream.WithSubjectFilter(filter))
	if err != nil {
		return nil, classifyError("list "+streamName, err)
	}
	return info.State.Subjects, nil
}

// extractToken returns the token of a subject that starts with secateur.<shard>.<kind>.<token>.
func extractToken(subject string) subjects.Token {
	return subjects.Token(strings.SplitN(subject, ".", 5)[3])
}
