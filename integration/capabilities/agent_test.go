// Package capabilities tests mode auto through a real proxy and pool. An agent plays a session, and the tests compare
// the costs that the fake provider reports for it.
package capabilities

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"github.com/secateur/secateur/internal/proxy"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/fakeprovider"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/testkit/testpool"
	"github.com/secateur/secateur/internal/wire"
)

func TestMain(m *testing.M) { testenv.Main(m) }

const nonBindingModel, bindingModel = "claude-sonnet-4-6", "claude-opus-5-6"

// agentProfile is an agent's model and cache breakpoint layout. On the Messages API the agent sets breakpoints on both
// system blocks and on its last messageBreakpointCount messages.
type agentProfile struct {
	model                  string
	messageBreakpointCount int
}

var (
	claudeCode, claudeCodeServerClearing = agentProfile{nonBindingModel, 1}, agentProfile{bindingModel, 1}
	opencode, opencodeServerClearing     = agentProfile{nonBindingModel, 2}, agentProfile{bindingModel, 2}
	codex                                = agentProfile{model: "gpt-5.6"}
)

var sessionCounter atomic.Int64

// agent simulates one session, with its own fake provider, proxy and clock.
type agent struct {
	agentProfile
	t                      *testing.T
	pool                   *testpool.Pool
	sessionID, upstreamURL string
	proxyURL               string
	waitForOutcomes        func()
	provider               *fakeprovider.Provider
	elapsedNs              atomic.Int64
	messages               []string // the placeholder MARK shows where a cache breakpoint can go
	totalCost              float64
	steps                  []step
}

// step is the provider's record of one request, with the proxy's response headers.
type step struct {
	fakeprovider.Exchange
	reason               string
	disabledCapabilities []string
}

func newAgent(t *testing.T, pool *testpool.Pool, profile agentProfile, mode string, faults fakeprovider.Faults) *agent {
	a := &agent{agentProfile: profile, t: t, pool: pool, sessionID: fmt.Sprint("s", sessionCounter.Add(1)), messages: []string{`{"role":"user","content":"Do the task."}`}}
	a.provider = &fakeprovider.Provider{Now: a.now, Faults: faults, Script: func(fakeprovider.Request) fakeprovider.Reply {
		return fakeprovider.Reply{Thinking: "Next."}
	}}
	server := httptest.NewServer(a.provider)
	t.Cleanup(server.Close)
	a.upstreamURL = server.URL
	a.startProxy(mode)
	return a
}

func (a *agent) now() time.Time { return time.Unix(1_800_000_000, a.elapsedNs.Load()) }

func (a *agent) startProxy(mode string) {
	handler := check.Must(proxy.New(proxy.Options{
		Conn: a.pool.Connect(), AnthropicURL: a.upstreamURL, OpenAIURL: a.upstreamURL, Deadline: 20 * time.Second, Now: a.now,
		Settings: settings.Defaults{Config: wire.Config{Mode: mode}},
	}))
	server := httptest.NewServer(handler)
	a.t.Cleanup(server.Close)
	a.proxyURL, a.waitForOutcomes = server.URL, handler.Wait
}

func (a *agent) buildRequest() (fakeprovider.API, string) {
	const breakpoint = `,"cache_control":{"type":"ephemeral"}`
	systemPrompt, messages := strings.Repeat("Be careful. ", 400), slices.Clone(a.messages)
	for i := range messages {
		if i >= len(messages)-a.messageBreakpointCount {
			messages[i] = strings.Replace(messages[i], "MARK", breakpoint, 1)
		}
	}
	history := strings.ReplaceAll(strings.Join(messages, ","), "MARK", "")
	if a.agentProfile == codex {
		return fakeprovider.Responses, fmt.Sprintf(`{"model":%q,"instructions":%q,"tools":[{"type":"function","name":"Bash"}],"input":[%s]}`, a.model, systemPrompt, history)
	}
	return fakeprovider.Messages, fmt.Sprintf(`{"model":%q,"stream":false,"thinking":{"type":"adaptive"},"tools":[{"name":"Bash"},{"name":"TodoWrite"}],`+
		`"system":[{"type":"text","text":"An agent."%s},{"type":"text","text":%q%[2]s}],"messages":[%[4]s]}`, a.model, breakpoint, systemPrompt, history)
}

// runSteps sends stepCount requests 40 seconds apart, each with one more tool result. Every third result is a to-do
// list.
func (a *agent) runSteps(stepCount int) *agent {
	a.t.Helper()
	for range stepCount {
		a.elapsedNs.Add(int64(40 * time.Second))
		path, body := a.buildRequest()
		request := check.Must(http.NewRequest(http.MethodPost, a.proxyURL+string(path), strings.NewReader(body)))
		request.Header = http.Header{"Authorization": {"Bearer key"}, "X-Secateur-Session": {a.sessionID}}
		response, err := http.DefaultClient.Do(request)
		check.NoError(a.t, err)
		responseBody := check.Must(io.ReadAll(response.Body))
		check.NoError(a.t, response.Body.Close())
		exchanges, stepIndex := a.provider.Wait(), len(a.steps)
		currentStep := step{exchanges[len(exchanges)-1], response.Header.Get("X-Secateur-Reason"), response.Header.Values("X-Secateur-Given-Up")}
		if response.StatusCode != http.StatusOK || len(exchanges) != stepIndex+1 || currentStep.DroppedThinkingCount > 0 {
			a.t.Fatalf("request %d: status %d, %d thinking blocks dropped, rejection %q; expected status 200 in one attempt with none dropped", stepIndex, response.StatusCode, currentStep.DroppedThinkingCount, exchanges[stepIndex].Rejection)
		}
		a.steps, a.totalCost = append(a.steps, currentStep), a.totalCost+currentStep.Cost
		toolName, output := "Bash", strings.Repeat(fmt.Sprintf("a line of the output number %d. ", stepIndex), 250)
		if stepIndex%3 == 2 {
			toolName, output = "TodoWrite", "Noted."
		}
		if a.agentProfile == codex {
			a.messages = append(a.messages, fmt.Sprintf(`{"type":"function_call","call_id":"c%d","name":%q,"arguments":"{}"}`, stepIndex, toolName),
				fmt.Sprintf(`{"type":"function_call_output","call_id":"c%d","output":%q}`, stepIndex, output))
			continue
		}
		a.messages = append(a.messages,
			fmt.Sprintf(`{"role":"assistant","content":[%s,{"type":"tool_use","id":"c%d","name":%q,"input":{}MARK}]}`, gjson.GetBytes(responseBody, "content.0").Raw, stepIndex, toolName),
			fmt.Sprintf(`{"role":"user","content":[{"type":"tool_result","tool_use_id":"c%d","content":%qMARK}]}`, stepIndex, output))
	}
	return a
}

func (a *agent) lastStep() step { return a.steps[len(a.steps)-1] }

// listRoundIndexes returns the indexes of the requests that opened a round.
func (a *agent) listRoundIndexes() (indexes []int) {
	for i, recordedStep := range a.steps {
		if recordedStep.reason == string(wire.ReasonPruned) {
			indexes = append(indexes, i)
		}
	}
	return indexes
}
