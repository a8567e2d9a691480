package integration

import (
	"strings"
	"testing"

	"github.com/secateur/secateur/internal/bootstrap"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/store/replay"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/testkit/testpool"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/kv"
)

func runReplayer(t *testing.T, url string, expectedExitCode int, args ...string) (report replay.Report) {
	t.Helper()
	stdout, stderr, exitCode := testenv.Run(t, "replayer", append([]string{"--nats-url", url, "--json"}, args...)...)
	if err := wire.JSON.Unmarshal([]byte(stdout), &report); err != nil || exitCode != expectedExitCode {
		t.Fatalf("replayer %v: exit code = %d, expected %d; decode error = %v:\n%s%s", args, exitCode, expectedExitCode, err, stdout, stderr)
	}
	return report
}

func TestReplayer_ViewSurvivesKillAndReplay(t *testing.T) {
	dataDir := t.TempDir()
	worker, url := startEmbeddedWorker(t, dataDir)
	session := newRawSession(t, connectNATS(t, url), "durable", 200<<10)
	restartWorker := func() {
		worker.Kill()
		worker, url = startEmbeddedWorker(t, dataDir)
		session.nc = connectNATS(t, url)
	}
	view := session.runFirstRound()
	restartWorker()
	session.expectWarmView(view)

	check.NoError(t, newJetStream(t, session.nc).DeleteKeyValue(t.Context(), kv.Bucket))
	if report := runReplayer(t, url, 0, "--dry-run"); report.MissingCount != 1 || report.WrittenCount != 0 {
		t.Errorf("dry-run report = %+v, expected 1 missing and 0 written snapshots", report)
	}
	if _, err := newJetStream(t, session.nc).KeyValue(t.Context(), kv.Bucket); err == nil {
		t.Error("replayer --dry-run created the snapshot bucket")
	}
	if report := runReplayer(t, url, 0); report.WrittenCount != 1 || report.RecordCount != 5 {
		t.Errorf("replay report = %+v, expected 1 written snapshot and 5 records", report)
	}
	if report := runReplayer(t, url, 0, "--verify", "--session", "durable"); report.CurrentCount != 1 {
		t.Errorf("verification report = %+v, expected 1 current snapshot", report)
	}
	restartWorker()
	session.expectWarmView(view)

	if _, logOutput, exitCode := testenv.Run(t, "replayer", "--nats-url", url, "--session", "nobody"); exitCode != 1 || !strings.Contains(logOutput, `no session "nobody"`) {
		t.Errorf("replayer --session nobody: exit code = %d, expected 1 and an unknown-session error: %s", exitCode, logOutput)
	}
}

func TestWorker_ServesWithoutSnapshotBucket(t *testing.T) {
	pool := testpool.Start(t, bootstrap.Options{})
	session := newRawSession(t, pool.Connect(), "bucketless", 200<<10)
	view := session.runFirstRound()
	pool.RestartWorkers(1)
	check.NoError(t, newJetStream(t, session.nc).DeleteKeyValue(t.Context(), kv.Bucket))
	session.expectWarmView(view)
	for range 100 {
		session.sendTurn()
	}
	// A new worker recreates the bucket, and writes a snapshot after replaying the long log.
	pool.RestartWorkers(1)
	peekRequest := session.buildRequest(len(session.history))
	peekRequest.IsPeek = true
	session.expectReason(wire.ReasonPeek, peekRequest)
	session.waitForSnapshot()
}

func TestSnapshot_InvalidIsIgnoredAndReplaced(t *testing.T) {
	pool := testpool.Start(t, bootstrap.Options{})
	nc := pool.Connect()
	session, otherSession := newRawSession(t, nc, "own", 200<<10), newRawSession(t, nc, "later", 300<<10)
	view := session.runFirstRound()
	otherSession.runFirstRound()
	pool.RestartWorkers(0)
	bucket, err := newJetStream(t, nc).KeyValue(t.Context(), kv.Bucket)
	check.NoError(t, err)
	otherSnapshot, err := bucket.Get(t.Context(), string(otherSession.token))
	check.NoError(t, err)

	for _, value := range [][]byte{[]byte("no snapshot"), otherSnapshot.Value()} {
		_, err := bucket.Put(t.Context(), string(session.token), value)
		check.NoError(t, err)
		if report := runReplayer(t, pool.URL(), 1, "--verify"); report.WrongCount != 1 || report.Problems[0].Session != "own" {
			t.Errorf("verification report = %+v, expected 1 invalid snapshot, of session \"own\"", report)
		}
		runReplayer(t, pool.URL(), 0)
		runReplayer(t, pool.URL(), 0, "--verify")

		_, err = bucket.Put(t.Context(), string(session.token), value)
		check.NoError(t, err)
		pool.RestartWorkers(1)
		session.expectWarmView(view)
		pool.RestartWorkers(0)
		if report := runReplayer(t, pool.URL(), 0, "--verify"); report.CurrentCount != 2 {
			t.Errorf("verification report after a worker loaded the session = %+v, expected 2 current snapshots", report)
		}
	}
}

func TestDamagedLog_AffectsOnlyItsSession(t *testing.T) {
	pool := testpool.Start(t, bootstrap.Options{})
	nc := pool.Connect()
	gapSession, corruptSession, intactSession := newRawSession(t, nc, "gap", 1), newRawSession(t, nc, "garbled", 200<<10), newRawSession(t, nc, "sound", 200<<10)
	for range 3 {
		gapSession.expectReason(wire.ReasonNoClock, gapSession.buildRequest(0))
	}
	corruptSession.runFirstRound()
	view := intactSession.runFirstRound()
	check.NoError(t, lookupStream(t, nc, store.FormatLogStreamName(0)).DeleteMsg(t.Context(), 2))
	_, err := newJetStream(t, nc).Publish(t.Context(), store.FormatLogSubject(0, corruptSession.token), []byte("no record"))
	check.NoError(t, err)

	corruptSession.expectRejection(wire.CodeDamaged, corruptSession.buildRequest(0))
	pool.RestartWorkers(1)
	if errorText := gapSession.expectRejection(wire.CodeDamaged, gapSession.buildRequest(0)); !strings.Contains(errorText, "secateur forget") {
		t.Errorf("rejection = %q, expected the remedy `secateur forget`", errorText)
	}
	intactSession.expectWarmView(view)
	if report := runReplayer(t, pool.URL(), 1); report.DamagedCount != 2 || report.WrittenCount != 1 || len(report.Problems) != 2 {
		t.Errorf("replay report = %+v, expected 2 damaged sessions, 2 problems and 1 written snapshot", report)
	}
	for _, session := range []*rawSession{gapSession, corruptSession} {
		_, err := openStore(t, nc).Forget(t.Context(), session.token)
		check.NoError(t, err)
		session.expectReason(wire.ReasonNoClock, session.buildRequest(0))
	}
}
