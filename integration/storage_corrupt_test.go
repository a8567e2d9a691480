package integration

import (
	"bytes"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/wire"
)

func (f *storageFixture) expectNoFailedWrite() {
	f.t.Helper()
	if logOutput := f.worker.Stderr(); f.readMetric("ready") != 1 || strings.Contains(logOutput, "server was restarted") {
		f.t.Errorf("worker is not ready or restarted its server, expected no failed write:\n%s", logOutput)
	}
}

func TestCorruptKey_IsReportedAndNotOverwritten(t *testing.T) {
	const bucketStream = "KV_SECATEUR_STATE"
	for key, expectedLoss := range map[string]string{"s": "file server s", "pool.retention": "file server"} {
		t.Run(key, func(t *testing.T) {
			fixture := startStorageFixture(t)
			targetSession, otherSession := fixture.addSession("s", 200<<10), fixture.addSession("other", 200<<10)
			for _, session := range fixture.sessions {
				session.runFirstRound()
				session.waitForSnapshot()
			}
			fixture.worker.Stop()
			subject := []byte("$KV.SECATEUR_STATE." + key)
			fixture.flipBit(bucketStream, int64(bytes.LastIndex(check.Must(os.ReadFile(fixture.resolveBlockPath(bucketStream))), subject)+len(subject)+5))
			fixture.startWorker()
			for _, session := range []*rawSession{targetSession, otherSession} {
				for range 20 {
					session.history = append(session.history, session.generator.GenerateTurn()...)
				}
				session.timestampMs += 2 * time.Hour.Milliseconds()
				session.expectReason(wire.ReasonPruned, session.buildRequest(0))
			}
			fixture.expectWorkerLosses(expectedLoss)
			fixture.expectReplayerLosses(expectedLoss)
			testenv.RunSecateur(t, "init", "--nats-url", fixture.url, "--pool-retention", "40d")
			runReplayer(t, fixture.url, 0, "--acknowledge")
			fixture.expectReplayerLosses()
			fixture.expectNoFailedWrite()
		})
	}
}

func TestCorruptChunk_IsReportedAndNotOverwritten(t *testing.T) {
	fixture := startStorageFixture(t)
	initialBlobBytes := fixture.readBlockSize(firstBlobStream)
	session := fixture.addSession("s", 600<<10)
	session.expectReason(wire.ReasonNoClock, session.buildRequest(0))
	fixture.addSession("other", 600<<10).expireCache()
	fixture.worker.Stop()
	fixture.flipBit(firstBlobStream, initialBlobBytes+1000)
	fixture.startWorker()
	testenv.RunSecateur(t, "forget", "--nats-url", fixture.url, "s")
	for range 2 {
		session.expectReason(wire.ReasonNoClock, session.buildRequest(0))
	}
	fixture.expectWorkerLosses("file server s", "bodies record s")
	fixture.expectCompleteExport(session)
	fixture.expectNoFailedWrite()
}

func TestLostBodies_AcknowledgementEndsAtNextLoss(t *testing.T) {
	fixture := startStorageFixture(t)
	session := fixture.addSession("s", 600<<10)
	session.expectReason(wire.ReasonNoClock, session.buildRequest(0))
	for range 2 {
		check.NoError(t, lookupStream(t, fixture.nc, firstBlobStream).Purge(t.Context(), jetstream.WithPurgeSubject("secateur.0.blob.s.*.0")))
		runReplayer(t, fixture.url, 0)
		fixture.expectReplayerLosses("bodies record s")
		runReplayer(t, fixture.url, 0, "--acknowledge")
		fixture.expectReplayerLosses()
		fixture.worker.Stop()
		fixture.startWorker()
		session.expectReason(wire.ReasonNoClock, session.buildRequest(0))
		fixture.worker.WaitForLog("stored lost messages again")
		fixture.expectWorkerLosses()
		fixture.expectCompleteExport(session)
	}
}
