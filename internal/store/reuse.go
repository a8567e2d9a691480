package store

import (
	"context"
	"fmt"

	"github.com/zeebo/xxh3"

	"github.com/secateur/secateur/subjects"
)

// A server that has lost the end of a file reuses its sequences. The sequence that a write expects may then belong to a
// different record, and the compare-and-set would wrongly succeed. verifyLastRecord prevents such a write after a
// reconnect, and replayWithScanner detects one that was stored.

// readConnectionID returns the 1-based index of the current NATS connection. A server drops records only at startup,
// and a restart closes its connections.
func (s *Store) readConnectionID() uint64 { return s.nc.Stats().Reconnects + 1 }

// verifyLastRecord fails with ErrConflict if the log has lost the session's last record. It reads the log once per
// session and connection.
func (s *Store) verifyLastRecord(ctx context.Context, session *Session, connectionID uint64) error {
	if session.Sequence != 0 && session.verifiedConnectionID != connectionID {
		if hasRecord, err := s.containsRecord(ctx, session.Token, session.Position); err != nil {
			return err
		} else if !hasRecord {
			return ErrConflict
		}
	}
	session.verifiedConnectionID = connectionID
	return nil
}

// resetAtOrphan treats an orphan record as a tombstone. An orphan record was computed from a lost state and stored
// regardless, for example because the restarted server was not the one that the worker was connected to.
func (s *Session) resetAtOrphan(orphan storedMessage) {
	s.reset()
	s.Position = Position{Sequence: orphan.Sequence, checksum: xxh3.Hash(orphan.Data)}
}

func (s *Store) reportOrphanRecord(ctx context.Context, token subjects.Token, sequence uint64) {
	s.reportLoss(ctx, Loss{
		// "stray" is a hash input of the stored loss ID, and must not change.
		ID: computeLossID(LostRecords, token, "stray", sequence), Kind: LostRecords, DetectedBy: "record", Session: token, Stream: s.selectShard(token).logStream,
		Detail: fmt.Sprintf("the record at stream sequence %d continues one that the log lacks, so the session begins again", sequence),
	})
}
