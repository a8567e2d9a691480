package integration

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/secateur/secateur/client"
	"github.com/secateur/secateur/internal/bootstrap"
	"github.com/secateur/secateur/internal/rollup"
	"github.com/secateur/secateur/internal/synthetic"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/testkit/testpool"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/pipeline"
)

// buildPrunableHistory returns a history with one tool result per size in resultSizes, at indexes 2, 4 and so on,
// outside the protected regions.
func buildPrunableHistory(resultSizes ...int) [][]byte {
	generator := synthetic.New(7)
	history := [][]byte{generator.GenerateUserMessage(50)}
	for _, size := range append(resultSizes, 10, 10, 10) {
		history = append(history, generator.GenerateToolCall(size)...)
	}
	return history
}

// pruneNewSession takes a new session through one round.
func pruneNewSession(t *testing.T, nc *nats.Conn, sessionID string, format client.Format, history [][]byte) {
	t.Helper()
	gateway := client.New(nc, client.Options{Deadline: 20 * time.Second})
	request := client.Request{
		Session: sessionID, Format: format, Messages: history, At: time.UnixMilli(synthetic.StartTimeMs), ContextWindow: 1000,
		Config: &client.Config{Mode: "cache-ttl"},
	}
	if err := gateway.Report(t.Context(), gateway.Project(t.Context(), request), client.Outcome{Success: true}); err != nil {
		t.Fatal(err)
	}
	request.At = request.At.Add(time.Hour)
	if view := gateway.Project(t.Context(), request); view.Reason != client.ReasonPruned {
		t.Fatalf("view.Reason = %s (degraded: %v), expected pruned", view.Reason, view.Degraded)
	}
}

// expectSecateurFailure runs secateur with args and requires expectedExitCode, expectedMessage on stderr, and an empty
// stdout.
func expectSecateurFailure(t *testing.T, expectedExitCode int, expectedMessage string, args ...string) {
	t.Helper()
	stdout, stderr, exitCode := testenv.Run(t, "secateur", args...)
	if exitCode != expectedExitCode || stdout != "" || !strings.Contains(stderr, expectedMessage) {
		t.Errorf("secateur %q: exit code = %d, stdout = %.200q, stderr = %q; expected exit code %d and %q", args, exitCode, stdout, stderr, expectedExitCode, expectedMessage)
	}
}

func readPrunedResults(t *testing.T, urlFlag, sessionID string) []wire.EventResult {
	t.Helper()
	return testenv.DecodeJSONLines[wire.Event](t, testenv.RunSecateur(t, "audit", urlFlag, "--session", sessionID, "--no-follow", "--json"))[0].Results
}

func TestRecall_ReturnsOriginalAfterWorkerIsKilled(t *testing.T) {
	pool := testpool.Start(t, bootstrap.Options{Retention: time.Hour})
	pool.RestartWorkers(0)
	urlFlag, sessionID := "--nats-url="+pool.URL(), "agent:main:+1555 *"
	firstWorker, _ := testenv.StartWorker(t, urlFlag, "--retention=48h")
	history := buildPrunableHistory(5000, 200_000, 2_500_000)
	pruneNewSession(t, pool.Connect(), sessionID, client.FormatOpenClaw, history)
	firstWorker.Kill()
	testenv.StartWorker(t, urlFlag, "--retention=48h")

	// The second worker takes over the session, with a compaction that drops the first result.
	compactedHistory := slices.Delete(slices.Clone(history), 1, 3)
	gateway := client.New(pool.Connect(), client.Options{Deadline: 20 * time.Second})
	view := gateway.Project(t.Context(), client.Request{Session: sessionID, Messages: compactedHistory, At: time.UnixMilli(synthetic.StartTimeMs).Add(time.Hour)})
	if view.Reason != client.ReasonWarm || bytes.Equal(view.Messages()[2], compactedHistory[2]) {
		t.Fatalf("second worker: view.Reason = %s (degraded: %v), expected warm with the edits preserved", view.Reason, view.Degraded)
	}

	results := readPrunedResults(t, urlFlag, sessionID)
	if len(results) != 3 {
		t.Fatalf("pruned results = %+v, expected 3", results)
	}
	for _, result := range results {
		originalMessage := history[result.Index]
		if actualOutput := testenv.RunSecateur(t, "recall", urlFlag, sessionID, result.ID); actualOutput != string(originalMessage) {
			t.Errorf("message %d: recall returned %d bytes that differ from the %d bytes sent", result.Index, len(actualOutput), len(originalMessage))
		}
		var message struct{ Content []struct{ Text string } }
		if err := json.Unmarshal(originalMessage, &message); err != nil {
			t.Fatal(err)
		}
		if actualOutput := testenv.RunSecateur(t, "recall", urlFlag, sessionID, result.ID, "--text"); actualOutput != message.Content[0].Text {
			t.Errorf("message %d: recall --text output differs from the original text", result.Index)
		}
	}
	if actualOutput := testenv.RunSecateur(t, "export", urlFlag, sessionID); actualOutput != string(bytes.Join(compactedHistory, []byte("\n")))+"\n" {
		t.Error("export output differs from the unpruned history")
	}
	const unknownResultMessage = "is unknown or has expired; the retention of idle sessions is 2 days"
	for _, resultID := range []string{"0123456789abcdef-0", strings.TrimSuffix(results[0].ID, "0") + "9", "call_1"} {
		expectSecateurFailure(t, 1, unknownResultMessage, "recall", urlFlag, sessionID, resultID)
	}
	expectSecateurFailure(t, 1, unknownResultMessage, "recall", urlFlag, "other", results[0].ID)
}

func TestRecall_SelectsOneResultOfMessage(t *testing.T) {
	pool := testpool.Start(t, bootstrap.Options{})
	urlFlag := "--nats-url=" + pool.URL()
	buildToolResult := func(toolUseID string) string {
		return fmt.Sprintf("{\"type\": \"tool_result\",\r\n \"tool_use_id\":%q,\"content\":\"\\u0041\\ud83d%s\"}", toolUseID, strings.Repeat(toolUseID, 5000))
	}
	reply := []byte(`{"role":"assistant","content":"ok"}`)
	history := [][]byte{
		[]byte(`{"role":"user","content":"go"}`),
		[]byte(`{"role":"assistant","content":[{"type":"tool_use","id":"a","name":"read","input":{}},{"type":"tool_use","id":"b","name":"read","input":{}}]}`),
		[]byte(`{"role":"user","content":[` + buildToolResult("a") + "," + buildToolResult("b") + `]}`),
		reply, reply, reply,
	}
	pruneNewSession(t, pool.Connect(), "s", client.FormatAnthropic, history)
	if actualOutput := testenv.RunSecateur(t, "recall", urlFlag, "s", readPrunedResults(t, urlFlag, "s")[1].ID); actualOutput != buildToolResult("b") {
		t.Errorf("recall output = %.100s, expected result b", actualOutput)
	}
	if lines := testenv.DecodeJSONLines[json.RawMessage](t, testenv.RunSecateur(t, "export", urlFlag, "s")); len(lines) != len(history) {
		t.Errorf("export printed %d lines, expected %d (one per message)", len(lines), len(history))
	}
}

func TestRecallAndExport_ReportThatBodiesAreNotStored(t *testing.T) {
	pool := testpool.Start(t, bootstrap.Options{DiscardBodies: true})
	urlFlag := "--nats-url=" + pool.URL()
	pruneNewSession(t, pool.Connect(), "s", client.FormatOpenClaw, buildPrunableHistory(5000))
	expectSecateurFailure(t, 1, "--store-bodies=false", "recall", urlFlag, "s", readPrunedResults(t, urlFlag, "s")[0].ID)
	expectSecateurFailure(t, 1, "--store-bodies=false", "export", urlFlag, "s")
}

// readStoredMessages returns every message of every stream, including the streams that back buckets, keyed by stream
// name and sequence.
func readStoredMessages(t *testing.T, nc *nats.Conn) map[string]*jetstream.RawStreamMsg {
	t.Helper()
	js, err := jetstream.New(nc)
	if err != nil {
		t.Fatal(err)
	}
	messagesByKey := map[string]*jetstream.RawStreamMsg{}
	streams := js.ListStreams(t.Context())
	for info := range streams.Info() {
		stream, err := js.Stream(t.Context(), info.Config.Name)
		if err != nil {
			t.Fatal(err)
		}
		for sequence := uint64(1); sequence <= info.State.LastSeq; sequence++ {
			if message, err := stream.GetMsg(t.Context(), sequence); err == nil {
				messagesByKey[fmt.Sprint(info.Config.Name, " ", sequence)] = message
			} else if !errors.Is(err, jetstream.ErrMsgNotFound) {
				t.Fatal(err)
			}
		}
	}
	if err := streams.Err(); err != nil {
		t.Fatal(err)
	}
	return messagesByKey
}

func TestForget_LeavesOnlyAuditEventsAndLedgerTotals(t *testing.T) {
	pool := testpool.Start(t, bootstrap.Options{Shards: 2})
	nc, urlFlag := pool.Connect(), "--nats-url="+pool.URL()
	history := buildPrunableHistory(5000, 200_000, 2_500_000)
	pruneNewSession(t, nc, "secret-2", client.FormatOpenClaw, history)
	pool.RestartWorkers(1) // A worker writes its snapshots before it stops.
	unrelatedMessages := readStoredMessages(t, nc)
	pruneNewSession(t, nc, "secret", client.FormatOpenClaw, history)
	pool.RestartWorkers(0)
	messagesBeforeForget := readStoredMessages(t, nc)

	testenv.RunSecateur(t, "forget", urlFlag, "secret")
	messagesAfterForget := readStoredMessages(t, nc)
	// Bodies are compressed, so a search for their text would prove nothing. Classify every remaining message instead.
	for key, message := range messagesAfterForget {
		isAuditEvent := strings.HasSuffix(message.Subject, ".audit.secret")
		isUnrelatedMetadata := strings.Contains(message.Subject, ".=notes.") && !strings.Contains(message.Subject, "secret")
		if isAuditEvent || isUnrelatedMetadata || unrelatedMessages[key] != nil {
			continue
		}
		// The ledger totals are retained after forget. The session's ID and counts take 150 bytes, so a message under
		// 300 bytes has no space for content.
		if strings.HasSuffix(message.Subject, ".=ledger."+rollup.HeadName) && len(message.Data) < 300 {
			continue
		}
		t.Errorf("message %s on subject %s (%d bytes) remains after forget", key, message.Subject, len(message.Data))
	}
	t.Logf("the session had %d stored messages, of which %d remain", len(messagesBeforeForget)-len(unrelatedMessages), len(messagesAfterForget)-len(unrelatedMessages))

	for _, command := range []string{"forget", "export", "session"} {
		expectSecateurFailure(t, 1, "unknown or has expired", command, urlFlag, "secret")
	}
	if listedSessions := testenv.DecodeJSONLines[struct{ Session string }](t, testenv.RunSecateur(t, "sessions", urlFlag, "--json")); len(listedSessions) != 1 || listedSessions[0].Session != "secret-2" {
		t.Errorf("sessions output = %v, expected only secret-2", listedSessions)
	}
	if actualOutput := testenv.RunSecateur(t, "export", urlFlag, "secret-2"); actualOutput != string(bytes.Join(history, []byte("\n")))+"\n" {
		t.Error("export of secret-2, which has the same content as the forgotten session, differs from its history")
	}
}

func TestSessionCommands_PrintStateAndEscapeControlCharacters(t *testing.T) {
	pool := testpool.Start(t, bootstrap.Options{})
	urlFlag, sessionID := "--nats-url="+pool.URL(), "a\x1b[2Jb"
	history := buildPrunableHistory(5000)
	history[2] = bytes.Replace(history[2], []byte(`"toolName":"`), []byte(`"toolName":"\u001b`), 1)
	pruneNewSession(t, pool.Connect(), sessionID, client.FormatOpenClaw, history)
	resultID := readPrunedResults(t, urlFlag, sessionID)[0].ID

	summary := testenv.DecodeJSONLines[pipeline.Summary](t, testenv.RunSecateur(t, "session", urlFlag, sessionID, "--json"))[0]
	if summary.LastCacheAccessMs != synthetic.StartTimeMs+time.Hour.Milliseconds() || summary.Replacements[0].ID != resultID || summary.Decisions[1].Reason != wire.ReasonPruned {
		t.Errorf("session summary = %+v, expected the round's cache access time, replacement and decision", summary)
	}
	for command, expectedSubstrings := range map[string][]string{
		"session " + sessionID: {"2027-01-15T09:00:00Z", `{"mode":"cache-ttl"}`, resultID, "no-clock", "pruned"},
		"sessions":             {"3 records"},
		"audit --no-follow":    {resultID, "1 soft"},
	} {
		output := testenv.RunSecateur(t, append(strings.Fields(command), urlFlag)...)
		for _, expected := range append(expectedSubstrings, `a\u001b[2Jb`) {
			if !strings.Contains(output, expected) || strings.Contains(output, "\x1b") {
				t.Errorf("%q: expected %s and no escape character in output %q", command, expected, output)
			}
		}
	}
}

func TestInit_UpdatesOnlySpecifiedLimits(t *testing.T) {
	pool := testpool.Start(t, bootstrap.Options{})
	pool.RestartWorkers(0)
	urlFlag := "--nats-url=" + pool.URL()
	testenv.RunSecateur(t, "init", urlFlag, "--shards=3", "--max-log-bytes=64MiB", "--max-state-bytes=1MiB")
	layout := strings.Join(strings.Fields(testenv.RunSecateur(t, "init", urlFlag, "--max-state-bytes=unlimited")), " ")
	for _, expected := range []string{"shards 3", "max-log-bytes 64 MiB", "max-state-bytes unlimited"} {
		if !strings.Contains(layout, expected) {
			t.Errorf("expected %s in the init output: %s", expected, layout)
		}
	}
	pool.RestartWorkers(1)
	pruneNewSession(t, pool.Connect(), "s", client.FormatOpenClaw, buildPrunableHistory(5000))
	expectSecateurFailure(t, 1, "cannot change the shard count", "init", urlFlag, "--shards=2")
}

func TestCommands_PrintExpectedMessagesAndExitCodes(t *testing.T) {
	pool := testpool.Start(t, bootstrap.Options{})
	pool.RestartWorkers(0)
	urlFlag := "--nats-url=" + pool.URL()
	expectSecateurFailure(t, 1, "start a worker on this server", "play", urlFlag)
	pool.Close()
	expectSecateurFailure(t, 1, "start a worker, which embeds a NATS server", "sessions", urlFlag)
	expectSecateurFailure(t, 1, "gone.jsonl: no such file", "play", "gone.jsonl")
	expectSecateurFailure(t, 1, "gone.json5: no such file", "play", "--config=gone.json5")
	expectSecateurFailure(t, 2, `unknown command "prune"`, "prune")
	expectSecateurFailure(t, 2, "RESULT is missing", "recall", urlFlag, "s")
	expectSecateurFailure(t, 2, "the session id is empty", "forget", urlFlag, "")
	expectSecateurFailure(t, 2, "positive number", "play", "--context-window=-1")
	expectSecateurFailure(t, 2, "like 2027-01-15", "audit", urlFlag, "--since=yesterday")
	expectSecateurFailure(t, 2, "--durable must be a name", "audit", urlFlag, "--durable=a.b")
	expectSecateurFailure(t, 2, "from 1 to 5", "init", urlFlag, "--replicas=9")

	for command, expected := range map[string]string{"--version": "secateur version", "completion bash": "complete -o"} {
		if actualOutput := testenv.RunSecateur(t, strings.Fields(command)...); !strings.Contains(actualOutput, expected) {
			t.Errorf("secateur %s: output = %.200s, expected %q", command, actualOutput, expected)
		}
	}
	for command := range strings.FieldsSeq("play sessions session audit recall export forget init") {
		if helpText := testenv.RunSecateur(t, command, "--help"); !strings.Contains(helpText, "Examples:\n  secateur "+command) {
			t.Errorf("secateur %s --help has no example", command)
		}
	}
}
