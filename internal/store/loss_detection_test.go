package store

import (
	"sync"
	"testing"
	"time"

	"github.com/secateur/secateur/internal/engine"
	"github.com/secateur/secateur/internal/synthetic"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/wire"
)

func watchLosses(stores ...*Store) (listLossKinds func() []LossKind) {
	var mu sync.Mutex
	var kinds []LossKind
	for _, store := range stores {
		store.WatchLosses(LossWatcher{Report: func(loss Loss, _ error) {
			mu.Lock()
			defer mu.Unlock()
			kinds = append(kinds, loss.Kind)
		}})
	}
	return func() []LossKind {
		mu.Lock()
		defer mu.Unlock()
		return kinds
	}
}

func TestLossDetection_RequiresLeaderConfirmation(t *testing.T) {
	stores, ctx, session, history := newCluster(t), t.Context(), NewSession("a"), synthetic.GenerateSession(1, 300<<10)
	listLossKinds := watchLosses(stores...)
	check.NoError(t, stores[0].Append(ctx, session, computeStep(session, history)))
	earlySession := *session
	for range 2 {
		check.NoError(t, stores[0].Append(ctx, session, computeStep(session, history)))
	}
	epoch, revision := session.State.Epoch(), session.State.Revision()

	// Simulate the sessions that a lagging replica and a replica with a gap would produce.
	for _, store := range stores {
		laggingSession, damagedSession := earlySession, NewSession("a")
		laggingSession.bodyLocations = nil
		check.NoError(t, store.VerifyGatewayRevision(ctx, &laggingSession, epoch, revision))
		check.NoError(t, store.detectLoss(ctx, NewSession("a"), session.newObservation("snapshot")))
		check.NoError(t, store.confirmDamage(ctx, damagedSession, newDamagedError(2, "is missing")))
		check.NoError(t, store.CheckBodies(ctx, damagedSession))
		if laggingSession.Position != session.Position || damagedSession.Position != session.Position {
			t.Errorf("positions = %+v and %+v, expected %+v", laggingSession.Position, damagedSession.Position, session.Position)
		}
	}
	check.Equal(t, "losses", listLossKinds(), nil)

	check.NoError(t, check.Must(stores[0].lookupStream(ctx, FormatLogStreamName(0))).DeleteMsg(ctx, session.Sequence))
	check.NoError(t, stores[1].VerifyGatewayRevision(ctx, NewSession("a"), epoch, revision))
	check.Equal(t, "losses", listLossKinds(), []LossKind{LostRecords})
}

func TestForget_BodiesAreNeitherReportedNorRepaired(t *testing.T) {
	store, ctx, session, history := newStore(t, ""), t.Context(), NewSession("a"), synthetic.GenerateSession(1, 600<<10)
	listLossKinds := watchLosses(store)
	check.NoError(t, store.Append(ctx, session, computeStep(session, history)))
	check.Must(store.commitEnvelope(ctx, "a", &logEnvelope{PreviousSequence: session.Sequence}, nil))
	check.NoError(t, store.purge(ctx, FormatBlobStreamName(0), store.shards[0].formatBlobSubject("a", ">")))
	check.NoError(t, store.CheckBodies(ctx, session))
	check.Equal(t, "losses", listLossKinds(), nil)

	session.lastBodyCheck.lostDigests = map[wire.Digest]bool{wire.ComputeDigest(history[0]): true}
	check.Equal(t, "repaired bodies", check.Must(store.RepairBodies(ctx, session, history[:1], false)), 0)
	check.Equal(t, "blobs", len(check.Must(store.countBySubject(ctx, FormatBlobStreamName(0), store.shards[0].formatBlobSubject("a", ">")))), 0)
}

func TestExpire_SupersedesOldForgetMetadata(t *testing.T) {
	store, ctx := newStore(t, ""), t.Context()
	check.Must(store.Forget(ctx, "a"))
	epoch, _, err := store.readMetadata(ctx, store.shards[0], formatForgottenEpochKey("a"))
	check.NoError(t, err)
	check.Must(store.Expire(ctx, 1))
	metadataCounts := check.Must(store.countBySubject(ctx, FormatBlobStreamName(0), store.shards[0].formatBlobSubject(metadataToken, "*"+forgottenSuffix)))
	if epoch == 0 || len(metadataCounts) != 0 || !check.Must(store.isExplainedByRemoval(ctx, NewSession("a"), observation{epoch: epoch})) {
		t.Errorf("forgotten epoch = %d, metadata = %v, expected a non-zero epoch covered by expiry and no metadata", epoch, metadataCounts)
	}
}

// computeStepNow is like computeStep, but uses the real time, because expiry compares epochs with the server's clock.
func computeStepNow(session *Session, history [][]byte) *engine.Step {
	return new(check.Must(new(engine.Engine).DecideRequest(session.State, &wire.Request{Messages: history}, 0, time.Now().UnixMilli()-1)))
}

func TestSaveSnapshot_DetectsLossAndKeepsStoredSnapshot(t *testing.T) {
	for name, expected := range map[string][]LossKind{"lost": {LostRecords}, "forgotten": nil, "expired": nil} {
		store, ctx, session, history := newStore(t, ""), t.Context(), NewSession("a"), synthetic.GenerateSession(1, 10<<10)
		listLossKinds := watchLosses(store)
		check.NoError(t, store.Append(ctx, session, computeStepNow(session, history)))
		check.NoError(t, store.SaveSnapshot(ctx, session.TakeSnapshot()))
		check.NoError(t, store.Append(ctx, session, computeStepNow(session, history)))
		switch name {
		case "lost":
			check.NoError(t, store.purge(ctx, FormatLogStreamName(0), store.shards[0].formatLogSubject("a")))
		case "forgotten":
			check.Must(store.Forget(ctx, "a"))
		case "expired":
			check.Must(store.Expire(ctx, 1))
		}
		check.NoError(t, store.SaveSnapshot(ctx, session.TakeSnapshot()))
		check.Equal(t, name+": losses", listLossKinds(), expected)
		check.Equal(t, name+": snapshot exists", check.Must(store.snapshots.Get(ctx, "a")).Revision != 0, name == "lost")
	}
}

func TestLoad_RecentSnapshotRevealsLossOfOldSession(t *testing.T) {
	for cutoffOffset, expected := range map[time.Duration][]LossKind{-time.Millisecond: {LostRecords}, 0: nil} {
		store, ctx, session := newStore(t, ""), t.Context(), NewSession("a")
		listLossKinds := watchLosses(store)
		check.NoError(t, store.Append(ctx, session, computeStepNow(session, synthetic.GenerateSession(1, 10<<10))))
		check.NoError(t, store.SaveSnapshot(ctx, session.TakeSnapshot()))
		expiredEpoch := check.Must(store.snapshots.Get(ctx, "a")).WrittenAt.Add(cutoffOffset).UnixMilli()
		check.Equal(t, "session epoch is at or before the cutoff", session.State.Epoch() <= expiredEpoch, true)
		check.Must(store.raiseMetadata(ctx, store.shards[0], expiredEpochKey, expiredEpoch))
		check.NoError(t, store.purge(ctx, FormatLogStreamName(0), store.shards[0].formatLogSubject("a")))
		check.Must(store.Load(ctx, "a"))
		check.Equal(t, "losses", listLossKinds(), expected)
	}
}

func TestInspectBlobs_ClearsGenerationWithoutLossRecord(t *testing.T) {
	store, ctx, session := newStore(t, ""), t.Context(), NewSession("a")
	watchLosses(store)
	check.NoError(t, store.Append(ctx, session, computeStep(session, synthetic.GenerateSession(1, 600<<10))))
	check.NoError(t, store.purge(ctx, FormatBlobStreamName(0), store.shards[0].formatBlobSubject("a", ">")))
	check.NoError(t, store.CheckBodies(ctx, session))
	check.NoError(t, store.InspectBlobs(ctx))
	check.Equal(t, "verifyGeneration with a loss record", store.verifyGeneration.Load(), 1)
	check.Must(store.Forget(ctx, "a"))
	check.NoError(t, store.InspectBlobs(ctx))
	check.Equal(t, "verifyGeneration without a loss record", store.verifyGeneration.Load(), 0)
}

// A removal purges blobs up to a sequence, so a new session's blobs must get later sequences.
func TestPutBlobMessage_RewriteGetsNewSequence(t *testing.T) {
	for _, store := range []*Store{newStore(t, ""), newCluster(t)[0]} {
		listLossKinds, shard := watchLosses(store), store.shards[0]
		var wg sync.WaitGroup
		for range 4 {
			wg.Go(func() {
				if err := store.putBlobMessage(t.Context(), shard, shard.formatBlobSubject("a", "x.0"), []byte("x")); err != nil {
					t.Error(err)
				}
			})
		}
		wg.Wait()
		check.Equal(t, "sequence", check.Must(store.readLatestMessage(t.Context(), shard, shard.formatBlobSubject("a", "x.0"))).Sequence, 4)
		check.Equal(t, "losses", listLossKinds(), nil)
	}
}
