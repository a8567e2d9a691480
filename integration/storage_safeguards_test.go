package integration

import (
	"fmt"
	"net/http"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/secateur/secateur/internal/bootstrap"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/testkit/testpool"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/kv"
)

func TestFailedWrite_WorkerIsUnreadyUntilWritesSucceed(t *testing.T) {
	prlimitPath := testenv.FindTool(t, "prlimit")
	fixture := startStorageFixture(t)
	setFileSizeLimit := func(limit any) {
		check.Must(exec.Command(prlimitPath, fmt.Sprint("--pid=", fixture.worker.PID()), fmt.Sprint("--fsize=", limit, ":")).Output())
	}
	session := fixture.addSession("s", 200<<10)
	view := session.runFirstRound()
	session.waitForSnapshot()
	for restartCount := range 2 {
		lastAnswer := session.sendTurn()
		setFileSizeLimit(fixture.readBlockSize(firstLogStream) + 40)
		request := session.buildFollowUpRequest(lastAnswer)
		request.TimestampMs++
		check.NoError(t, fixture.nc.Publish(session.token.PreRequest(), check.Must(wire.JSON.Marshal(&request))))
		isUnready := func() bool {
			status, responseBody := fetchPage(t, fixture.metricsURL+"/readyz")
			return status == http.StatusServiceUnavailable && strings.Contains(responseBody, "file too large")
		}
		testenv.WaitUntil(t, "/readyz reports the write error", isUnready)
		time.Sleep(600 * time.Millisecond) // The server must not be restarted during this interval.
		if !isUnready() || fixture.readMetric("ready") != 0 || strings.Count(fixture.worker.Stderr(), "was restarted") != restartCount {
			t.Fatalf("worker became ready or restarted its server while writes fail:\n%s", fixture.worker.Stderr())
		}

		setFileSizeLimit("unlimited")
		testenv.WaitUntil(t, "the worker is ready again", func() bool { return fixture.readMetric("ready") == 1 })
		fixture.nc = connectNATS(t, fixture.url)
		session.nc = fixture.nc
		testenv.WaitUntil(t, "the worker has subscribed again", func() bool {
			_, err := session.sendRequest(session.buildFollowUpRequest(lastAnswer))
			return err == nil
		})
		session.expectWarmView(view)
	}
	session.uploadMessage(session.generator.GenerateUserMessage(1200 << 10))
	fixture.expectCompleteExport(session)
	fixture.expectWorkerLosses()
	fixture.expectReplayerLosses()
}

func TestStartup_OldServerIsRejected(t *testing.T) {
	server := testenv.StartCommand(t, exec.Command(testenv.FindTool(t, "old-nats-server"), "-js", "-a", "127.0.0.1", "-p", "-1", "-sd", t.TempDir()))
	version := server.WaitForLog(`Version:\s+(\S+)`)[1]
	url := "nats://" + server.WaitForLog(`client connections on (\S+)\n`)[1]
	for _, command := range [][]string{{"worker"}, {"replayer"}, {"secateur", "init"}} {
		_, logOutput, exitCode := testenv.Run(t, command[0], append(command[1:], "--nats-url", url)...)
		if exitCode != 1 || !strings.Contains(logOutput, "version "+version) || !strings.Contains(logOutput, "2.12 or later") {
			t.Errorf("%s: exit code = %d, expected 1 and an error with the actual and minimum server versions: %s", command, exitCode, logOutput)
		}
	}
	for streamName := range newJetStream(t, connectNATS(t, url)).StreamNames(t.Context()).Name() {
		t.Errorf("stream %s was created on an unsupported server", streamName)
	}
}

func TestStartup_LogWithoutAtomicBatchesIsRejected(t *testing.T) {
	fixture := startStorageFixture(t)
	config := lookupStream(t, fixture.nc, firstLogStream).CachedInfo().Config
	config.AllowAtomicPublish = false
	check.Must(newJetStream(t, fixture.nc).UpdateStream(t.Context(), config))
	if _, logOutput, exitCode := testenv.Run(t, "worker", "--nats-url", fixture.url); exitCode != 1 || !strings.Contains(logOutput, "atomic batches") {
		t.Errorf("worker exit code = %d, expected 1 and an error about atomic batches: %s", exitCode, logOutput)
	}
	testenv.RunSecateur(t, "init", "--nats-url", fixture.url)
	testenv.StartWorker(t, "--nats-url", fixture.url)
}

func TestRetention_ShorteningRequiresInit(t *testing.T) {
	t.Parallel()
	pool := testpool.Start(t, bootstrap.Options{Retention: 30 * 24 * time.Hour})
	fixture := &storageFixture{t: t, url: pool.URL(), nc: pool.Connect()}
	session := fixture.addSession("kept", 1)
	session.expectReason(wire.ReasonNoClock, session.buildRequest(0))
	pool.RestartWorkers(0)
	// The worker that requested the longer retention has stopped. Deleting the bucket removes one copy of that
	// retention value.
	check.NoError(t, newJetStream(t, fixture.nc).DeleteKeyValue(t.Context(), kv.Bucket))
	fixture.worker, _ = testenv.StartWorker(t, "--nats-url", fixture.url, "--retention", "1ms", "--metrics-listen", "127.0.0.1:0")
	fixture.metricsURL = fixture.worker.WaitForLog(`metrics on (http://[^/]+)`)[1]
	fixture.worker.WaitForLog(`"pool":"30 days.*--pool-retention`)
	check.Equal(t, "overruled retention gauge", fixture.readMetric("retention_overruled"), 1)

	// Each sweep starts by repairing the copies of the retention value, so a second repair shows that one complete
	// sweep has run.
	for range 2 {
		check.NoError(t, lookupStream(t, fixture.nc, firstBlobStream).Purge(t.Context(), jetstream.WithPurgeSubject("secateur.0.blob.=notes.>")))
		testenv.WaitUntil(t, "a sweep has begun", func() bool { return len(findStoredSubjects(t, fixture.nc, "notes.pool.retention")) == 1 })
	}
	fixture.expectCompleteExport(session)

	if output := testenv.RunSecateur(t, "init", "--nats-url", fixture.url, "--pool-retention", "1ms"); !strings.Contains(output, "was 30 days (720h), and is now 1ms") {
		t.Errorf("init output = %s, expected the previous and the new retention", output)
	}
	testenv.WaitUntil(t, "the session has expired", func() bool { return len(findStoredSubjects(t, fixture.nc, "kept")) == 0 })
	check.Equal(t, "overruled retention gauge", fixture.readMetric("retention_overruled"), 0)
}

func TestRetention_EmbeddedServerWorkerShortensOnlyWithoutConflict(t *testing.T) {
	t.Parallel()
	for name, hasSecondWorker := range map[string]bool{"alone": false, "with another worker": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			fixture := startStorageFixture(t)
			session := fixture.addSession("kept", 1)
			session.expectReason(wire.ReasonNoClock, session.buildRequest(0))
			if hasSecondWorker {
				testenv.StartWorker(t, "--nats-url", fixture.url)
			}
			fixture.worker.Stop()
			fixture.args = []string{"--retention", "1ms", "--listen", strings.TrimPrefix(fixture.url, "nats://")}
			fixture.startWorker()
			fixture.worker.WaitForLog(`"old":"30 days.*shortens`)
			if hasSecondWorker {
				fixture.worker.WaitForLog(`"pool":"30 days.*--pool-retention`)
				fixture.expectCompleteExport(session)
			} else {
				testenv.WaitUntil(t, "the session has expired", func() bool { return len(findStoredSubjects(t, fixture.nc, "kept")) == 0 })
			}
		})
	}
}

func TestInit_PoolRetentionHasNoDefault(t *testing.T) {
	if helpText := testenv.RunSecateur(t, "init", "--help"); !strings.Contains(helpText, "raises it again\n") {
		t.Errorf("init --help shows a default for --pool-retention, expected none:\n%s", helpText)
	}
}
