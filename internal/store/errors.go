package store

import (
	"context"
	"errors"
	"strings"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/secateur/secateur/internal/natsutil"
	"github.com/secateur/secateur/internal/wire"
)

// ErrConflict indicates that a write was not stored. The caller may retry after catching up with the other workers'
// writes.
var ErrConflict = errors.New("write conflict: the session was modified concurrently")

// JetStream's error codes.
const (
	codeAccountFull     = 10002
	codeServerFull      = 10023
	codeStorageExceeded = 10047
	codeWrongSequence   = natsutil.CodeWrongSequence
	codeStoreFailed     = 10077
	codeWriteInFlight   = natsutil.CodeWriteInFlight
	codeBatchIncomplete = 10176
	codeTooManyBatches  = 10210
)

// classifyError converts a NATS error from operation into ErrConflict or a *wire.Error.
func classifyError(operation string, err error) error {
	if apiErr, ok := errors.AsType[*jetstream.APIError](err); ok {
		switch code := apiErr.ErrorCode; {
		case code == codeWrongSequence, code == codeWriteInFlight, code == codeBatchIncomplete, code == codeTooManyBatches:
			return ErrConflict
		case code == codeAccountFull, code == codeServerFull, code == codeStorageExceeded,
			code == codeStoreFailed && strings.Contains(apiErr.Description, "maximum"):
			return wire.Errorf(wire.CodeStorageFull, "cannot %s: %s; raise the limit or shorten the retention with `secateur init`, or forget sessions", operation, apiErr.Description)
		}
	}
	switch {
	case errors.Is(err, context.DeadlineExceeded), errors.Is(err, nats.ErrTimeout):
		return wire.Errorf(wire.CodeUnavailable, "cannot %s: the JetStream request timed out", operation)
	case isStreamUnavailable(err):
		return wire.Errorf(wire.CodeUnavailable, "cannot %s: the stream has no leader or does not exist; if the error persists, run `secateur init`", operation)
	}
	return wire.Errorf(wire.CodeUnavailable, "cannot %s: %v", operation, err)
}

func isStreamUnavailable(err error) bool {
	return errors.Is(err, nats.ErrNoResponders) || errors.Is(err, jetstream.ErrNoStreamResponse) || errors.Is(err, jetstream.ErrStreamNotFound)
}

// HasCode reports whether err is a *wire.Error with the given code.
func HasCode(err error, code wire.Code) bool {
	wireErr, ok := errors.AsType[*wire.Error](err)
	return ok && wireErr.Code == code
}

// newDamagedError returns a CodeDamaged error for the record at sequence. The error's text, including cause, is hashed
// into the stored loss ID. A change to the text would make workers of different releases report one loss twice.
func newDamagedError(sequence uint64, cause string) error {
	return wire.Errorf(wire.CodeDamaged, "the session's record at stream sequence %d %s; after `secateur forget` its gateway sends the session again", sequence, cause)
}

func newUpgradeError(description string) error {
	return wire.Errorf(wire.CodeUpgrade, "%s was written by a newer Secateur; upgrade this worker or command, and do not run `secateur forget`: the session is intact", description)
}
