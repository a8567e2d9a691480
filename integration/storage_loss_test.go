package integration

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/secateur/secateur/client"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/kv"
	"github.com/secateur/secateur/subjects"
)

var firstLogStream, firstBlobStream = store.FormatLogStreamName(0), store.FormatBlobStreamName(0)

func TestDataLoss_BitFlipAfterKillIsReportedByEveryDetector(t *testing.T) {
	fixture := startStorageFixture(t)
	intactSession, truncatedSession := fixture.addSession("sound", 200<<10), fixture.addSession("shortened", 1)
	view := intactSession.runFirstRound()
	intactSession.waitForSnapshot()
	truncatedSession.expectReason(wire.ReasonNoClock, truncatedSession.buildRequest(0))
	intactLogBytes := fixture.readBlockSize(firstLogStream)
	lostAnswer := truncatedSession.expectReason(wire.ReasonNoClock, truncatedSession.buildRequest(0))
	snapshotSession, singleRecordSession := fixture.addSession("snapshotted", 200<<10), fixture.addSession("short", 1)
	snapshotSession.runFirstRound()
	snapshotSession.waitForSnapshot()
	singleAnswer := singleRecordSession.expectReason(wire.ReasonNoClock, singleRecordSession.buildRequest(0))
	fixture.worker.Kill()
	fixture.flipBit(firstLogStream, intactLogBytes+60)
	fixture.startWorker()

	fixture.expectWorkerLosses("file server")
	fixture.expectReplayerLosses("file server", "records snapshot snapshotted")
	expectSecateurFailure(t, 1, "was stored and is lost", "export", "--nats-url", fixture.url, "snapshotted")
	intactSession.expectWarmView(view)
	snapshotSession.expectReason(wire.ReasonNoClock, snapshotSession.buildRequest(0))
	for range 2 {
		singleRecordSession.expectRejection(wire.CodeBaseMismatch, singleRecordSession.buildFollowUpRequest(singleAnswer))
	}
	truncatedSession.expectReason(wire.ReasonNoClock, truncatedSession.buildFollowUpRequest(lostAnswer))
	expectedLosses := []string{"file server", "records snapshot snapshotted", "records gateway short", "records gateway shortened"}
	fixture.expectWorkerLosses(expectedLosses...)

	// The state that revealed the losses no longer exists. The loss records must survive a replay and a restart.
	runReplayer(t, fixture.url, 0)
	fixture.worker.Stop()
	fixture.startWorker()
	fixture.expectWorkerLosses()
	fixture.expectReplayerLosses(expectedLosses...)
	runReplayer(t, fixture.url, 0, "--acknowledge")
	fixture.expectReplayerLosses()
}

func TestReplayer_ReplacedSnapshotLeavesLossRecord(t *testing.T) {
	fixture := startStorageFixture(t)
	session := fixture.addSession("s", 200<<10)
	session.expireCache()
	intactLogBytes := fixture.readBlockSize(firstLogStream)
	session.expectReason(wire.ReasonPruned, session.buildRequest(0))
	fixture.worker.Stop()
	fixture.truncateBlock(firstLogStream, intactLogBytes) // Truncate at a record boundary, where the server detects no corruption.
	fixture.startWorker()
	if report := runReplayer(t, fixture.url, 0); report.WrongCount != 1 || report.WrittenCount != 1 {
		t.Errorf("replay report = %+v, expected 1 invalid and 1 written snapshot", report)
	}
	fixture.expectReplayerLosses("records snapshot s")
}

// After a clean shutdown the server loads its index without checking the records, and skips a corrupt record on read.
func TestDataLoss_CorruptRecordsAfterCleanShutdownAreReported(t *testing.T) {
	fixture := startStorageFixture(t)
	corruptMiddleSession, corruptTailSession, intactSession := fixture.addSession("middle", 1), fixture.addSession("last", 1), fixture.addSession("other", 1)
	var offsets []int64
	for _, session := range []*rawSession{intactSession, corruptMiddleSession, corruptTailSession, corruptMiddleSession, corruptTailSession, corruptMiddleSession, intactSession} {
		offsets = append(offsets, fixture.readBlockSize(firstLogStream))
		session.expectReason(wire.ReasonNoClock, session.buildRequest(0))
	}
	fixture.worker.Stop()
	fixture.flipBit(firstLogStream, offsets[4]-20)
	fixture.flipBit(firstLogStream, offsets[5]-20)
	fixture.startWorker()
	expectedLosses := []string{"records record middle", "records server last"}
	fixture.expectReplayerLosses(expectedLosses...)
	for range 2 {
		corruptMiddleSession.expectRejection(wire.CodeDamaged, corruptMiddleSession.buildRequest(0))
		corruptTailSession.expectRejection(wire.CodeDamaged, corruptTailSession.buildRequest(0))
	}
	fixture.expectWorkerLosses(expectedLosses...)
	for _, session := range []*rawSession{corruptMiddleSession, corruptTailSession} {
		testenv.RunSecateur(t, "forget", "--nats-url", fixture.url, string(session.token))
		session.expectReason(wire.ReasonNoClock, session.buildRequest(0))
	}
	fixture.expectReplayerLosses()
}

func TestDataLoss_WorkerDetectsLossOfCachedSession(t *testing.T) {
	fixture := startStorageFixture(t)
	session := fixture.addSession("s", 1)
	session.expectReason(wire.ReasonNoClock, session.buildRequest(0))
	check.NoError(t, lookupStream(t, fixture.nc, firstLogStream).Purge(t.Context()))
	session.expectReason(wire.ReasonNoClock, session.buildRequest(0))
	fixture.expectWorkerLosses("records worker s")
}

func TestDataLoss_LostBucketIsReportedUntilReplay(t *testing.T) {
	fixture := startStorageFixture(t)
	session := fixture.addSession("s", 200<<10)
	view := session.runFirstRound()
	session.waitForSnapshot()
	check.NoError(t, newJetStream(t, fixture.nc).DeleteKeyValue(t.Context(), kv.Bucket))
	fixture.expectReplayerLosses("bucket record")
	fixture.worker.Kill()
	fixture.startWorker() // The worker creates an empty bucket.
	fixture.expectWorkerLosses("bucket record")
	fixture.expectReplayerLosses("bucket record")
	session.expectWarmView(view)
	runReplayer(t, fixture.url, 0)
	fixture.expectReplayerLosses()
}

func TestLostBodies_AreReportedAndRepairedByResend(t *testing.T) {
	fixture := startStorageFixture(t)
	initialBlobBytes := fixture.readBlockSize(firstBlobStream)
	session := fixture.addSession("s", 600<<10)
	view := session.runFirstRound()
	largeMessage := session.generator.GenerateUserMessage(1200 << 10)
	session.uploadMessage(largeMessage)
	urlFlag := "--nats-url=" + fixture.url
	resultID := readPrunedResults(t, urlFlag, "s")[0].ID
	originalResult := testenv.RunSecateur(t, "recall", urlFlag, "s", resultID)
	fixture.worker.Stop()
	fixture.truncateBlock(firstBlobStream, initialBlobBytes+1000)
	fixture.startWorker()

	urlFlag = "--nats-url=" + fixture.url
	fixture.expectReplayerLosses("file server", "bodies record s")
	expectSecateurFailure(t, 1, "was stored and is lost", "export", urlFlag, "s")
	expectSecateurFailure(t, 1, "was stored and is lost", "recall", urlFlag, "s", resultID)

	session.history = session.history[:len(session.history)-1]
	page := session.buildRequest(0)
	page.HasMore = true
	session.expectReason(wire.ReasonPage, page)
	session.uploadMessage(largeMessage)
	session.expectWarmView(view)
	fixture.expectWorkerLosses("file server", "bodies record s")
	if fixture.readMetric("mended_bodies_total") == 0 {
		t.Error("mended_bodies_total = 0, expected at least 1 repaired body")
	}
	fixture.expectCompleteExport(session)
	check.Equal(t, "recalled result", testenv.RunSecateur(t, "recall", urlFlag, "s", resultID), originalResult)
	runReplayer(t, fixture.url, 0, "--acknowledge")
	fixture.expectReplayerLosses()

	testenv.RunSecateur(t, "forget", urlFlag, "s")
	check.Equal(t, "blob subjects after forget", findStoredSubjects(t, fixture.nc, ".blob.s."), nil)
}

func TestLostBodies_ClientResendsAndKeepsView(t *testing.T) {
	for name, branches := range map[string]*client.Branches{"one conversation": nil, "branches": {}} {
		t.Run(name, func(t *testing.T) {
			fixture := startStorageFixture(t)
			initialBlobBytes := fixture.readBlockSize(firstBlobStream)
			session := fixture.addSession("s", 1500<<10)
			session.history = append(session.history, session.generator.GenerateToolCall(1200<<10)...)
			gateway := client.New(fixture.nc, client.Options{Deadline: requestTimeout})
			sendTurn := func(delay time.Duration, expectedReason client.Reason) [][]byte {
				session.history, session.timestampMs = append(session.history, session.generator.GenerateTurn()...), session.timestampMs+delay.Milliseconds()
				view := gateway.Project(t.Context(), client.Request{
					Session: "s", Messages: session.history, At: time.UnixMilli(session.timestampMs), ContextWindow: 30_000,
					Config: &client.Config{Mode: "cache-ttl"}, Branches: branches,
				})
				if view.Reason != expectedReason {
					t.Fatalf("view.Reason = %s (degraded: %v), expected %s", view.Reason, view.Degraded, expectedReason)
				}
				check.NoError(t, gateway.Report(t.Context(), view, client.Outcome{Success: true, StartedAt: time.UnixMilli(session.timestampMs)}))
				return view.Messages()
			}
			sendTurn(0, wire.ReasonNoClock)
			prunedView := sendTurn(time.Hour, client.ReasonPruned)
			fixture.worker.Stop()
			fixture.truncateBlock(firstBlobStream, initialBlobBytes+1000)
			fixture.args = []string{"--listen", strings.TrimPrefix(fixture.url, "nats://")}
			gatewayConn := fixture.nc
			fixture.startWorker()
			testenv.WaitUntil(t, "the gateway has reconnected", func() bool { return gatewayConn.IsConnected() && gatewayConn.Stats().Reconnects > 0 })

			for range 3 {
				if view := sendTurn(time.Second, client.ReasonWarm); !slices.EqualFunc(view[:len(prunedView)], prunedView, bytes.Equal) {
					t.Fatal("view after the body loss differs from the pruned view")
				}
			}
			fixture.expectWorkerLosses("file server", "bodies record s")
			fixture.expectCompleteExport(session)
		})
	}
}

func TestSweep_ContinuesAfterCorruptMetadata(t *testing.T) {
	fixture := startStorageFixture(t, "--retention", "1s")
	metadataEndOffset := fixture.readBlockSize(firstBlobStream)
	check.Must(newJetStream(t, fixture.nc).Publish(t.Context(), "secateur.0.blob.=notes.after.it", nil))
	fixture.worker.Stop()
	fixture.flipBit(firstBlobStream, metadataEndOffset-10)
	fixture.startWorker()
	session := fixture.addSession("idle", 1)
	session.expectReason(wire.ReasonNoClock, session.buildRequest(0))
	fixture.worker.WaitForLog("expired idle sessions")
	fixture.expectWorkerLosses("file server")
}

func TestShardCount_SurvivesCorruptFirstLogConfig(t *testing.T) {
	fixture := startStorageFixture(t, "--shards", "3")
	for _, token := range []subjects.Token{"a", "b", "c", "d", "e", "f"} {
		session := fixture.addSession(token, 1)
		session.expectReason(wire.ReasonNoClock, session.buildRequest(0))
	}
	fixture.worker.Stop()
	check.NoError(t, os.Truncate(filepath.Join(fixture.resolveStreamDir(firstLogStream), "meta.inf"), 10))
	fixture.args = nil
	fixture.startWorker()
	fixture.worker.WaitForLog(`"component":"nats-server".*checksums do not match`)
	for _, session := range fixture.sessions {
		fixture.expectCompleteExport(session)
	}
}

func TestDataLoss_MissingLogStreamIsReported(t *testing.T) {
	fixture := startStorageFixture(t)
	session := fixture.addSession("s", 1)
	lastAnswer := session.expectReason(wire.ReasonNoClock, session.buildRequest(0))
	fixture.worker.Stop()
	check.NoError(t, os.RemoveAll(fixture.resolveStreamDir(firstLogStream)))
	fixture.startWorker()
	// Another gateway recreates the session before the gateway that received lastAnswer sends its next request.
	session.expectReason(wire.ReasonNoClock, session.buildRequest(0))
	session.expectRejection(wire.CodeBaseMismatch, session.buildFollowUpRequest(lastAnswer))
	fixture.expectWorkerLosses("records gateway s")
}

func TestDataLoss_ExpiryForgetResetAndKillAreNotReported(t *testing.T) {
	fixture := startStorageFixture(t, "--retention", "2s")
	idleSession := fixture.addSession("idle", 200<<10)
	idleSession.runFirstRound()
	idleAnswer := idleSession.sendTurn()
	testenv.WaitUntil(t, "the idle session has expired", func() bool { return len(findStoredSubjects(t, fixture.nc, ".log.idle")) == 0 })
	idleSession.expectRejection(wire.CodeBaseMismatch, idleSession.buildFollowUpRequest(idleAnswer))
	fixture.expectWorkerLosses()

	fixture.args = nil
	fixture.worker.Kill()
	fixture.startWorker()
	forgottenSession, resetSession := fixture.addSession("forgotten", 200<<10), fixture.addSession("reset", 1)
	forgottenSession.runFirstRound()
	forgottenAnswer, resetAnswer := forgottenSession.sendTurn(), resetSession.expectReason(wire.ReasonNoClock, resetSession.buildRequest(0))
	testenv.RunSecateur(t, "forget", "--nats-url", fixture.url, "forgotten")
	check.Must(sendRawRequest(fixture.nc, resetSession.token.Reset(), wire.JSON, nil))
	for range 2 {
		idleSession.expectRejection(wire.CodeBaseMismatch, idleSession.buildFollowUpRequest(idleAnswer))
		resetSession.expectRejection(wire.CodeBaseMismatch, resetSession.buildFollowUpRequest(resetAnswer))
		forgottenSession.expectRejection(wire.CodeBaseMismatch, forgottenSession.buildFollowUpRequest(forgottenAnswer))
		forgottenSession.expectReason(wire.ReasonNoClock, forgottenSession.buildRequest(0))
	}
	fixture.expectWorkerLosses()
	fixture.expectReplayerLosses()

	// The metadata that forget stores must not suppress a loss in the session's next epoch.
	newEpochAnswer := forgottenSession.expectReason(wire.ReasonNoClock, forgottenSession.buildRequest(0))
	check.NoError(t, lookupStream(t, fixture.nc, firstLogStream).Purge(t.Context()))
	fixture.worker.Kill()
	fixture.startWorker()
	if errorText := forgottenSession.expectRejection(wire.CodeBaseMismatch, forgottenSession.buildFollowUpRequest(newEpochAnswer)); !strings.Contains(errorText, "resend the request") {
		t.Errorf("rejection = %q, expected the remedy to send the history again", errorText)
	}
	fixture.expectWorkerLosses("records gateway forgotten")
}
