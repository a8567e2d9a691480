package integration

import (
	"fmt"
	"math"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/secateur/secateur/internal/agentlog"
	"github.com/secateur/secateur/internal/bootstrap"
	"github.com/secateur/secateur/internal/proxy"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/simulate"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/fakeprovider"
	"github.com/secateur/secateur/internal/testkit/playback"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/testkit/testpool"
	"github.com/secateur/secateur/internal/wire"
)

// fakePrices are the fake provider's prices, with input at one dollar per million tokens.
var fakePrices = settings.Table{"claude": {InputPrice: new(1.0), ReadPrice: new(0.1)}}

// costScenario is a configuration for playing a session. An empty mode means that no proxy is used.
type costScenario struct{ mode, model, cacheTTL string }

// playSession returns the session with the usage that the provider reported, its cost, and whether server-side clearing
// removed any result.
func (s costScenario) playSession(t *testing.T, session *agentlog.Session) (playedSession *agentlog.Session, costUSD float64, hasServerClearing bool, err error) {
	clock, completedExchanges := new(playback.Clock), make(chan fakeprovider.Exchange, 8)
	upstream := httptest.NewServer(&fakeprovider.Provider{Now: clock.Now, DisableRecording: true, OnExchangeEnd: func(exchange fakeprovider.Exchange) { completedExchanges <- exchange }})
	defer upstream.Close()
	accumulateCost := func() {
		exchange := <-completedExchanges
		costUSD, hasServerClearing = costUSD+exchange.Cost/1e6, hasServerClearing || exchange.ClearedResultCount > 0
	}
	agent := playback.Agent{URL: upstream.URL, Model: s.model, CacheTTL: s.cacheTTL, Clock: clock, WaitForOutcome: accumulateCost}
	if s.mode != "" {
		pool := testpool.Start(t, bootstrap.Options{Defaults: settings.Defaults{Models: fakePrices}})
		defer pool.Close()
		gateway, err := proxy.New(proxy.Options{
			Conn: pool.Connect(), AnthropicURL: upstream.URL, OpenAIURL: upstream.URL, Now: clock.Now, Deadline: time.Minute,
			Settings: settings.Defaults{Config: wire.Config{Mode: s.mode}, Models: fakePrices},
		})
		check.NoError(t, err)
		handlerDone := make(chan struct{}, 1)
		proxyServer := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			defer func() { handlerDone <- struct{}{} }()
			gateway.ServeHTTP(w, r)
		}))
		defer proxyServer.Close()
		// Wait until each outcome is stored before the next request, as happens with a real agent's delay between
		// requests.
		agent.URL, agent.WaitForOutcome = proxyServer.URL, func() { <-handlerDone; gateway.Wait(); accumulateCost() }
		agent.Header = http.Header{"X-Claude-Code-Session-Id": {"billed"}}
	}
	playedSession, err = agent.Play(t.Context(), session)
	return playedSession, costUSD, hasServerClearing, err
}

// checkPrediction compares the cost of baselineSession through the proxy, and baselineCost, with the simulator's
// predictions. Both must be within 3%.
func (s costScenario) checkPrediction(t *testing.T, baselineSession *agentlog.Session, baselineCost float64) (actualCost float64, hasServerClearing bool) {
	t.Helper()
	for i := range baselineSession.Requests {
		baselineSession.Requests[i].Model = s.model
	}
	simulation, err := simulate.Replay(t.Context(), baselineSession, &simulate.Options{Defaults: settings.Defaults{Models: fakePrices}})
	check.NoError(t, err)
	_, actualCost, hasServerClearing, err = s.playSession(t, baselineSession)
	check.NoError(t, err)
	predictedTotals := simulate.Modes[slices.IndexFunc(simulate.Modes, func(policy simulate.Policy) bool { return policy.Name == s.mode })].SelectCostTotals(simulation.Totals)
	t.Logf("%v: actual $%.4f, predicted $%.4f (%+.2f%%) in %d rounds; baseline actual $%.4f, predicted $%.4f",
		s, actualCost, predictedTotals.Cost, 100*(actualCost/predictedTotals.Cost-1), predictedTotals.RoundCount, baselineCost, simulation.Baseline.Cost)
	if math.Abs(actualCost/predictedTotals.Cost-1) > 0.03 || math.Abs(baselineCost/simulation.Baseline.Cost-1) > 0.03 {
		t.Errorf("%s, %v: actual or baseline cost differs from the prediction by more than 3%%", baselineSession.Name, s)
	}
	return actualCost, hasServerClearing
}

const clientPruningModel, serverClearingModel = "claude-sonnet-4-6", "claude-opus-5-5"

func buildToolLoopWithPause() *agentlog.Session {
	session, random := &agentlog.Session{Name: "generated", Format: "anthropic"}, rand.New(rand.NewPCG(1, 2))
	nextRequest := agentlog.Request{StartedAtMs: 1_800_000_000_000, NewMessages: [][]byte{[]byte(`{"role":"user","content":"Find the bug."}`)}, Usage: agentlog.Usage{PromptTokens: 8000}}
	for i := range 50 {
		if session.Requests = append(session.Requests, nextRequest); i == 35 {
			nextRequest.StartedAtMs += 900_000
		}
		nextRequest = agentlog.Request{StartedAtMs: nextRequest.StartedAtMs + 20_000, PrefixLength: 1 + 2*i, NewMessages: [][]byte{
			fmt.Appendf(nil, `{"role":"assistant","content":[{"type":"tool_use","id":"toolu_%d","name":"read","input":{"path":"src/%[1]d.go"}}]}`, i),
			fmt.Appendf(nil, `{"role":"user","content":[{"type":"tool_result","tool_use_id":"toolu_%d","content":%q}]}`,
				i, strings.Repeat(fmt.Sprintf("line of file %d\n", i), 10+random.IntN(700))),
		}}
	}
	return session
}

func TestSimulatePredictsCost_GeneratedSessionMatchesProxy(t *testing.T) {
	for _, scenario := range []costScenario{{"payback", clientPruningModel, "5m"}, {"auto", clientPruningModel, "1h"}, {"auto", serverClearingModel, "5m"}} {
		baselineSession, baselineCost, _, err := costScenario{"", scenario.model, scenario.cacheTTL}.playSession(t, buildToolLoopWithPause())
		check.NoError(t, err)
		if actualCost, hasServerClearing := scenario.checkPrediction(t, baselineSession, baselineCost); actualCost > 0.95*baselineCost || hasServerClearing != (scenario.model == serverClearingModel) {
			t.Errorf("%v: cost = $%.4f, baseline = $%.4f, server-side clearing = %v; expected a saving of at least 5%% and clearing only for serverClearingModel", scenario, actualCost, baselineCost, hasServerClearing)
		}
	}
}

func TestSimulatePredictsCost_TenRealSessionsMatchProxy(t *testing.T) {
	if !*isLongRun {
		t.Skip("needs -long")
	}
	files, _ := agentlog.Find(testenv.FindCorpusFile(t, "sample"))
	playedCount, serverClearingCount := 0, 0
	for _, file := range files {
		// Use the first ten sessions that are long enough for a round and that the strict fake provider accepts as
		// logged.
		session := &check.Must(agentlog.Read(file))[0]
		if requestCount := len(session.Requests); requestCount < 40 || requestCount > 80 {
			continue
		}
		cacheTTL := []string{"5m", "1h"}[playedCount%2]
		baselineSession, baselineCost, _, err := costScenario{"", clientPruningModel, cacheTTL}.playSession(t, session)
		if err != nil {
			t.Logf("skipping session: %v", err)
			continue
		}
		costScenario{"auto", clientPruningModel, cacheTTL}.checkPrediction(t, baselineSession, baselineCost)
		if _, hasServerClearing := (costScenario{"auto", serverClearingModel, cacheTTL}).checkPrediction(t, baselineSession, baselineCost); hasServerClearing {
			serverClearingCount++
		}
		if playedCount++; playedCount == 10 {
			break
		}
	}
	if playedCount < 10 || serverClearingCount < 3 {
		t.Errorf("played %d sessions, %d with server-side clearing; expected 10 and at least 3", playedCount, serverClearingCount)
	}
}
