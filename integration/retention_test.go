package integration

import (
	"bytes"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/secateur/secateur/internal/bootstrap"
	"github.com/secateur/secateur/internal/rollup"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/testkit/testpool"
	"github.com/secateur/secateur/internal/wire"
)

// findStoredSubjects returns the subjects, in all streams, that contain substring.
func findStoredSubjects(t *testing.T, nc *nats.Conn, substring string) (matchingSubjects []string) {
	t.Helper()
	for streamName := range newJetStream(t, nc).StreamNames(t.Context()).Name() {
		info, err := lookupStream(t, nc, streamName).Info(t.Context(), jetstream.WithSubjectFilter(">"))
		check.NoError(t, err)
		for subject := range info.State.Subjects {
			if strings.Contains(subject, substring) {
				matchingSubjects = append(matchingSubjects, subject)
			}
		}
	}
	return matchingSubjects
}

func TestForget_RemovesSessionFromStreamsAndMemory(t *testing.T) {
	pool := testpool.Start(t, bootstrap.Options{})
	nc := pool.Connect()
	session, retainedSession := newRawSession(t, nc, "gone", 200<<10), newRawSession(t, nc, "kept", 200<<10)
	session.runFirstRound()
	view := retainedSession.runFirstRound()
	session.waitForSnapshot()
	previousAnswer := session.sendTurn()
	session.expectReason(wire.ReasonPage, session.buildFragmentRequests(session.generator.GenerateUserMessage(2 << 20))[0])
	session.history = session.history[:len(session.history)-1]
	if matchingSubjects := findStoredSubjects(t, nc, "gone"); len(matchingSubjects) < 5 {
		t.Fatalf("stored subjects = %v, expected records, events, blobs, a snapshot and fragments", matchingSubjects)
	}

	for _, shouldExist := range []bool{true, false} {
		if didExist, err := openStore(t, nc).Forget(t.Context(), session.token); err != nil || didExist != shouldExist {
			t.Fatalf("Forget() = %t, %v; expected %t, nil", didExist, err, shouldExist)
		}
	}
	if matchingSubjects := findStoredSubjects(t, nc, "gone"); len(matchingSubjects) != 1 || matchingSubjects[0] != store.FormatAuditSubject(0, session.token) {
		t.Errorf("subjects after Forget = %v, expected only the audit subject", matchingSubjects)
	}
	// The session is still in the worker's cache, and the worker must not answer from the cached state.
	peekRequest := session.buildRequest(len(session.history))
	peekRequest.IsPeek = true
	session.expectRejection(wire.CodeBaseMismatch, peekRequest)
	if answer := session.expectReason(wire.ReasonNoClock, session.buildRequest(0)); answer.Epoch <= previousAnswer.Epoch || len(answer.Edits) >= len(previousAnswer.Edits) {
		t.Errorf("got epoch %d after epoch %d, with %d edits; expected a later epoch and fewer edits", answer.Epoch, previousAnswer.Epoch, len(answer.Edits))
	}
	retainedSession.expectWarmView(view)
}

func TestRetention_IdleSessionExpiresAndActiveSessionStaysComplete(t *testing.T) {
	const retention = 1500 * time.Millisecond
	pool := testpool.Start(t, bootstrap.Options{Retention: retention})
	pool.RestartWorkers(2)
	nc := pool.Connect()
	idleSession, activeSession := newRawSession(t, nc, "idle", 200<<10), newRawSession(t, nc, "live", 200<<10)
	idleSession.timestampMs, activeSession.timestampMs = wire.MaxSafeInteger/2, 1000 // Request timestamps do not affect retention.
	idleSession.runFirstRound()
	_, err := newJetStream(t, nc).Publish(t.Context(), "secateur.0.blob.idle-orphan.00.0", []byte("its record was never written"))
	check.NoError(t, err)
	view := activeSession.runFirstRound()
	testenv.WaitUntil(t, "the idle session and both audit events have expired", func() bool {
		activeSession.expectWarmView(view)
		time.Sleep(50 * time.Millisecond)
		return len(findStoredSubjects(t, nc, "idle"))+len(findStoredSubjects(t, nc, ".audit.")) == 0
	})
	sessionStore := openStore(t, nc)
	bodies, err := sessionStore.ReadBodies(t.Context(), activeSession.token, []wire.Digest{wire.ComputeDigest(activeSession.history[0])})
	if _, _, rebuildErr := sessionStore.Rebuild(t.Context(), activeSession.token); err != nil || rebuildErr != nil || len(bodies) != 1 {
		t.Errorf("active session lost its oldest data: ReadBodies() error = %v, Rebuild() error = %v", err, rebuildErr)
	}
	if publishedRetention, ok := sessionStore.ReadRetention(t.Context()); !ok || publishedRetention != retention {
		t.Errorf("ReadRetention() = %s, %t; expected %s, true", publishedRetention, ok, retention)
	}
}

func TestFullStream_RejectsWritesAndDropsNothing(t *testing.T) {
	pool := testpool.Start(t, bootstrap.Options{})
	nc := pool.Connect()
	session, coldSession, deletableSession := newRawSession(t, nc, "first", 200<<10), newRawSession(t, nc, "cold", 200<<10), newRawSession(t, nc, "spare", 200<<10)
	view := session.runFirstRound()
	coldSession.expireCache()
	deletableSession.runFirstRound()
	// Aggregate the ledger first. Otherwise the worker may aggregate during the checks below and grow the blob stream.
	check.NoError(t, rollup.Aggregate(t.Context(), openStore(t, nc).LedgerShards()[0]))
	logState, blobState := lookupStream(t, nc, store.FormatLogStreamName(0)).CachedInfo().State, lookupStream(t, nc, store.FormatBlobStreamName(0)).CachedInfo().State
	if _, err := store.Provision(t.Context(), nc, store.Layout{MaxLogBytes: int64(logState.Bytes) - 1}); err == nil {
		t.Fatal("Provision() accepted a MaxLogBytes below the stream's size, expected an error")
	}
	_, err := store.Provision(t.Context(), nc, store.Layout{MaxLogBytes: int64(logState.Bytes) + 20, MaxBlobBytes: int64(blobState.Bytes) + 20})
	check.NoError(t, err)

	session.expectRejection(wire.CodeStorageFull, session.buildRequest(0))
	coldSession.expectRejection(wire.CodeStorageFull, coldSession.buildRequest(0))
	newSession := newRawSession(t, nc, "new", 200<<10)
	newSession.expectRejection(wire.CodeStorageFull, newSession.buildRequest(0))
	if currentState := lookupStream(t, nc, store.FormatLogStreamName(0)).CachedInfo().State; currentState.Msgs != logState.Msgs || currentState.FirstSeq != 1 {
		t.Errorf("log stream went from %d to %d messages with first sequence %d, expected no change and first sequence 1", logState.Msgs, currentState.Msgs, currentState.FirstSeq)
	}
	if currentState := lookupStream(t, nc, store.FormatBlobStreamName(0)).CachedInfo().State; currentState.Msgs != blobState.Msgs || currentState.FirstSeq != 1 {
		t.Errorf("blob stream went from %d to %d messages with first sequence %d, expected no change and first sequence 1", blobState.Msgs, currentState.Msgs, currentState.FirstSeq)
	}

	// Forget must succeed although the stream has no space for a tombstone.
	_, err = openStore(t, nc).Forget(t.Context(), deletableSession.token)
	check.NoError(t, err)
	session.expectWarmView(view)
}

func TestStoreBodies_DisabledWritesNoContentToDisk(t *testing.T) {
	const secret = "the-vault-code-is-1234"
	isSecretOnDisk := func(args ...string) (found bool) {
		dataDir := t.TempDir()
		worker, url := startEmbeddedWorker(t, dataDir, args...)
		session := newRawSession(t, connectNATS(t, url), "private", 200<<10)
		session.history = append(session.history,
			[]byte(`{"role":"assistant","content":[{"type":"toolCall","id":"c","name":"read","arguments":{"path":"`+secret+`"}}]}`),
			[]byte(`{"role":"toolResult","toolCallId":"c","toolName":"read","content":[{"type":"text","text":"`+strings.Repeat(secret, 900)+`"}]}`))
		session.history = append(session.history, session.generator.GenerateHistory(50<<10)...)
		view := session.runFirstRound()
		session.uploadMessage([]byte(`{"role":"user","content":"` + strings.Repeat(secret, 50_000) + `"}`))
		runReplayer(t, url, 0, "--verify")
		worker.Stop()

		worker, url = startEmbeddedWorker(t, dataDir, args...)
		session.nc = connectNATS(t, url)
		session.expectWarmView(view)
		worker.Stop()
		check.NoError(t, filepath.WalkDir(dataDir, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && !entry.IsDir() {
				var data []byte
				data, err = os.ReadFile(path)
				found = found || bytes.Contains(data, []byte(secret))
			}
			return err
		}))
		return found
	}
	if !isSecretOnDisk() {
		t.Error("secret not found on disk with bodies stored, expected the search to find it")
	}
	if isSecretOnDisk("--store-bodies=false") {
		t.Error("secret found on disk with --store-bodies=false")
	}
}
