package store

import (
	"errors"
	"testing"

	"github.com/secateur/secateur/internal/synthetic"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
)

// reuseSequences recreates the log so that staleSession's last sequence belongs to a different record on the same
// subject: record recordNumber of currentSession.
func reuseSequences(t *testing.T, store *Store, recordNumber int) (staleSession, currentSession *Session) {
	const lastSequence = 3
	ctx, staleSession, currentSession := t.Context(), NewSession("a"), NewSession("a")
	appendRecords := func(session *Session, count int, seed uint64) {
		for range count {
			check.NoError(t, store.Append(ctx, session, computeStep(session, synthetic.GenerateSession(seed, 1<<10))))
		}
	}
	appendRecords(NewSession("b"), 1, 1)
	appendRecords(staleSession, lastSequence-1, 1)
	config := check.Must(store.lookupStream(ctx, FormatLogStreamName(0))).CachedInfo().Config
	check.NoError(t, store.js.DeleteStream(ctx, config.Name))
	check.Must(store.js.CreateStream(ctx, config))
	appendRecords(NewSession("b"), lastSequence-recordNumber, 1)
	appendRecords(currentSession, recordNumber, 2)
	check.Equal(t, "sequence", currentSession.Sequence, staleSession.Sequence)
	return staleSession, currentSession
}

func TestAppend_ReusedSequenceAfterReconnectConflicts(t *testing.T) {
	for recordNumber := 1; recordNumber <= 3; recordNumber++ {
		store, ctx, history := newStore(t, ""), t.Context(), synthetic.GenerateSession(1, 1<<10)
		listLossKinds := watchLosses(store)
		staleSession, currentSession := reuseSequences(t, store, recordNumber)
		check.NoError(t, store.nc.ForceReconnect())
		testenv.WaitUntil(t, "the store is connected again", func() bool { return store.readConnectionID() == 2 && store.nc.IsConnected() })

		if err := store.Append(ctx, staleSession, computeStep(staleSession, history)); !errors.Is(err, ErrConflict) {
			t.Fatalf("Append on a lost state, sequence reused by record %d: error = %v, expected ErrConflict", recordNumber, err)
		}
		check.NoError(t, store.CatchUp(ctx, staleSession))
		check.Equal(t, "position", staleSession.Position == currentSession.Position, true)
		check.Equal(t, "losses", listLossKinds(), []LossKind{LostRecords})

		check.NoError(t, store.Append(ctx, currentSession, computeStep(currentSession, history)))
		initialCount := store.nc.Stats().OutMsgs
		check.NoError(t, store.Append(ctx, currentSession, computeStep(currentSession, history)))
		check.Equal(t, "messages for a later write", store.nc.Stats().OutMsgs-initialCount, 1)
	}
}

func TestLoad_OrphanRecordReportsLossAndResetsSession(t *testing.T) {
	for recordNumber := 1; recordNumber <= 3; recordNumber++ {
		store, ctx, history := newStore(t, ""), t.Context(), synthetic.GenerateSession(1, 1<<10)
		staleSession, currentSession := reuseSequences(t, store, recordNumber)
		for range 3 {
			check.NoError(t, store.Append(ctx, staleSession, computeStep(staleSession, history)))
		}
		listLossKinds := watchLosses(store)
		session := check.Must(store.Load(ctx, "a"))
		check.Equal(t, "records", session.Number, 0)
		check.Equal(t, "losses", listLossKinds(), []LossKind{LostRecords})

		check.NoError(t, store.Append(ctx, session, computeStep(session, history)))
		for _, otherSession := range []*Session{staleSession, currentSession, NewSession("a")} {
			check.NoError(t, store.CatchUp(ctx, otherSession))
			check.Equal(t, "position", otherSession.Position == session.Position, true)
		}
	}
}
