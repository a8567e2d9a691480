package ledger

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"net/http"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/secateur/secateur/internal/rollup"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/fakeprovider"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/kv"
)

func TestLedger_MatchesProviderCostOnSampleSessions(t *testing.T) {
	if !*shouldRunLongTests {
		t.Skip("requires the -long flag")
	}
	sessions := loadSampleSessions(t, 20, 60)
	baselineCostByTime, predictedSaving := replayInObserveMode(t, sessions)
	testFixture := newFixture(t, wire.Config{Mode: settings.ModeAuto})
	exchangesByTime := replayWithKills(testFixture, sessions)

	var actualCost, recordedCost, recordedBaselineCost, baselineCost float64
	for offsetMs, exchange := range exchangesByTime {
		actualCost, baselineCost = actualCost+exchange.Cost*dollarsPerToken, baselineCost+baselineCostByTime[offsetMs]
	}
	servedCount, fullLedger := len(exchangesByTime), testFixture.readLedger()
	for _, session := range fullLedger.ListSessions("") {
		for _, entry := range check.Must(rollup.NewReader(testFixture.store).ReadRequests(t.Context(), session.Session, "team")) {
			exchange, found := exchangesByTime[entry.FirstRequestMs-testFixture.startMs]
			if delete(exchangesByTime, entry.FirstRequestMs-testFixture.startMs); !found {
				t.Fatalf("ledger entry is a duplicate or matches no served request: %+v", entry)
			}
			providerUsage := exchange.Usage
			check.Equal(t, "tokens", [...]int64{entry.PromptTokens, entry.ReadTokens, entry.WriteTokens, entry.LongWriteTokens, entry.OutputTokens},
				[...]int64{int64(providerUsage.PromptTokens()), int64(providerUsage.CacheReadTokens), int64(providerUsage.CacheWriteTokens()), int64(providerUsage.LongWriteTokens), int64(providerUsage.OutputTokens)})
			assertNear(t, "request cost", entry.Cost, exchange.Cost*dollarsPerToken, 1e-9)
			recordedCost, recordedBaselineCost = recordedCost+entry.Cost, recordedBaselineCost+baselineCostByTime[entry.FirstRequestMs-testFixture.startMs]
		}
	}
	total, saving := fullLedger.ComputeTotal(), 1-actualCost/baselineCost
	t.Logf("%d served, %d missing, %d degraded, %d errors, %d rounds; baseline estimated $%.3f, measured $%.3f; saved %.1f%%, predicted %.1f%%",
		servedCount, total.MissingUsageCount, total.DegradedCount, total.ErrorCount, total.RoundCount, total.BaselineCost, recordedBaselineCost, 100*saving, 100*predictedSaving)
	check.Equal(t, "requests", total.RequestCount, int64(servedCount-len(exchangesByTime)))
	check.Equal(t, "missing usage count", total.MissingUsageCount, int64(len(exchangesByTime)))
	if 100*len(exchangesByTime) >= servedCount || total.RoundCount == 0 {
		t.Errorf("%d of %d requests lack usage after %d rounds, expected under 1%% and at least 1 round", len(exchangesByTime), servedCount, total.RoundCount)
	}
	assertNear(t, "cost", total.Cost, recordedCost, 1e-6)
	assertNear(t, "baseline cost", total.BaselineCost, recordedBaselineCost, 0.03*recordedBaselineCost)
	assertNear(t, "predicted saving", predictedSaving, saving, 0.03)

	assertTotalsUnchanged := func(operation string) {
		currentTotal := testFixture.readLedger().ComputeTotal()
		check.Equal(t, "requests after "+operation, currentTotal.RequestCount, total.RequestCount)
		assertNear(t, "cost after "+operation, currentTotal.Cost, total.Cost, 1e-6)
		assertNear(t, "baseline cost after "+operation, currentTotal.BaselineCost, total.BaselineCost, 1e-6)
	}
	testenv.RunSecateur(t, "forget", fullLedger.ListSessions("")[0].Session, "--nats-url", testFixture.pool.URL())
	assertTotalsUnchanged("forget")
	check.NoError(t, check.Must(jetstream.New(testFixture.pool.Connect())).DeleteKeyValue(t.Context(), kv.Bucket))
	if _, stderr, exitCode := testenv.Run(t, "replayer", "--nats-url", testFixture.pool.URL()); exitCode != 0 {
		t.Fatal(stderr)
	}
	assertTotalsUnchanged("replayer")
	check.Equal(t, "expired session count", check.Must(testFixture.store.Expire(t.Context(), time.Nanosecond)), len(sessions)-1)
	assertTotalsUnchanged("retention")
}

// replayInObserveMode returns each request's baseline cost, keyed by milliseconds since the fixture's start, and the
// saving that the ledger predicts as a fraction of the total.
func replayInObserveMode(t *testing.T, sessions [][]step) (costByTime map[int64]float64, predictedSaving float64) {
	testFixture := newFixture(t, wire.Config{Mode: settings.ModeAuto, Observe: new(true)})
	testProxy, costByTime, totalCost := testFixture.startProxy(time.Minute), map[int64]float64{}, 0.0
	for i, steps := range sessions {
		for _, currentStep := range steps {
			exchange, sentBody := testFixture.send(testProxy, fmt.Sprint("s", i), currentStep)
			if !bytes.Equal(exchange.RawBody, sentBody) {
				t.Fatal("the provider received a changed body, expected the original in observe mode")
			}
			costByTime[exchange.Time.UnixMilli()-testFixture.startMs], totalCost = exchange.Cost*dollarsPerToken, totalCost+exchange.Cost*dollarsPerToken
		}
	}
	testProxy.Wait()
	total := testFixture.readLedger().ComputeTotal()
	assertNear(t, "observed cost", total.ObservedCounts.Cost, totalCost, 1e-6)
	check.Equal(t, "actual saving of observed sessions", total.ComputeSaving(), 0)
	return costByTime, total.PredictSaving() / totalCost
}

// replayWithKills replays sessions through two proxies and three workers. It kills and replaces a worker every
// workerKillInterval requests, and disconnects and replaces a proxy every proxyKillInterval requests. It returns the
// exchanges that the provider served, keyed by milliseconds since the fixture's start.
func replayWithKills(testFixture *fixture, sessions [][]step) map[int64]fakeprovider.Exchange {
	const deadline, workerKillInterval, proxyKillInterval = 2 * time.Second, 90, 170
	testFixture.pool.RestartWorkers(0)
	var workers [3]*testenv.Process
	for i := range workers {
		workers[i], _ = testenv.StartWorker(testFixture, "--nats-url", testFixture.pool.URL())
	}
	proxies := [2]*proxyInstance{testFixture.startProxy(deadline), testFixture.startProxy(deadline)}
	exchangesByTime, random, sentCount := map[int64]fakeprovider.Exchange{}, rand.New(rand.NewPCG(1, 2)), 0
	for i, steps := range sessions {
		for _, currentStep := range steps {
			sentCount++
			proxyIndex, workerIndex := random.IntN(2), random.IntN(3)
			var killGroup sync.WaitGroup
			if delay := time.Duration(random.IntN(8000)) * time.Microsecond; sentCount%workerKillInterval == 0 {
				killGroup.Go(func() { time.Sleep(delay); workers[workerIndex].Kill() })
			} else if sentCount%proxyKillInterval == 0 {
				testFixture.nextRequestHook.Store(new(proxies[proxyIndex].conn.Close))
			}
			if exchange, _ := testFixture.send(proxies[proxyIndex], fmt.Sprint("s", i), currentStep); exchange.Status == http.StatusOK {
				exchange.Request = fakeprovider.Request{}
				exchangesByTime[exchange.Time.UnixMilli()-testFixture.startMs] = exchange
			}
			if killGroup.Wait(); sentCount%workerKillInterval == 0 {
				workers[workerIndex], _ = testenv.StartWorker(testFixture, "--nats-url", testFixture.pool.URL())
			} else if sentCount%proxyKillInterval == 0 {
				proxies[proxyIndex] = testFixture.startProxy(deadline)
			}
		}
	}
	proxies[0].Wait()
	proxies[1].Wait()
	return exchangesByTime
}
