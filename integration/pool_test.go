package integration

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/secateur/secateur/internal/bootstrap"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/testkit/testpool"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

func startEmbeddedWorker(t *testing.T, dataDir string, args ...string) (*testenv.Process, string) {
	t.Helper()
	return testenv.StartWorker(t, append([]string{"--listen", "127.0.0.1:0", "--data-dir", dataDir}, args...)...)
}

func TestPool_ConcurrentRequestsCommitOneRound(t *testing.T) {
	_, url := startEmbeddedWorker(t, t.TempDir())
	testenv.StartWorker(t, "--nats-url", url)
	testenv.StartWorker(t, "--nats-url", url)
	nc := connectNATS(t, url)
	const concurrency, raceCount = 16, 5
	for raceIndex := range raceCount {
		session := newRawSession(t, nc, subjects.Token(fmt.Sprint("race=3A", raceIndex)), 200<<10)
		session.expireCache()
		clearedEvents, err := nc.SubscribeSync(subjects.Cleared)
		check.NoError(t, err)
		projectedEvents, err := nc.SubscribeSync(session.token.Projected())
		check.NoError(t, err)

		answers, requestErrors := make([]*wire.Answer, concurrency), make([]error, concurrency)
		var wg sync.WaitGroup
		for i := range concurrency {
			request := session.buildRequest(len(session.history))
			request.ID = fmt.Sprint("r", i)
			wg.Go(func() { answers[i], requestErrors[i] = session.sendRequest(request) })
		}
		wg.Wait()

		var prunedRequestIDs []string
		projectedByID := map[string]wire.Answer{}
		for len(projectedByID) < concurrency {
			message, err := projectedEvents.NextMsg(requestTimeout)
			check.NoError(t, err)
			var answer wire.Answer
			check.NoError(t, wire.Msgpack.Unmarshal(message.Data, &answer))
			if answer.Reason != wire.ReasonNoClock { // A worker publishes to .projected after its reply, so the setup request's answer may arrive this late.
				projectedByID[answer.ID] = answer
			}
		}
		for i, answer := range answers {
			check.NoError(t, requestErrors[i])
			if answer.Reason == wire.ReasonPruned {
				prunedRequestIDs = append(prunedRequestIDs, answer.ID)
			}
			projectedAnswer := projectedByID[answer.ID]
			if view := session.applyEdits(answer); len(answer.Edits) == 0 || projectedAnswer.Reason != answer.Reason ||
				!slices.EqualFunc(view, session.applyEdits(answers[0]), slices.Equal) || !slices.EqualFunc(view, session.applyEdits(&projectedAnswer), slices.Equal) {
				t.Fatalf("request %d: view (%s, %d edits) differs from the first answer's or from the .projected view (%s, %d edits), expected equal pruned views",
					i, answer.Reason, len(answer.Edits), projectedAnswer.Reason, len(projectedAnswer.Edits))
			}
		}
		message, err := clearedEvents.NextMsg(requestTimeout)
		check.NoError(t, err)
		var event wire.Event
		check.NoError(t, wire.JSON.Unmarshal(message.Data, &event))
		if len(prunedRequestIDs) != 1 || event.RequestID != prunedRequestIDs[0] || event.Session != fmt.Sprint("race:", raceIndex) {
			t.Fatalf("pruned request IDs = %v, event has request %q in session %q; expected one pruned request that matches the event", prunedRequestIDs, event.RequestID, event.Session)
		}
		auditSubject := store.FormatAuditSubject(0, session.token)
		info, err := lookupStream(t, nc, store.FormatLogStreamName(0)).Info(t.Context(), jetstream.WithSubjectFilter(auditSubject))
		check.NoError(t, err)
		if pendingCount, _, _ := clearedEvents.Pending(); pendingCount != 0 || info.State.Subjects[auditSubject] != 1 {
			t.Fatalf("got %d additional published events and %d stored events, expected 0 and 1", pendingCount, info.State.Subjects[auditSubject])
		}
	}
}

func TestWorker_ColdLoadReadsOnlyLogTail(t *testing.T) {
	pool := testpool.Start(t, bootstrap.Options{})
	nc := pool.Connect()
	session := newRawSession(t, nc, "cold", 200<<10)
	view := session.runFirstRound()
	for range 100 {
		session.sendTurn()
	}
	pool.RestartWorkers(1)
	snapshot := session.waitForSnapshot()
	tailCount := int(lookupStream(t, nc, store.FormatLogStreamName(0)).CachedInfo().State.LastSeq - snapshot.Sequence)

	// Count the records that the server sends to the worker, instead of relying on the worker's own counter.
	replies, err := nc.SubscribeSync("_INBOX.>")
	check.NoError(t, err)
	session.expectWarmView(view)
	readCount := 0
	for pendingCount, _, _ := replies.Pending(); pendingCount > 0; pendingCount-- {
		reply, err := replies.NextMsg(requestTimeout)
		check.NoError(t, err)
		if reply.Header.Get(jetstream.SubjectHeader) == store.FormatLogSubject(0, session.token) {
			readCount++
		}
	}
	t.Logf("read %d of 104 records", readCount)
	if tailCount == 0 || tailCount > 32 || readCount != tailCount+1 {
		t.Fatalf("records read = %d, expected the %d after the snapshot (1 to 32) plus the record that validates the snapshot", readCount, tailCount)
	}
}

func TestWorker_RunsWithShippedServerConfig(t *testing.T) {
	configPath := filepath.Join(testenv.ModuleRoot(), "nats.conf")
	dataDir := t.TempDir()
	worker, url := startEmbeddedWorker(t, dataDir, "--nats-config", configPath)
	nc := connectNATS(t, url)
	session := newRawSession(t, nc, "configured", 200<<10)
	session.expectWarmView(session.runFirstRound())
	if nc.ConnectedServerName() != "secateur" || nc.MaxPayload() != 1<<20 {
		t.Errorf("server name = %q and max_payload = %d, expected secateur and 1 MiB", nc.ConnectedServerName(), nc.MaxPayload())
	}
	if logOutput := worker.Stderr(); !strings.Contains(logOutput, "storing full messages") || !strings.Contains(logOutput, dataDir) {
		t.Errorf("worker log lacks the storage notice or the data directory:\n%s", logOutput)
	}
}

func TestWorker_InvalidConfigurationFailsStartup(t *testing.T) {
	dataDir := t.TempDir()
	_, url := startEmbeddedWorker(t, dataDir, "--shards", "3")
	restrictedConfigPath := filepath.Join(t.TempDir(), "nats.conf")
	check.NoError(t, os.WriteFile(restrictedConfigPath, []byte(`authorization { users: [
		{user: worker, password: hunter2, permissions: {publish: {deny: "$JS.API.STREAM.CREATE.>"}}}
		{user: deaf, password: hunter2, permissions: {subscribe: "_INBOX.>"}}]}`), 0o600))
	for expectedMessage, args := range map[string][]string{
		"in use by another process":  {"--listen", "127.0.0.1:0", "--data-dir", dataDir},
		"address already in use":     {"--listen", strings.TrimPrefix(url, "nats://"), "--data-dir", t.TempDir()},
		"expected a host and a port": {"--listen", "4222", "--data-dir", t.TempDir()},
		"cluster's shard count is 3": {"--nats-url", url, "--shards", "2"},
		"a duration such as 30d":     {"--nats-url", url, "--retention", "-1h"},
		"run `secateur init`": {"--listen", "127.0.0.1:0", "--data-dir", t.TempDir(), "--nats-config", restrictedConfigPath,
			"--nats-user", "worker", "--nats-password", "hunter2"},
		"join the queue group": {"--listen", "127.0.0.1:0", "--data-dir", t.TempDir(), "--nats-config", restrictedConfigPath,
			"--nats-user", "deaf", "--nats-password", "hunter2"},
	} {
		if _, logOutput, exitCode := testenv.Run(t, "worker", args...); exitCode == 0 || !strings.Contains(logOutput, expectedMessage) || strings.Contains(logOutput, "hunter2") {
			t.Errorf("exit code = %d, expected a failure with %q and no password in the log:\n%s", exitCode, expectedMessage, logOutput)
		}
	}

	secondWorker, _ := testenv.StartWorker(t, "--nats-url", url)
	secondWorker.WaitForLog(`"shards":3`)
	nc := connectNATS(t, url)
	for i := range 24 {
		session := newRawSession(t, nc, subjects.Token(fmt.Sprint("s", i)), 1)
		session.expectReason(wire.ReasonNoClock, session.buildRequest(0))
	}
	for shard := range 3 {
		if lookupStream(t, nc, store.FormatLogStreamName(shard)).CachedInfo().State.Msgs == 0 {
			t.Errorf("shard %d has no records, expected at least one session", shard)
		}
	}
}

func TestWorker_SIGTERMDrainsReceivedRequests(t *testing.T) {
	pool := testpool.Start(t, bootstrap.Options{})
	pool.RestartWorkers(0)
	worker, _ := testenv.StartWorker(t, "--nats-url", pool.URL())
	nc := pool.Connect()
	session := newRawSession(t, nc, "drained", 200<<10)
	session.expireCache()

	const requestCount = 200
	replies, err := nc.SubscribeSync(nc.NewInbox())
	check.NoError(t, err)
	body, err := wire.JSON.Marshal(session.buildRequest(len(session.history)))
	check.NoError(t, err)
	for range requestCount {
		check.NoError(t, nc.PublishRequest(session.token.PreRequest(), replies.Subject, body))
	}
	check.NoError(t, nc.Flush())
	if exitCode := worker.Stop(); exitCode != 0 {
		t.Fatalf("worker exit code = %d, expected 0:\n%s", exitCode, worker.Stderr())
	}
	for i := range requestCount {
		reply, err := replies.NextMsg(requestTimeout)
		if err != nil || !bytes.Contains(reply.Data, []byte(`"reason"`)) {
			t.Fatalf("request %d was not answered: %v", i, err)
		}
	}
	lastSequence := lookupStream(t, nc, store.FormatLogStreamName(0)).CachedInfo().State.LastSeq
	if snapshotLag := lastSequence - session.waitForSnapshot().Sequence; snapshotLag > 32 {
		t.Errorf("snapshot lag = %d records, expected at most 32", snapshotLag)
	}
	if _, err := session.sendRequest(session.buildRequest(0)); !errors.Is(err, nats.ErrNoResponders) {
		t.Errorf("request after the drain: error = %v, expected nats.ErrNoResponders", err)
	}
}

func TestWorker_MetricsAndLogOmitRequestContent(t *testing.T) {
	worker, url := startEmbeddedWorker(t, t.TempDir(), "--metrics-listen", "127.0.0.1:0")
	session := newRawSession(t, connectNATS(t, url), "private-name", 200<<10)
	session.expireCache()
	prunedAnswer := session.expectReason(wire.ReasonPruned, session.buildRequest(0))
	session.reportSuccess(wire.Outcome{Usage: &wire.Usage{PromptTokens: 900, CacheReadTokens: 700, CacheWriteTokens: 150}})
	session.timestampMs++
	session.reportSuccess(wire.Outcome{ServerCleared: &wire.ServerCleared{ToolUses: 4, InputTokens: 5000}})
	worker.WaitForLog(`\[anthropic\] server-side context edit: cleared 4 tool results \(5000 input tokens\)`)
	session.expectRejection(wire.CodeBadRequest, wire.Request{Format: "confidential-text", Messages: session.history})
	worker.WaitForLog(`rejected a request`)
	if strings.Contains(worker.Stderr(), "confidential-text") {
		t.Error("worker log contains the rejected request's format value")
	}

	metricsURL := worker.WaitForLog(`metrics on (http://[^/]+)`)[1]
	fetchEndpoint := func(path string) string {
		response, err := http.Get(metricsURL + path)
		check.NoError(t, err)
		defer response.Body.Close()
		body, err := io.ReadAll(response.Body)
		if err != nil || response.StatusCode != http.StatusOK {
			t.Fatalf("GET %s: status = %s, error = %v; expected 200", path, response.Status, err)
		}
		return string(body)
	}
	fetchEndpoint("/healthz")
	fetchEndpoint("/readyz")
	page := fetchEndpoint("/metrics")
	for _, expectedMetric := range []string{
		`requests_total{operation="pre-request",reason="pruned"} 1`,
		`requests_total{operation="pre-request",reason="bad-request"} 1`,
		`requests_total{operation="outcome",reason="ok"} 3`,
		`request_duration_seconds_count{operation="pre-request"} 3`,
		`rounds_total{side="client"} 1`, `rounds_total{side="server"} 1`,
		fmt.Sprint("chars_removed_total ", prunedAnswer.CharsBefore-prunedAnswer.CharsAfter),
		"cache_read_tokens_total 700", "cache_write_tokens_total 150", "conflicts_total 0", "cached_sessions 1",
	} {
		if !strings.Contains(page, "secateur_worker_"+expectedMetric+"\n") {
			t.Errorf("metrics page lacks secateur_worker_%s", expectedMetric)
		}
	}
	if strings.Contains(page, string(session.token)) {
		t.Error("metrics page contains the session token")
	}
}
