// Package conversations runs black-box tests of proxies that serve many conversations under few session IDs. A fleet
// holds the pool and starts proxies, an agent plays one conversation, and a simulation interleaves conversations at
// random.
package conversations

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/fakeprovider"
	"github.com/secateur/secateur/internal/testkit/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

const (
	nonBindingModel = "claude-sonnet-4-6"
	bindingModel    = "claude-opus-5-6"
	chatModel       = "local"

	// The proxy forwards these headers, which identify a request to the fake provider and select an injected fault.
	requestIDHeader  = "X-Test-Serial"
	faultHeader      = "X-Test-Mishap"
	faultRejectEdits = "refuse edits"
	faultOverloaded  = "overloaded"
)

// upstream is a fake provider with a test-controlled clock. It records the body of every attempt.
type upstream struct {
	t              *testing.T
	provider       *fakeprovider.Provider
	upstreamURL    string
	elapsedNs      atomic.Int64
	requestCounter atomic.Int64

	nextRequestHook atomic.Pointer[func()]

	mu                sync.Mutex
	bodiesByRequestID map[string][][]byte
}

func newUpstream(t *testing.T) *upstream {
	testUpstream := &upstream{t: t, bodiesByRequestID: map[string][][]byte{}}
	testUpstream.provider = &fakeprovider.Provider{Now: testUpstream.now, Script: func(request fakeprovider.Request) fakeprovider.Reply {
		switch fault := request.Header.Get(faultHeader); {
		case fault == faultOverloaded:
			return fakeprovider.Reply{Status: 529}
		case fault == faultRejectEdits && countEdits(request.Body) > 0:
			return fakeprovider.Reply{Status: http.StatusBadRequest, Text: "this body was tampered with"}
		}
		return fakeprovider.Reply{Thinking: "Thought " + request.Header.Get(requestIDHeader)}
	}}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if hook := testUpstream.nextRequestHook.Swap(nil); hook != nil {
			(*hook)()
		}
		body, _ := io.ReadAll(r.Body)
		testUpstream.mu.Lock()
		testUpstream.bodiesByRequestID[r.Header.Get(requestIDHeader)] = append(testUpstream.bodiesByRequestID[r.Header.Get(requestIDHeader)], body)
		testUpstream.mu.Unlock()
		r.Body = io.NopCloser(bytes.NewReader(body))
		testUpstream.provider.ServeHTTP(w, r)
	}))
	t.Cleanup(server.Close)
	testUpstream.upstreamURL = server.URL
	return testUpstream
}

func (u *upstream) now() time.Time {
	return time.UnixMilli(1_800_000_000_000).Add(time.Duration(u.elapsedNs.Load()))
}

func (u *upstream) advanceClock(duration time.Duration) { u.elapsedNs.Add(int64(duration)) }

// setNextRequestHook registers hook to run once, when the next request reaches the provider.
func (u *upstream) setNextRequestHook(hook func()) { u.nextRequestHook.Store(&hook) }

// countEdits returns the number of trim notes, placeholders and stubs in body.
func countEdits(body []byte) (count int) {
	for _, prefix := range []string{"[Tool result trimmed", "[Old tool result", "[Removed "} {
		count += bytes.Count(body, []byte(prefix))
	}
	return count
}

// agent simulates one conversation. Like Claude Code it moves a cache breakpoint to its last message, and like a local
// model server it gives every tool call the ID call_0.
type agent struct {
	*upstream
	sessionID, model, toolName string
	// subAgentID, if set, is sent as X-Claude-Code-Agent-Id.
	subAgentID string
	// extraMembers holds additional JSON members of the body, each followed by a comma.
	extraMembers string
	// messages contain the placeholder MARK where a cache breakpoint can go.
	messages []string
	// requestLengths holds the message count of each earlier request.
	requestLengths []int
	// thinkingBlock is the first content block of the provider's last reply.
	thinkingBlock string
}

func (u *upstream) newAgent(sessionID, model, prompt string) *agent {
	createdAgent := &agent{upstream: u, sessionID: sessionID, model: model, toolName: "read"}
	return createdAgent.addUserMessage(prompt)
}

// forkAt returns a new conversation that starts with the first messageCount messages of a.
func (a *agent) forkAt(messageCount int) *agent {
	return &agent{upstream: a.upstream, sessionID: a.sessionID, model: a.model, toolName: a.toolName, messages: slices.Clone(a.messages[:messageCount])}
}

func (a *agent) addUserMessage(text string) *agent {
	a.messages = append(a.messages, fmt.Sprintf(`{"role":"user","content":[{"type":"text","text":%qMARK}]}`, text))
	return a
}

func (a *agent) addAssistantMessage(text string) *agent {
	a.messages = append(a.messages, fmt.Sprintf(`{"role":"assistant","content":[%s{"type":"text","text":%q}]}`, a.takeThinking(), text))
	return a
}

func (a *agent) takeThinking() (block string) {
	block, a.thinkingBlock = a.thinkingBlock, ""
	return block
}

// addReadCall appends a tool call and its result of about 1,500 characters.
func (a *agent) addReadCall(fileName string) *agent {
	output := strconv.Quote(strings.Repeat(fmt.Sprintf("%-24s\n", "a line of "+fileName), 60))
	if a.model == chatModel {
		a.messages = append(a.messages,
			fmt.Sprintf(`{"role":"assistant","tool_calls":[{"id":"call_0","type":"function","function":{"name":"read","arguments":"{\"path\":\"%s\"}"}}]}`, fileName),
			`{"role":"tool","tool_call_id":"call_0","content":`+output+`}`)
		return a
	}
	a.messages = append(a.messages,
		fmt.Sprintf(`{"role":"assistant","content":[%s{"type":"tool_use","id":"call_0","name":"read","input":{"path":%q}}]}`, a.takeThinking(), fileName),
		`{"role":"user","content":[{"type":"tool_result","tool_use_id":"call_0","content":`+output+`MARK}]}`)
	return a
}

const cacheBreakpoint = `,"cache_control":{"type":"ephemeral"}`

func (a *agent) buildRequest() (path, body string) {
	messages := strings.Join(a.messages, ",")
	if placeholderOffset := strings.LastIndex(messages, "MARK"); placeholderOffset >= 0 && a.model != chatModel {
		messages = messages[:placeholderOffset] + cacheBreakpoint + messages[placeholderOffset+len("MARK"):]
	}
	path, leadingMembers, toolsTemplate := string(fakeprovider.Messages), `"max_tokens":9,`, `"tools":[{"name":%q,"input_schema":{"type":"object"}}],`
	if a.model == chatModel {
		path, leadingMembers, toolsTemplate = string(fakeprovider.Chat), "", `"tools":[{"type":"function","function":{"name":%q}}],`
	} else if a.model != nonBindingModel {
		leadingMembers += `"thinking":{"type":"adaptive"},`
	}
	if a.toolName != "" {
		leadingMembers += fmt.Sprintf(toolsTemplate, a.toolName)
	}
	return path, fmt.Sprintf(`{"model":%q,%s"messages":[%s]}`, a.model, leadingMembers+a.extraMembers, strings.ReplaceAll(messages, "MARK", ""))
}

type sendResult struct {
	status                      int
	reason, recovery, sessionID string
	responseBody                string
	// attemptBodies holds the bodies that reached the provider. view holds the messages of the last body, without cache
	// breakpoints.
	attemptBodies [][]byte
	view          []string
}

func (r sendResult) countEdits() int { return countEdits(r.attemptBodies[len(r.attemptBodies)-1]) }

// send posts the history to the proxy and has the provider inject fault, if set. Different agents may call send
// concurrently.
func (a *agent) send(proxyURL, fault string) sendResult {
	path, body := a.buildRequest()
	requestID := fmt.Sprint(a.requestCounter.Add(1))
	request := check.Must(http.NewRequest(http.MethodPost, proxyURL+path, strings.NewReader(body)))
	request.Header = http.Header{"Authorization": {"Bearer key"}, requestIDHeader: {requestID}, faultHeader: {fault}}
	if a.sessionID != "" {
		request.Header.Set("X-Secateur-Session", a.sessionID)
	}
	if a.subAgentID != "" {
		request.Header.Set("X-Claude-Code-Agent-Id", a.subAgentID)
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return sendResult{responseBody: err.Error()}
	}
	defer response.Body.Close()
	responseBody, _ := io.ReadAll(response.Body)
	result := sendResult{
		status: response.StatusCode, responseBody: string(responseBody), reason: response.Header.Get("X-Secateur-Reason"),
		recovery: response.Header.Get("X-Secateur-Recovery"), sessionID: response.Header.Get("X-Secateur-Session"),
	}
	a.mu.Lock()
	result.attemptBodies = a.bodiesByRequestID[requestID]
	delete(a.bodiesByRequestID, requestID)
	a.mu.Unlock()
	if result.status != http.StatusOK {
		return result
	}
	for _, message := range gjson.GetBytes(result.attemptBodies[len(result.attemptBodies)-1], "messages").Array() {
		result.view = append(result.view, breakpointPattern.ReplaceAllString(message.Raw, ""))
	}
	if a.requestLengths = append(a.requestLengths, len(a.messages)); a.model != nonBindingModel && a.model != chatModel {
		a.thinkingBlock = gjson.Get(result.responseBody, "content.0").Raw + ","
	}
	return result
}

// mustSend sends the history and fails the test unless the status is 200.
func (a *agent) mustSend(proxyURL string) sendResult {
	a.t.Helper()
	result := a.send(proxyURL, "")
	if result.status != http.StatusOK {
		a.t.Fatalf("status = %d, expected 200; reason %q, body: %s", result.status, result.reason, result.responseBody)
	}
	return result
}

// runSteps sends stepCount requests, each with one more read call, and returns the last result.
func (a *agent) runSteps(proxyURL, filePrefix string, stepCount int) (lastResult sendResult) {
	a.t.Helper()
	for range stepCount {
		lastResult = a.addReadCall(fmt.Sprint(filePrefix, len(a.messages))).mustSend(proxyURL)
	}
	return lastResult
}

// breakpointPattern matches any cache breakpoint, including those that mode auto adds and their TTLs. Breakpoints move
// between requests and are not part of the cached content.
var breakpointPattern = regexp.MustCompile(`,"cache_control":\{[^{}]*\}|"cache_control":\{[^{}]*\},`)

// countChangedMessages returns the number of indexes, within the shorter view, at which earlierView and laterView
// differ.
func countChangedMessages(earlierView, laterView []string) (count int) {
	for i := range min(len(earlierView), len(laterView)) {
		if earlierView[i] != laterView[i] {
			count++
		}
	}
	return count
}
