package natsutil

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

// ErrUnreadable reports a subject that reads as empty but rejects every write that expects an empty subject.
var ErrUnreadable = errors.New("compare-and-set: the subject holds an earlier message that the server cannot read")

// JetStream API error codes for a write whose expected-sequence condition failed.
const (
	CodeWrongSequence = 10071
	CodeWriteInFlight = 10164
)

// maxUnexplainedRejections bounds the consecutive identical rejections of a write to a subject that reads as empty. The
// retries take about 0.2 s, which lets a lagging replica catch up.
const maxUnexplainedRejections = 12

// RetryCompareAndSet calls tryWrite, with backoff, until tryWrite returns anything but a write conflict. tryWrite reads
// the subject, writes on the condition that its last sequence is unchanged, and returns that sequence (0 for an empty
// subject) with the write's error.
//
// Conflicts with concurrent writers are retried until ctx ends. If the subject keeps reading as empty while the server
// rejects the write with the same description, RetryCompareAndSet returns ErrUnreadable.
func RetryCompareAndSet(ctx context.Context, tryWrite func() (expectedSequence uint64, err error)) error {
	var lastDescription string
	for attempt, unexplainedCount := 0, 0; unexplainedCount < maxUnexplainedRejections; attempt++ {
		if err := SleepWithBackoff(ctx, attempt); err != nil {
			return err
		}
		expectedSequence, err := tryWrite()
		rejection, isAPIError := errors.AsType[*jetstream.APIError](err)
		isConflict := isAPIError && (rejection.ErrorCode == CodeWrongSequence || rejection.ErrorCode == CodeWriteInFlight)
		if !isConflict {
			return err
		}
		// Description names the conflicting message, so a changed Description implies a concurrent writer.
		isRace := expectedSequence != 0 || rejection.ErrorCode == CodeWriteInFlight || rejection.Description != lastDescription
		if unexplainedCount++; isRace {
			unexplainedCount, lastDescription = 0, rejection.Description
		}
	}
	return ErrUnreadable
}

// SleepWithBackoff sleeps before a retry and returns ctx.Err(). Attempt 0 has no delay. Later attempts sleep for a random
// duration whose upper bound doubles from 1 ms to 64 ms.
func SleepWithBackoff(ctx context.Context, attempt int) error {
	const maxDoublings = 6 // caps the delay at 64 ms
	if attempt > 0 {
		select {
		case <-time.After(rand.N(time.Millisecond << min(attempt-1, maxDoublings))):
		case <-ctx.Done():
		}
	}
	return ctx.Err()
}
