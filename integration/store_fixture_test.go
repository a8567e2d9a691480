package integration

import (
	"bytes"
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"github.com/secateur/secateur/client"
	"github.com/secateur/secateur/internal/synthetic"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/kv"
)

var storeOutputDir = flag.String("write-store", "", "write a store in the current format to this new `directory`, as a fixture")

// storedSession is an entry of a store fixture's sessions.json: the state of a session when the fixture was written.
type storedSession struct {
	ID            string
	Format        wire.Format
	TimestampMs   int64  `json:"At"`
	HistoryDigest string `json:"History"`
	ViewDigest    string `json:"View"`
	EventCount    int    `json:"Events"`
	// Branch is set for a conversation whose requests allowed branches.
	Branch *uint64 `json:",omitempty"`
	// Handle is the recall handle of one of the session's results. LedgerRequestCount is the number of requests in the
	// ledger.
	Handle             string `json:",omitempty"`
	LedgerRequestCount int    `json:"Billed,omitempty"`
}

func computeMessagesDigest(messages [][]byte) string {
	return wire.ComputeDigest(bytes.Join(messages, []byte("\n"))).String()
}

func TestReleasedStores_OpenWithoutDataLoss(t *testing.T) {
	for _, name := range []string{"store-v1", "store-v2"} {
		t.Run(name, func(t *testing.T) { verifyStoreFixture(t, testenv.FindTestdata(t, name)) })
	}
}

func verifyStoreFixture(t *testing.T, fixtureDir string) {
	var sessions []storedSession
	sessionsJSON, err := os.ReadFile(filepath.Join(fixtureDir, "sessions.json"))
	check.NoError(t, err)
	if check.NoError(t, json.Unmarshal(sessionsJSON, &sessions)); len(sessions) == 0 {
		t.Fatal("sessions.json lists no session, expected at least one")
	}
	for _, source := range []string{"snapshots", "log only"} {
		t.Run(source, func(t *testing.T) {
			dataDir := t.TempDir()
			check.NoError(t, os.CopyFS(dataDir, os.DirFS(fixtureDir)))
			_, url := startEmbeddedWorker(t, dataDir, "--retention", "0")
			conn := connectNATS(t, url)
			if source == "log only" {
				check.NoError(t, newJetStream(t, conn).DeleteKeyValue(t.Context(), kv.Bucket))
			} else if stdout, stderr, exitCode := testenv.Run(t, "replayer", "--nats-url", url, "--verify"); exitCode != 0 {
				t.Fatalf("replayer --verify failed, expected exit code 0:\n%s%s", stdout, stderr)
			}
			gateway := client.New(conn, client.Options{Deadline: requestTimeout})
			for _, session := range sessions {
				if session.Handle != "" {
					check.Equal(t, "recall", check.Must(gateway.Recall(t.Context(), client.Recall{ID: session.Handle})).Status, client.RecallFound)
					savingsJSON := testenv.RunSecateur(t, "savings", "--nats-url", url, "--tenant", "acme", "--json")
					check.Equal(t, "requests in the ledger", gjson.Get(savingsJSON, "total.requests").Int(), int64(session.LedgerRequestCount))
					check.Equal(t, "settings", gjson.Get(testenv.RunSecateur(t, "settings", "get", "--nats-url", url), "tenants.other.holdout").Num, 0.1)
				}
				exportArgs, branches := []string{"export", "--nats-url", url, session.ID}, (*client.Branches)(nil)
				if session.Branch != nil {
					exportArgs, branches = append(exportArgs, "--branch", fmt.Sprint(*session.Branch)), new(client.Branches)
				}
				history := bytes.Split([]byte(strings.TrimSpace(testenv.RunSecateur(t, exportArgs...))), []byte("\n"))
				// The request has no config, so a warm answer shows that the stored config and the stored clock still
				// apply.
				view := gateway.Project(t.Context(), client.Request{Session: session.ID, Format: session.Format, Messages: history, At: time.UnixMilli(session.TimestampMs), Branches: branches})
				if computeMessagesDigest(history) != session.HistoryDigest || computeMessagesDigest(view.Messages()) != session.ViewDigest || view.Reason != wire.ReasonWarm {
					t.Errorf("%s: reason = %s (degraded: %v), expected warm with the recorded history and view digests", session.ID, view.Reason, view.Degraded)
				}
				events := testenv.DecodeJSONLines[wire.Event](t, testenv.RunSecateur(t, "audit", "--nats-url", url, "--from-start", "--no-follow", "--json", "--session", session.ID))
				if len(events) != session.EventCount {
					t.Fatalf("%s: audit event count = %d, expected %d", session.ID, len(events), session.EventCount)
				}
				if originalResult := testenv.RunSecateur(t, "recall", "--nats-url", url, session.ID, events[0].Results[0].ID); len(originalResult) < 500 {
					t.Errorf("%s: recall output = %q, expected at least 500 bytes", session.ID, originalResult)
				}
			}
		})
	}
}

func buildAnthropicToolLoop(stepCount int) [][]byte {
	history := [][]byte{[]byte(`{"role":"user","content":[{"type":"image","source":{"data":"AAAA"}}]}`)}
	for i := range stepCount {
		history = append(history,
			fmt.Appendf(nil, `{"role":"assistant","content":[{"type":"tool_use","id":"c%d","name":"read","input":{"path":"%d.log"}}]}`, i, i),
			fmt.Appendf(nil, `{"role":"user","content":[{"type":"tool_result","tool_use_id":"c%d","is_error":%t,"content":%q},{"type":"text","text":"go on"}]}`,
				i, i%2 == 0, strings.Repeat(fmt.Sprintln("line of", i), 100)))
	}
	return history
}

// writeBranchedSession stores a session with a round, a rewritten first message, a fork, and a round that the provider
// rejected.
func writeBranchedSession(t *testing.T, gateway *client.Client) (conversations []storedSession) {
	request := client.Request{
		Session: "branches", Format: wire.FormatAnthropic, At: time.UnixMilli(synthetic.StartTimeMs), ContextWindow: 20_000,
		Config: &client.Config{Mode: "payback", KeepLastAssistants: new(3)}, Branches: new(client.Branches),
	}
	sendRequest := func(delay time.Duration, model string, history [][]byte, outcome client.Outcome) storedSession {
		request.At, request.Route, request.Messages = request.At.Add(delay), &client.Route{Model: model}, history
		view := gateway.Project(t.Context(), request)
		check.NoError(t, view.Degraded)
		check.NoError(t, gateway.Report(t.Context(), view, outcome))
		return storedSession{
			ID: request.Session, Format: request.Format, TimestampMs: request.At.UnixMilli(),
			HistoryDigest: computeMessagesDigest(history), ViewDigest: computeMessagesDigest(view.Messages()), EventCount: 3, Branch: &view.Branch,
		}
	}
	successOutcome := client.Outcome{Success: true, Usage: &client.Usage{PromptTokens: 9000}}
	otherHistory := append([][]byte{[]byte(`{"role":"user","content":"other work"}`)}, buildAnthropicToolLoop(40)[49:]...)
	sendRequest(0, "a", buildAnthropicToolLoop(12), successOutcome)
	sendRequest(0, "b", otherHistory, successOutcome)
	sendRequest(time.Hour, "a", buildAnthropicToolLoop(13), successOutcome)
	sendRequest(0, "b", otherHistory, client.Outcome{Success: true, Refused: true})
	rewrittenHistory := buildAnthropicToolLoop(14)
	rewrittenHistory[0] = []byte(`{"role":"user","content":"another opening"}`)
	parentConversation := sendRequest(time.Second, "a", rewrittenHistory, successOutcome)
	return []storedSession{parentConversation, sendRequest(0, "a", append(rewrittenHistory[:21:21], []byte(`{"role":"user","content":"try again"}`)), successOutcome)}
}

// writeAutoSession stores a session with handles, token estimator state and ledger entries, and a second session for
// the caller to forget.
func writeAutoSession(t *testing.T, gateway *client.Client) storedSession {
	request := client.Request{
		Tenant: "acme", Format: wire.FormatAnthropic, At: time.UnixMilli(synthetic.StartTimeMs), ContextWindow: 20_000, CacheTTL: "5m", Messages: buildAnthropicToolLoop(12),
		Config: &client.Config{Mode: "auto"}, Tools: []string{"secateur_recall"}, RecallSecret: "the-fixtures-own-secret", Branches: new(client.Branches),
	}
	var view *client.View
	for _, sessionID := range []string{"forgotten", "auto", "auto"} {
		request.Session, request.At = sessionID, request.At.Add(time.Hour)
		view = gateway.Project(t.Context(), request)
		check.NoError(t, view.Degraded)
		check.NoError(t, gateway.Report(t.Context(), view, client.Outcome{Success: true, Usage: &client.Usage{PromptTokens: 9000, CacheWriteTokens: 9000}}))
	}
	handle := regexp.MustCompile(`recall\(\\"(\w+)`).FindSubmatch(bytes.Join(view.Messages(), nil))[1]
	return storedSession{
		ID: request.Session, Format: request.Format, TimestampMs: request.At.UnixMilli(), HistoryDigest: computeMessagesDigest(request.Messages), ViewDigest: computeMessagesDigest(view.Messages()),
		EventCount: 1, Branch: &view.Branch, Handle: string(handle), LedgerRequestCount: 3,
	}
}

func TestWriteStore_CreatesFixture(t *testing.T) {
	if *storeOutputDir == "" {
		t.Skip("requires -write-store")
	}
	check.NoError(t, os.Mkdir(*storeOutputDir, 0o755)) // Fails if the directory exists, so that a released fixture is never overwritten.
	worker, url := startEmbeddedWorker(t, *storeOutputDir)
	conn := connectNATS(t, url)
	gateway := client.New(conn, client.Options{Deadline: requestTimeout})
	var sessions []storedSession
	for _, request := range []client.Request{
		{Session: "agent:main:剪定", Messages: synthetic.GenerateSession(1, 90_000), ContextWindow: 15_000,
			Config: &client.Config{Mode: "cache-ttl", MinPrunableToolChars: new(int64(1000))}},
		{Session: "payback", Format: wire.FormatAnthropic, Messages: buildAnthropicToolLoop(12), ContextWindow: 20_000,
			Config: &client.Config{Mode: "payback", KeepLastAssistants: new(3)}},
	} {
		request.At = time.UnixMilli(synthetic.StartTimeMs)
		sendRequest := func(gateway *client.Client, delay time.Duration) *client.View {
			request.At = request.At.Add(delay)
			view := gateway.Project(t.Context(), request)
			check.NoError(t, view.Degraded)
			return view
		}
		reportSuccess := func(view *client.View) {
			check.NoError(t, gateway.Report(t.Context(), view, client.Outcome{Success: true, StartedAt: request.At, Usage: &client.Usage{PromptTokens: 9000}}))
		}
		check.NoError(t, gateway.Reset(t.Context(), request.Session))
		firstView := sendRequest(gateway, 0)
		reportSuccess(firstView)
		sendRequest(client.New(conn, client.Options{Deadline: requestTimeout}), time.Hour) // This round's view is never sent to the provider.
		reportSuccess(firstView)                                                           // The outcome of the earlier view rolls the round back.
		reportSuccess(sendRequest(gateway, time.Hour))
		request.Messages = append([][]byte{[]byte(`{"role":"user","content":"a preamble"}`)}, request.Messages...)
		lastView := sendRequest(gateway, time.Second)
		reportSuccess(lastView)
		sessions = append(sessions, storedSession{
			ID: request.Session, Format: request.Format, TimestampMs: request.At.UnixMilli(),
			HistoryDigest: computeMessagesDigest(request.Messages), ViewDigest: computeMessagesDigest(lastView.Messages()), EventCount: 3,
		})
	}
	sessions = append(append(sessions, writeBranchedSession(t, gateway)...), writeAutoSession(t, gateway))
	settingsPath := filepath.Join(t.TempDir(), "pool.json5")
	check.NoError(t, os.WriteFile(settingsPath, []byte(`{tenants: {other: {holdout: 0.1}}}`), 0o644))
	testenv.RunSecateur(t, "settings", "set", "--nats-url", url, settingsPath)
	testenv.RunSecateur(t, "forget", "--nats-url", url, "forgotten") // forget also aggregates the ledger.
	worker.Stop()
	sessionsJSON, err := json.MarshalIndent(sessions, "", "  ")
	check.NoError(t, err)
	check.NoError(t, os.WriteFile(filepath.Join(*storeOutputDir, "sessions.json"), append(sessionsJSON, '\n'), 0o644))
	check.NoError(t, os.Remove(filepath.Join(*storeOutputDir, "secateur.lock")))
}
