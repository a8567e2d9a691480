package store

import (
	"cmp"
	"context"
	"fmt"

	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

const lossRecordSuffix = ".loss"

// lossRecord is the stored form of a Loss.
type lossRecord struct {
	Loss `json:",embed"`
	// AcknowledgedCount is the number of lost bodies that the operator has acknowledged. It is stored because the log
	// records still reference those bodies, so every check detects them again.
	AcknowledgedCount int `json:"acknowledged,omitzero"`
}

func (s *Store) locateLossRecord(loss Loss) (streamShard, string) {
	token := cmp.Or(loss.Session, poolToken)
	shard := s.selectShard(token)
	return shard, shard.formatBlobSubject(token, loss.ID+lossRecordSuffix)
}

func (s *Store) putLossRecord(ctx context.Context, record lossRecord) error {
	data, err := wire.JSON.Marshal(&record)
	if err != nil {
		return err
	}
	shard, subject := s.locateLossRecord(record.Loss)
	return s.putBlobMessage(ctx, shard, subject, data)
}

// ScanLosses calls visit for each stored, unacknowledged loss of the session. token may be subjects.AnySession.
func (s *Store) ScanLosses(ctx context.Context, token subjects.Token, visit func(Loss)) error {
	for _, shard := range s.shards {
		for message, err := range s.scanSubject(ctx, shard.blobStream, shard.formatBlobSubject(token, "*"+lossRecordSuffix), 1) {
			if err != nil {
				return err
			}
			var record lossRecord
			if err := wire.JSON.Unmarshal(message.Data, &record); err != nil {
				return fmt.Errorf("decode loss record at sequence %d of %s: %w", message.Sequence, shard.blobStream, err)
			}
			if record.AcknowledgedCount == 0 {
				visit(record.Loss)
			}
		}
	}
	return nil
}

// AcknowledgeLoss stops further reports of loss. A LostBodies loss must come from a LossWatcher, which supplies
// missingBodyCount; otherwise the next check reports the bodies again.
func (s *Store) AcknowledgeLoss(ctx context.Context, loss Loss) error {
	if shard := s.shards[0]; loss.isInBlobStream() {
		if err := s.purge(ctx, shard.blobStream, shard.formatBlobSubject(metadataToken, verifyGenerationKey)); err != nil {
			return err
		}
	}
	return s.resolveLossRecord(ctx, loss)
}

// resolveLossRecord deletes the record of loss, or marks it acknowledged if bodies are still missing.
func (s *Store) resolveLossRecord(ctx context.Context, loss Loss) error {
	if loss.missingBodyCount > 0 {
		return s.putLossRecord(ctx, lossRecord{loss, loss.missingBodyCount})
	}
	shard, subject := s.locateLossRecord(loss)
	return s.purge(ctx, shard.blobStream, subject)
}

// isLossAcknowledged reports whether the operator has acknowledged at least loss.missingBodyCount lost bodies. It
// returns false if the record cannot be read.
func (s *Store) isLossAcknowledged(ctx context.Context, loss Loss) bool {
	shard, subject := s.locateLossRecord(loss)
	var record lossRecord
	message, err := s.readLatestMessage(ctx, shard, subject)
	return err == nil && wire.JSON.Unmarshal(message.Data, &record) == nil && record.AcknowledgedCount >= loss.missingBodyCount
}
