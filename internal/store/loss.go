package store

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/rs/zerolog"

	"github.com/secateur/secateur/internal/natsutil"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

// LossMessage is the message of every log line that reports a loss. Alerts match it.
const LossMessage = "stored data was lost"

// LossKind is the kind of data that was lost.
type LossKind string

// The kinds of loss.
const (
	// LostRecords means that acknowledged records of a session are missing.
	LostRecords LossKind = "records"
	// LostBodies means that message bodies are missing although their records exist.
	LostBodies LossKind = "bodies"
	// LostBucket means that the snapshot bucket is missing. The replayer rebuilds it.
	LostBucket LossKind = "bucket"
	// LostFile means that a server has dropped or cannot read part of a stream's file.
	LostFile LossKind = "file"
)

// LossKinds lists every LossKind.
var LossKinds = []LossKind{LostRecords, LostBodies, LostBucket, LostFile}

// Loss describes stored data that is missing although neither expiry nor Forget removed it.
type Loss struct {
	// ID is deterministic, so every process that detects the same loss computes the same ID.
	ID   string   `json:"id"`
	Kind LossKind `json:"kind"`
	// DetectedBy is the source that shows the data existed: "snapshot", "record", "gateway", "worker" or "server".
	DetectedBy string `json:"witness"`
	// Session is the session's token, or empty for a pool-wide loss.
	Session subjects.Token `json:"token,omitempty"`
	Stream  string         `json:"stream"`
	Detail  string         `json:"detail"`
	FoundAt time.Time      `json:"foundAt"`

	// missingBodyCount is the number of lost bodies that CheckBodies found. It is not stored, so it is 0 in a decoded
	// lossRecord.
	missingBodyCount int
}

// Log writes the line that reports the loss.
func (l *Loss) Log(logger zerolog.Logger) {
	logger.Error().Str("loss", l.ID).Str("kind", string(l.Kind)).Str("witness", l.DetectedBy).Str("session", string(l.Session)).
		Str("stream", l.Stream).Str("detail", l.Detail).Msg(LossMessage)
}

// LossWatcher is notified once of each loss that a Store detects.
type LossWatcher struct {
	// Report receives the loss and any error from storing its loss record. It may be called concurrently.
	Report func(Loss, error)
	// ReadOnly disables storing loss records.
	ReadOnly bool
}

// maxReportedLossIDs is the capacity of the cache that suppresses duplicate loss reports.
const maxReportedLossIDs = 1 << 14

// WatchLosses enables loss detection, which is off by default, and sends the reports to watcher.
func (s *Store) WatchLosses(watcher LossWatcher) { s.lossWatcher.Store(&watcher) }

// computeLossID hashes kind, token and the identity values that distinguish the loss from others.
func computeLossID(kind LossKind, token subjects.Token, identity ...any) string {
	return wire.ComputeDigest(fmt.Appendln(nil, kind, token, identity)).String()
}

// reportLoss stores a loss record and notifies the LossWatcher, once per loss ID. The record is stored under the
// session's blob subjects, so it is removed with the session.
func (s *Store) reportLoss(ctx context.Context, loss Loss) {
	watcher := s.lossWatcher.Load()
	if watcher == nil {
		return
	}
	if isDuplicate, _ := s.reportedLossIDs.ContainsOrAdd(loss.ID, struct{}{}); isDuplicate {
		return
	}
	loss.FoundAt = time.Now().UTC().Truncate(time.Second)
	var err error
	if !watcher.ReadOnly {
		// The loss may not be detectable again, so the write ignores the request's cancellation.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), leaderReadTimeout)
		defer cancel()
		if err = s.putLossRecord(ctx, lossRecord{Loss: loss}); err == nil && loss.isInBlobStream() {
			err = s.raiseVerifyGeneration(ctx, &loss)
		}
	}
	if errors.Is(err, natsutil.ErrUnreadable) {
		err = nil // replaceMessage has reported the unreadable message as a separate loss
	}
	watcher.Report(loss, err)
}
