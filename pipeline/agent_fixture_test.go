package pipeline_test

import (
	"encoding/json"
	"fmt"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"github.com/secateur/secateur/internal/engine"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/pipeline"
)

// agentLoop simulates an agent in mode payback, with a provider that reports token usage.
type agentLoop struct {
	t       *testing.T
	engine  engine.Engine
	state   *pipeline.State
	request wire.Request
	history wire.Messages

	// computeUsage converts the size of a view into the usage that the provider reports.
	computeUsage func(sizeChars int64) *wire.Usage
	view         [][]byte
	answer       wire.Answer
	events       []wire.Event
	// prefixChangeCount counts the requests that changed a message of the previous request.
	prefixChangeCount int
	peakTokens        int64
}

func newAgentLoop(t *testing.T) *agentLoop {
	agent := &agentLoop{t: t, state: new(pipeline.State), request: wire.Request{TimestampMs: 1_800_000_000_000, Format: wire.FormatAnthropic}}
	agent.engine.Defaults.Mode = "payback"
	agent.computeUsage = func(sizeChars int64) *wire.Usage {
		tokens := 10_000 + sizeChars*10/29
		return &wire.Usage{PromptTokens: tokens, CacheReadTokens: tokens / 2}
	}
	agent.appendMessage("user", `"Go."`)
	return agent
}

func (a *agentLoop) appendMessage(role, content string) {
	a.history = append(a.history, fmt.Appendf(nil, `{"role":%q,"content":%s}`, role, content))
}

// appendToolCall appends a tool call and its result, and returns the result's index.
func (a *agentLoop) appendToolCall(tool, path, output string, isError bool) int {
	id := len(a.history)
	text, _ := json.Marshal(fmt.Sprint(id, " ", output))
	a.appendMessage("assistant", fmt.Sprintf(`[{"type":"tool_use","id":"c%d","name":%q,"input":{"path":%q}}]`, id, tool, path))
	a.appendMessage("user", fmt.Sprintf(`[{"type":"tool_result","tool_use_id":"c%d","is_error":%v,"content":%s}]`, id, isError, text))
	return id + 1
}

func (a *agentLoop) appendReads(count, sizeChars int) *agentLoop {
	for range count {
		a.appendToolCall("read", "main.go", strings.Repeat("x", sizeChars), false)
	}
	return a
}

// sendRequest advances the clock by delay, sends the history and reports a successful outcome.
func (a *agentLoop) sendRequest(delay time.Duration) wire.Reason {
	a.t.Helper()
	a.request.TimestampMs, a.request.Messages, a.request.IncludeView = a.request.TimestampMs+delay.Milliseconds(), a.history, true
	step, err := a.engine.DecideRequest(a.state, &a.request, 0, a.request.TimestampMs)
	if err != nil {
		a.t.Fatal(err)
	}
	view := [][]byte(step.Answer.Messages)
	if a.view != nil && (len(view) < len(a.view) || !reflect.DeepEqual(view[:len(a.view)], a.view)) {
		a.prefixChangeCount++
	}
	a.view, a.answer, a.events = view, step.Answer, step.Events
	usage := a.computeUsage(step.Answer.CharsAfter)
	if usage != nil {
		a.peakTokens = max(a.peakTokens, usage.PromptTokens)
	}
	if step, err = a.engine.DecideOutcome(step.NextState, &wire.Outcome{Success: new(true), Usage: usage}, a.request.TimestampMs); err != nil {
		a.t.Fatal(err)
	}
	a.state = step.NextState
	return a.answer.Reason
}

func (a *agentLoop) assertDecision(delay time.Duration, expectedReason wire.Reason, expectedTrigger string) {
	a.t.Helper()
	if actual := a.sendRequest(delay); actual != expectedReason || a.answer.Payback.Trigger != expectedTrigger {
		a.t.Fatalf("got reason %s with payback %+v, expected %s with trigger %q", actual, a.answer.Payback, expectedReason, expectedTrigger)
	}
}

// countRequestsUntilRound repeats the request on a warm cache until a round runs. It returns the request count, at most
// maxRequests.
func (a *agentLoop) countRequestsUntilRound(maxRequests int) int {
	a.t.Helper()
	for count := 1; count < maxRequests; count++ {
		if a.sendRequest(time.Second) == wire.ReasonPruned {
			return count
		}
	}
	return maxRequests
}

func (a *agentLoop) extractViewResult(index int) string {
	return gjson.GetBytes(a.view[index], "content.0.content").Str
}

func (a *agentLoop) isEdited(index int) bool {
	return string(a.view[index]) != string(a.history[index])
}
