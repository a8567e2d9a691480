package dashboard

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/secateur/secateur/internal/engine"
	"github.com/secateur/secateur/internal/ledger"
	"github.com/secateur/secateur/internal/rollup"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// appendLedgerEntries commits one record with entries, each as one request that costs one dollar.
func appendLedgerEntries(t testing.TB, poolStore *store.Store, sessionID string, entries ...ledger.Entry) {
	nowMs := time.Now().UnixMilli()
	for i := range entries {
		entry := &entries[i]
		if entry.RequestCount, entry.Cost = 1, 1; entry.FirstRequestMs == 0 {
			entry.FirstRequestMs = nowMs
		}
		entry.LastRequestMs = entry.FirstRequestMs
	}
	storedSession := check.Must(poolStore.Load(t.Context(), check.Must(subjects.Encode(sessionID))))
	step := check.Must(new(engine.Engine).DecideRequest(storedSession.State, &wire.Request{Messages: [][]byte{[]byte(`{"role":"user","content":"go"}`)}}, 0, nowMs))
	step.Entries = entries
	check.NoError(t, poolStore.Append(t.Context(), storedSession, &step))
}

// BenchmarkAMillionRequests times each page, and the `secateur savings` process, on a pool with 20,000 sessions of 50
// requests.
func BenchmarkAMillionRequests(b *testing.B) {
	const sessionCount, requestCount = 20_000, 50
	fixture := newFixture(b)
	fixture.startGateway(wire.Config{}).runScenario(scenario{tenant: "team-1", id: "long", model: sonnetModel, startAge: 20 * time.Hour, calls: generateToolCalls(100, 1)})
	poolStore, now := fixture.openStore(), time.Now()
	for i := range sessionCount {
		entries := make([]ledger.Entry, requestCount)
		for requestIndex := range entries {
			entries[requestIndex] = ledger.Entry{
				Tenant: fmt.Sprint("team-", i%20), Model: sonnetModel, Group: []string{"control", "treated"}[min(1, i%10)], Reason: wire.ReasonWarm,
				FirstRequestMs: now.Add(time.Duration(2*(i-sessionCount)+requestIndex-requestCount) * time.Minute).UnixMilli(),
				BaselineCost:   1.25, PromptTokens: 90_000, ReadTokens: 88_000, WriteTokens: 2000, BaselineTokens: 120_000, TurnCount: int64(requestIndex % 2),
			}
		}
		appendLedgerEntries(b, poolStore, fmt.Sprintf("team-%d/00000000-0000-4000-8000-%012d", i%20, i), entries...)
	}
	check.NoError(b, rollup.Aggregate(b.Context(), poolStore.LedgerShards()[0]))

	baseURL, sessionPath := fixture.startDashboard(Options{ShowLevel: ShowContent}), buildSessionLink("team-1/long")
	_, body := fetchPage(baseURL + sessionPath)
	_, resultID, _ := strings.Cut(body, "&amp;result=")
	resultID, _, _ = strings.Cut(resultID, `"`)
	checkPage := func(b *testing.B, address, expected string) {
		status, body := fetchPage(address)
		check.Equal(b, "status", status, http.StatusOK)
		assertContains(b, address, body, expected)
	}
	for _, testCase := range []struct{ name, path, expected string }{
		{"overview", "", "1,000,101"}, {"sessions", "sessions?sort=saved", "20,001 sessions"}, {"search", "sessions?q=019999", "1 session found"},
		{"experiment", "experiment", "18,000 treated"}, {"health", "health", "20,000 sessions"}, {"session", sessionPath, "Round 1"},
		{"result", buildLink("result", "id", "team-1/long", "result", resultID), "line of output"},
	} {
		b.Run(testCase.name, func(b *testing.B) {
			for b.Loop() {
				checkPage(b, baseURL+testCase.path, testCase.expected)
			}
		})
	}
	b.Run("overview-uncached", func(b *testing.B) {
		for b.Loop() {
			checkPage(b, fixture.startDashboard(Options{}), "1,000,101")
		}
	})
	for _, dimension := range []string{"tenant", "session"} {
		b.Run("savings-by-"+dimension, func(b *testing.B) {
			testenv.BuildProgram(b, "secateur")
			for b.Loop() {
				assertContains(b, "savings", testenv.RunSecateur(b, "savings", "--by", dimension, "--nats-url", fixture.pool.URL()), "1,000,101")
			}
		})
	}
}
