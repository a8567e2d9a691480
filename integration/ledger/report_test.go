package ledger

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"github.com/secateur/secateur/internal/descriptor"
	"github.com/secateur/secateur/internal/experiment"
	"github.com/secateur/secateur/internal/rollup"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

var initialHistory = []message{{"user", []block{newTextBlock("Go.")}}}

func appendToolCall(history []message, toolName string, fileNumber int) []message {
	id := fmt.Sprint("toolu_", len(history))
	return append(slices.Clip(history),
		message{"assistant", []block{newCallBlock(id, toolName, fmt.Sprintf(`{"path":"%d.go"}`, fileNumber))}},
		message{"user", []block{newResultBlock(id, strings.Repeat(fmt.Sprint("line of ", fileNumber, "\n"), 600))}})
}

func TestExperiment_RepeatedCallsAfterRoundsGiveVerdictHarmed(t *testing.T) {
	for _, shouldRepeat := range []bool{true, false} {
		testFixture := newFixture(t, wire.Config{
			Mode: settings.ModeCacheTTL, Side: settings.SideClient, Holdout: new(0.5), SoftTrimRatio: new(0.001), KeepLastAssistants: new(1),
		})
		testProxy := testFixture.startProxy(time.Minute)
		for i := range 32 {
			history := appendToolCall(appendToolCall(initialHistory, "read", 1), "read", 2)
			testFixture.send(testProxy, fmt.Sprint("s", i), step{0, history})
			history = appendToolCall(history, "read", 3)
			nextFileNumber := 4
			if exchange, sentBody := testFixture.send(testProxy, fmt.Sprint("s", i), step{time.Hour, history}); shouldRepeat && len(exchange.RawBody) < len(sentBody) {
				nextFileNumber = 1
			}
			testFixture.send(testProxy, fmt.Sprint("s", i), step{time.Second, appendToolCall(history, "read", nextFileNumber)})
		}
		testProxy.Wait()
		comparison := experiment.Compare(testFixture.readLedger())
		check.Equal(t, comparison.Summary, comparison.Verdict == experiment.VerdictHarmed, shouldRepeat)
		check.Equal(t, "repeated calls", comparison.Measures[3].IsHarmed, shouldRepeat)
	}
}

func TestSavings_ReportsErrorsRecallsAndMissingUsage(t *testing.T) {
	testFixture := newFixture(t, wire.Config{Mode: settings.ModePayback})
	testProxy, history := testFixture.startProxy(time.Minute), appendToolCall(initialHistory, "read", 1)
	testFixture.shouldFailNext.Store(true)
	testFixture.send(testProxy, "s", step{0, history})
	firstExchange, _ := testFixture.send(testProxy, "s", step{time.Second, history})
	history = appendToolCall(history, descriptor.RecallTool, 1)
	recallExchange, _ := testFixture.send(testProxy, "s", step{time.Second, history})
	history = append(history, message{"assistant", []block{newTextBlock("Done.")}}, message{"user", []block{newTextBlock("More.")}})
	lastExchange, _ := testFixture.send(testProxy, "s", step{time.Second, history})
	testProxy.Wait()
	testFixture.nextRequestHook.Store(new(testProxy.conn.Close))
	testFixture.send(testProxy, "s", step{time.Second, []message{{"user", []block{newTextBlock("A summary.")}}}})

	session := testFixture.readLedger().ListSessions("")[0]
	check.Equal(t, "turns, recalls, compactions", [...]int64{session.TurnCount, session.RecallCount, session.CompactionCount}, [...]int64{2, 1, 1})
	requests := check.Must(rollup.NewReader(testFixture.store).ReadRequests(t.Context(), session.Session, ""))
	check.Equal(t, "baseline cost of a recall", requests[1].BaselineCost, 0)
	check.Equal(t, "the baseline prompt excludes the recalled text", requests[2].BaselineTokens < requests[2].PromptTokens-2000, true)
	check.Equal(t, "requests visible to another tenant", len(check.Must(rollup.NewReader(testFixture.store).ReadRequests(t.Context(), session.Session, "other"))), 0)

	check.Must(testFixture.store.Forget(t.Context(), check.Must(subjects.Encode(session.Session))))
	report := gjson.Parse(testenv.RunSecateur(t, "savings", "--json", "--nats-url", testFixture.pool.URL()))
	check.Equal(t, "counts", report.Get("[total.requests,total.errors,total.missingUsage,groups.0.key]").Raw, `[3,1,1,"team"]`)
	assertNear(t, "cost", report.Get("total.cost").Num, (firstExchange.Cost+recallExchange.Cost+lastExchange.Cost)*dollarsPerToken, 1e-9)
	check.Equal(t, "the saving is negative", report.Get("total.saved").Num < 0, true)
	textReport := testenv.RunSecateur(t, "savings", "--by", "model", "--nats-url", testFixture.pool.URL())
	if t.Log(textReport); !strings.Contains(textReport, "Usage is missing for 1 request") || !strings.Contains(textReport, model) {
		t.Errorf("savings output lacks the model %q or the warning about 1 request with missing usage", model)
	}
}
