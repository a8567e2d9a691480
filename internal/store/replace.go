package store

import (
	"context"
	"errors"
	"strconv"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/secateur/secateur/internal/natsutil"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

// putBlobMessage writes data to subject in the shard's blob stream. The first attempt assumes that the subject is
// empty, which is the common case; retries read the current sequence.
func (s *Store) putBlobMessage(ctx context.Context, shard streamShard, subject string, data []byte) error {
	isRetry := false
	return s.replaceMessage(ctx, shard, subject, func() (expectedSequence uint64, _ error) {
		if isRetry {
			currentMessage, err := s.readLatestMessage(ctx, shard, subject)
			if err != nil {
				return 0, err
			}
			expectedSequence = currentMessage.Sequence
		}
		isRetry = true
		return expectedSequence, s.publishIfLastSequence(ctx, subject, data, expectedSequence)
	})
}

func (s *Store) publishIfLastSequence(ctx context.Context, subject string, data []byte, expectedSequence uint64) error {
	_, err := s.publish(ctx, &nats.Msg{Subject: subject, Data: data, Header: nats.Header{
		jetstream.ExpectedLastSubjSeqHeader: {strconv.FormatUint(expectedSequence, 10)},
	}})
	return err
}

// replaceMessage runs natsutil.RetryCompareAndSet for a subject of a blob stream. It fails with a *wire.Error, or with
// natsutil.ErrUnreadable after reporting the loss.
func (s *Store) replaceMessage(ctx context.Context, shard streamShard, subject string, tryWrite func() (uint64, error)) error {
	err := natsutil.RetryCompareAndSet(ctx, tryWrite)
	if errors.Is(err, natsutil.ErrUnreadable) {
		if message, err := s.readFromLeader(ctx, shard.blobStream, getRequest{LastBySubject: subject}); s.IsReplicated() && (err != nil || message.Sequence != 0) {
			return wire.Errorf(wire.CodeUnavailable, "write to %s: a replica still lags behind its leader", shard.blobStream)
		}
		token := extractToken(subject)
		if token == metadataToken || token == poolToken {
			token = ""
		}
		s.reportUnreadable(ctx, shard.blobStream, token, subject)
		return err
	}
	if _, isClassified := errors.AsType[*wire.Error](err); err == nil || isClassified {
		return err
	}
	return classifyError("write to "+shard.blobStream, err)
}

// reportUnreadableKey reports a loss if err, from a write to the bucket, is natsutil.ErrUnreadable. With replicas it
// reports nothing, because a worker has no permission to confirm the loss with the bucket's leader.
func (s *Store) reportUnreadableKey(ctx context.Context, token subjects.Token, key string, err error) {
	if errors.Is(err, natsutil.ErrUnreadable) && !s.IsReplicated() {
		s.reportUnreadable(ctx, stateStream, token, "the key "+key)
	}
}

// reportUnreadable reports a LostFile loss for a message that the server cannot read. description is a hash input of
// the stored loss ID.
func (s *Store) reportUnreadable(ctx context.Context, streamName string, token subjects.Token, description string) {
	s.reportLoss(ctx, Loss{
		ID: computeLossID(LostFile, token, streamName, description), Kind: LostFile, DetectedBy: "server", Session: token, Stream: streamName,
		Detail: "the server holds " + description + " but cannot read it",
	})
}
