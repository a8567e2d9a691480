package store

import (
	"context"
	"errors"
	"strconv"
	"time"

	"github.com/secateur/secateur/internal/natsutil"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

// Metadata consists of small values in a blob stream, which retains the last message of each subject. There the values
// survive a failure of the log or the bucket, and need no additional NATS permission. These subject tokens are not
// canonical encodings, so they cannot collide with a session's token.
const (
	poolToken     subjects.Token = "=pool"
	metadataToken subjects.Token = "=notes"
)

// leaderReadTimeout bounds a read from a blob stream's leader, after which the read falls back to a replica.
const leaderReadTimeout = time.Second

// readLatestMessage returns the message on subject in the shard's blob stream, or the zero message if there is none.
func (s *Store) readLatestMessage(ctx context.Context, shard streamShard, subject string) (storedMessage, error) {
	if s.IsReplicated() {
		ctx, cancel := context.WithTimeout(ctx, leaderReadTimeout)
		defer cancel()
		if message, err := s.readFromLeader(ctx, shard.blobStream, getRequest{LastBySubject: subject}); err == nil {
			return message, nil
		}
	}
	page, _, err := s.readPage(ctx, shard.blobStream, getRequest{Sequence: 1, NextBySubject: subject, BatchSize: 1})
	if len(page) == 0 {
		return storedMessage{}, err
	}
	return page[0], nil
}

// readMetadata returns the integer stored under key, or 0 if there is none, and its stream sequence.
func (s *Store) readMetadata(ctx context.Context, shard streamShard, key string) (int64, uint64, error) {
	message, err := s.readLatestMessage(ctx, shard, shard.formatBlobSubject(metadataToken, key))
	value, _ := strconv.ParseInt(string(message.Data), 10, 64) // a non-numeric value counts as absent
	return value, message.Sequence, err
}

// isUnwritable reports whether err is a full stream or an unreadable message. Neither may block the operation that
// writes the metadata.
func isUnwritable(err error) bool {
	return HasCode(err, wire.CodeStorageFull) || errors.Is(err, natsutil.ErrUnreadable)
}

// raiseMetadata sets key to the maximum of its current value and minValue. It returns that maximum even if
// isUnwritable(err) is true.
func (s *Store) raiseMetadata(ctx context.Context, shard streamShard, key string, minValue int64) (int64, error) {
	return s.updateMetadata(ctx, shard, key, func(currentValue int64) int64 { return max(currentValue, minValue) })
}

// updateMetadata replaces the value of key with computeValue's result, in a compare-and-set loop.
func (s *Store) updateMetadata(ctx context.Context, shard streamShard, key string, computeValue func(int64) int64) (value int64, err error) {
	subject := shard.formatBlobSubject(metadataToken, key)
	err = s.replaceMessage(ctx, shard, subject, func() (uint64, error) {
		currentValue, sequence, err := s.readMetadata(ctx, shard, key)
		if value = computeValue(currentValue); err != nil || value == currentValue {
			return sequence, err
		}
		return sequence, s.publishIfLastSequence(ctx, subject, strconv.AppendInt(nil, value, 10), sequence)
	})
	return value, err
}
