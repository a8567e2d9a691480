package store

import (
	"bytes"
	"context"
	"errors"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/secateur/secateur/internal/engine"
	"github.com/secateur/secateur/internal/natsutil"
	"github.com/secateur/secateur/internal/synthetic"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/kv"
	"github.com/secateur/secateur/subjects"
)

func countStoredBytes(t *testing.T, store *Store) uint64 {
	return check.Must(store.requireStreamInfo(t.Context(), FormatLogStreamName(0))).State.Bytes + check.Must(store.requireStreamInfo(t.Context(), FormatBlobStreamName(0))).State.Bytes
}

func TestAppend_StoresEachBodyOnce(t *testing.T) {
	store, ctx, history := newStore(t, ""), t.Context(), synthetic.GenerateSession(1, 600<<10)
	session := NewSession("a")
	check.NoError(t, store.Append(ctx, session, computeStep(session, slices.Concat(history, history))))
	initialBytes := countStoredBytes(t, store)
	if historyBytes := uint64(len(bytes.Join(history, nil))); initialBytes > historyBytes*12/10 {
		t.Errorf("stored bytes = %d for a %d-byte history sent twice, expected at most 120%% of the history", initialBytes, historyBytes)
	}
	check.NoError(t, store.Append(ctx, session, new(new(engine.Engine).DecideReset(session.State, synthetic.StartTimeMs))))
	check.NoError(t, store.SaveSnapshot(ctx, session.TakeSnapshot()))
	session = check.Must(store.Load(ctx, "a"))
	check.NoError(t, store.Append(ctx, session, computeStep(session, history[1:])))
	if addedBytes := countStoredBytes(t, store) - initialBytes; addedBytes > initialBytes/10 {
		t.Errorf("resending after a reset and a reload stored %d more bytes, expected at most 10%% growth", addedBytes)
	}
	bodies := check.Must(store.ReadBodies(ctx, "a", append(session.State.ListDigests(), 42)))
	for _, message := range history[1:] {
		if !bytes.Equal(bodies[wire.ComputeDigest(message)], message) {
			t.Fatal("stored body differs from the original message")
		}
	}
	if _, found := bodies[42]; found {
		t.Error("ReadBodies returned a body for digest 42, expected none")
	}
}

func TestLoad_ReadsMultiPageLog(t *testing.T) {
	store, ctx, session, generator := newStore(t, ""), t.Context(), NewSession("a"), synthetic.New(1)
	for i := range 2*maxPageMessages + 40 {
		messageBytes := 10
		if i < 40 {
			messageBytes = 60 << 10
		}
		check.NoError(t, store.Append(ctx, session, computeStep(session, [][]byte{generator.GenerateUserMessage(messageBytes)})))
	}
	if loadedSession := check.Must(store.Load(ctx, "a")); loadedSession.Position != session.Position || !bytes.Equal(check.Must(loadedSession.encode()), check.Must(session.encode())) {
		t.Errorf("loaded session at %+v, expected the position and encoding of the written session at %+v", loadedSession.Position, session.Position)
	}
}

func TestSaveSnapshot_KeepsLatestAndDeletesUnusedBlobs(t *testing.T) {
	store, ctx, generator := newStore(t, "max_payload: 16KB"), t.Context(), synthetic.New(1)
	session := NewSession("a")
	var history [][]byte
	var snapshots []*Snapshot
	for range 3 {
		for range 200 {
			history = append(history, generator.GenerateTurn()...)
		}
		check.NoError(t, store.Append(ctx, session, computeStep(session, history)))
		snapshots = append(snapshots, session.TakeSnapshot())
	}
	countBlobs := func() int {
		return len(check.Must(store.countBySubject(ctx, FormatBlobStreamName(0), store.shards[0].formatBlobSubject("a", "*.0"))))
	}
	initialBlobCount := countBlobs()
	for _, i := range []int{0, 2, 1, 2} {
		check.NoError(t, store.SaveSnapshot(ctx, snapshots[i]))
		if countBlobs() != initialBlobCount+1 {
			t.Fatalf("after saving snapshot %d: snapshot blob count = %d, expected 1", i, countBlobs()-initialBlobCount)
		}
	}
	if loadedSession := check.Must(store.Load(ctx, "a")); loadedSession.ReplayedCount != 0 || loadedSession.Position != session.Position {
		t.Errorf("Load replayed %d records to reach %+v, expected 0 records and the last position", loadedSession.ReplayedCount, loadedSession.Position)
	}

	check.Must(store.Forget(ctx, "a"))
	check.NoError(t, store.SaveSnapshot(ctx, snapshots[2]))
	if revision := check.Must(store.snapshots.Get(ctx, "a")).Revision; revision != 0 || countBlobs() != 0 {
		t.Errorf("SaveSnapshot after Forget: revision = %d, blob count = %d, expected 0 and 0", revision, countBlobs())
	}
}

func TestRemoveSession_ConflictsWithLaterWrite(t *testing.T) {
	store, ctx, session, history := newStore(t, ""), t.Context(), NewSession("a"), synthetic.GenerateSession(1, 100<<10)
	check.NoError(t, store.Append(ctx, session, computeStep(session, history)))
	staleSequence := session.Sequence
	check.NoError(t, store.Append(ctx, session, computeStep(session, history)))
	if err := store.removeSession(ctx, "a", staleSequence); !errors.Is(err, ErrConflict) {
		t.Fatalf("removeSession error = %v, expected ErrConflict", err)
	}
	if check.Must(store.Load(ctx, "a")).Number != 2 || len(check.Must(store.ReadBodies(ctx, "a", session.State.ListDigests()))) != len(history) {
		t.Error("records or bodies are missing after the failed removal, expected 2 records and all bodies")
	}
}

func TestForget_SessionRestartsAfterInterruption(t *testing.T) {
	store, ctx, session, history := newStore(t, ""), t.Context(), NewSession("a"), synthetic.GenerateSession(1, 10<<10)
	check.NoError(t, store.Append(ctx, session, computeStep(session, history)))
	check.NoError(t, store.SaveSnapshot(ctx, session.TakeSnapshot()))
	tombstone := check.Must(store.commitEnvelope(ctx, "a", &logEnvelope{PreviousSequence: session.Sequence}, nil))
	if err := store.Append(ctx, session, computeStep(session, history)); !errors.Is(err, ErrConflict) {
		t.Fatalf("Append after a tombstone: error = %v, expected ErrConflict", err)
	}
	check.NoError(t, store.CatchUp(ctx, session))
	if session.Number != 0 || session.State.Len() != 0 {
		t.Fatal("session is not empty after CatchUp past its tombstone")
	}
	check.NoError(t, store.Append(ctx, session, computeStep(session, history[:1])))
	for range 2 {
		if loadedSession := check.Must(store.Load(ctx, "a")); loadedSession.Position != session.Position || loadedSession.State.Len() != 1 {
			t.Errorf("loaded session at %+v with %d messages, expected the last position and 1 message", loadedSession.Position, loadedSession.State.Len())
		}
		check.NoError(t, store.purgeThrough(ctx, FormatLogStreamName(0), FormatLogSubject(0, "a"), tombstone.Sequence))
	}
	if len(check.Must(store.ReadBodies(ctx, "a", session.State.ListDigests()))) != 1 {
		t.Error("ReadBodies after the restart did not return the expected 1 body")
	}
}

// Writers on three servers read from lagging replicas while the session is repeatedly forgotten.
func TestCluster_ConcurrentAppendAndForgetCauseNoLoss(t *testing.T) {
	stores, ctx := newCluster(t), t.Context()
	listLossKinds := watchLosses(stores...)
	defer func() { check.Equal(t, "losses", listLossKinds(), nil) }()
	appendWithRetry := func(store *Store, session *Session, message []byte) error {
		for attempt := 0; ; attempt++ {
			step := computeStep(session, [][]byte{message})
			step.Events = make([]wire.Event, session.Number%2)
			if err := store.Append(ctx, session, step); !errors.Is(err, ErrConflict) {
				return errors.Join(err, store.SaveSnapshot(ctx, session.TakeSnapshot()))
			}
			if err := errors.Join(natsutil.SleepWithBackoff(ctx, attempt), store.CatchUp(ctx, session)); err != nil {
				return err
			}
		}
	}
	const writeCount = 40
	for token, shouldForget := range map[subjects.Token]bool{"kept": false, "forgotten": true} {
		var wg sync.WaitGroup
		for storeIndex, store := range stores {
			wg.Go(func() {
				session, generator := NewSession(token), synthetic.New(uint64(storeIndex))
				for i := range writeCount {
					err := appendWithRetry(store, session, generator.GenerateUserMessage(100))
					if err == nil && shouldForget && i%10 == storeIndex {
						_, err = store.Forget(ctx, token)
					}
					if err != nil {
						t.Error(err)
						return
					}
				}
			})
		}
		wg.Wait()
		finalSession := NewSession(token)
		check.NoError(t, appendWithRetry(stores[0], finalSession, synthetic.New(9).GenerateUserMessage(1)))
		session, status, err := stores[1].Rebuild(ctx, token)
		if err != nil || status == SnapshotWrong || !shouldForget && finalSession.Number != 3*writeCount+1 {
			t.Errorf("Rebuild(%s) = %+v, %q, %v, expected no error, a valid snapshot and no missing records", token, session, status, err)
		}
	}
	if eventCount := check.Must(stores[0].countBySubject(ctx, FormatLogStreamName(0), FormatAuditSubject(0, "kept")))[FormatAuditSubject(0, "kept")]; eventCount != 3*writeCount/2 {
		t.Errorf("audit event count = %d, expected %d", eventCount, 3*writeCount/2)
	}
}

func TestProvision_UpdatesLayoutAndRejectsReshardingWithData(t *testing.T) {
	nc, ctx := connectToNewServer(t, ""), t.Context()
	if _, err := Open(ctx, nc); !errors.Is(err, ErrNotProvisioned) {
		t.Errorf("Open before Provision: error = %v, expected ErrNotProvisioned", err)
	}
	check.Must(Provision(ctx, nc, Layout{ShardCount: 4, MaxLogBytes: 1 << 20}))
	expected := Layout{ReplicaCount: 1, ShardCount: 2, MaxLogBytes: 1 << 20, MaxBlobBytes: -1, MaxStateBytes: -1, MaxFragmentBytes: defaultFragmentBytes}
	if actual := check.Must(Provision(ctx, nc, Layout{ShardCount: 2})); actual != expected {
		t.Errorf("Provision layout = %+v, expected %+v", actual, expected)
	}
	store, session := check.Must(Ensure(ctx, nc, Layout{})), NewSession("a")
	if check.Must(fetchStreamInfo(ctx, store.js, FormatLogStreamName(2))) != nil {
		t.Error("log stream 2 exists after lowering the shard count to 2, expected its deletion")
	}
	check.NoError(t, store.Append(ctx, session, computeStep(session, synthetic.GenerateSession(1, 1))))
	if _, err := Provision(ctx, nc, Layout{ShardCount: 3}); err == nil || !strings.Contains(err.Error(), "holds data") {
		t.Errorf("Provision with a new shard count: error = %v, expected one containing \"holds data\"", err)
	}
	if actual := check.Must(Provision(ctx, nc, Layout{MaxLogBytes: -1})); actual.ShardCount != 2 || actual.MaxLogBytes != -1 {
		t.Errorf("Provision layout = %+v, expected ShardCount 2 and MaxLogBytes -1", actual)
	}
}

func TestLocationSet_MatchesReferenceMap(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var locations locationSet
	expected := map[wire.Digest]BodyLocation{}
	for sequence := range uint64(300) {
		bodies := make([]bodyEntry, random.IntN(12))
		for i := range bodies {
			bodies[i].Digest = wire.Digest(random.IntN(1500))
			if _, found := expected[bodies[i].Digest]; !found {
				expected[bodies[i].Digest] = BodyLocation{Digest: bodies[i].Digest, Sequence: sequence}
			}
		}
		if locations.addBodies(bodies, sequence); !slices.Equal(locations, slices.SortedFunc(maps.Values(expected), compareDigests)) {
			t.Fatalf("after addBodies(%v): set = %v, expected the reference map's sorted values", bodies, locations)
		}
	}
}

func FuzzEnvelope(f *testing.F) {
	body := synthetic.New(1).GenerateUserMessage(20)
	record := check.Must(computeStep(NewSession("a"), [][]byte{body}).Record.MarshalBinary())
	f.Add(check.Must((&logEnvelope{
		Number: 1, Record: payload{Data: record},
		Bodies: []bodyEntry{{Digest: wire.ComputeDigest(body), Size: len(body)}}, Contents: &payload{Data: body},
	}).encode()))
	f.Add(check.Must((&logEnvelope{PreviousSequence: 7}).encode()))
	f.Fuzz(func(t *testing.T, data []byte) {
		envelope, err := decodeEnvelope(data)
		if err != nil || envelope.Record.Blob != nil || envelope.Contents != nil && envelope.Contents.Blob != nil {
			return
		}
		if _, err := decodeEnvelope(check.Must(envelope.encode())); err != nil {
			t.Fatalf("decode re-encoded envelope: %v", err)
		}
		var store Store // inline payloads need no server
		if err := store.applyRecord(context.Background(), NewSession("a"), storedMessage{Data: data}, envelope); err != nil && !HasCode(err, wire.CodeDamaged) {
			t.Fatal(err)
		}
		pendingDigests := map[wire.Digest]bool{wire.ComputeDigest(body): true}
		check.NoError(t, store.collectBodies(context.Background(), "a", envelope, pendingDigests, map[wire.Digest][]byte{}))
	})
}

func FuzzSnapshot(f *testing.F) {
	session := NewSession("a")
	session.State, session.bodyLocations = computeStep(session, synthetic.New(1).GenerateTurn()).NextState, locationSet{{Digest: 1, Sequence: 3}, {Digest: 2}}
	f.Add(check.Must(session.encode()), 2)
	f.Fuzz(func(t *testing.T, contents []byte, bodyCount int) {
		decodedSession, roundTripSession := NewSession("a"), NewSession("a")
		extractSnapshotBlob(kv.Snapshot{State: contents})
		if decodedSession.decode(contents, bodyCount, bodyCount%2 == 0) != nil {
			return
		}
		check.NoError(t, roundTripSession.decode(check.Must(decodedSession.encode()), bodyCount, true))
		if !bytes.Equal(check.Must(decodedSession.encode()), check.Must(roundTripSession.encode())) {
			t.Fatal("session encoding changed after a decode and encode round trip")
		}
	})
}
