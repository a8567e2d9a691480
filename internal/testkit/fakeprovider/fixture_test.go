package fakeprovider

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"github.com/secateur/secateur/internal/testkit/check"
)

const sonnetModel, opus55Model = "claude-sonnet-4-6", "claude-opus-5-5"

// A providerFixture serves a Provider on loopback, with a fake clock and a reply that the test sets.
type providerFixture struct {
	*Provider
	t           *testing.T
	url         string
	client      *http.Client
	elapsedNs   atomic.Int64
	reply       atomic.Pointer[Reply]
	scriptCalls chan struct{}
}

func newProviderFixture(t *testing.T) *providerFixture {
	fixture := &providerFixture{t: t, scriptCalls: make(chan struct{}, 100)}
	fixture.setReply(Reply{})
	fixture.Provider = &Provider{
		Now: func() time.Time { return time.Unix(1_800_000_000, fixture.elapsedNs.Load()) },
		Script: func(Request) Reply {
			reply := *fixture.reply.Load()
			fixture.scriptCalls <- struct{}{}
			return reply
		},
	}
	server := httptest.NewServer(fixture.Provider)
	t.Cleanup(server.Close)
	fixture.url, fixture.client = server.URL, server.Client()
	fixture.client.Transport.(*http.Transport).DisableCompression = true
	return fixture
}

func (f *providerFixture) setReply(reply Reply)                { f.reply.Store(&reply) }
func (f *providerFixture) advanceClock(duration time.Duration) { f.elapsedNs.Add(int64(duration)) }

// startRequest sends a POST request and returns the unread response. headers alternates names and values.
func (f *providerFixture) startRequest(ctx context.Context, api API, body string, headers ...string) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, f.url+string(api), strings.NewReader(body))
	if err != nil {
		return nil, err
	}
	for i := 0; i < len(headers); i += 2 {
		request.Header.Add(headers[i], headers[i+1])
	}
	return f.client.Do(request)
}

// postRequest sends a request, asserts that the recorded exchange matches the received response, and returns the
// exchange.
func (f *providerFixture) postRequest(api API, body string, headers ...string) Exchange {
	f.t.Helper()
	response, err := f.startRequest(f.t.Context(), api, body, headers...)
	if err != nil {
		f.t.Fatal(err)
	}
	defer response.Body.Close()
	actualBody, err := io.ReadAll(newBodyDecoder(f.t, response))
	if err != nil {
		f.t.Fatal(err)
	}
	exchange := f.waitForLastExchange()
	check.Equal(f.t, "status", response.StatusCode, exchange.Status)
	check.Equal(f.t, "response", string(actualBody), string(exchange.Response))
	return exchange
}

func (f *providerFixture) mustPost(api API, body string, headers ...string) Exchange {
	f.t.Helper()
	exchange := f.postRequest(api, body, headers...)
	if exchange.Status != http.StatusOK {
		f.t.Fatalf("response status = %d, expected 200; rejection: %s", exchange.Status, exchange.Rejection)
	}
	return exchange
}

func (f *providerFixture) waitForLastExchange() Exchange {
	exchanges := f.Wait()
	return exchanges[len(exchanges)-1]
}

func getResponseField(exchange Exchange, path string) gjson.Result {
	return gjson.GetBytes(exchange.Response, path)
}

func assertRejection(t *testing.T, exchange Exchange, expectedStatus int, expectedSubstring string) {
	t.Helper()
	check.Equal(t, "status", exchange.Status, expectedStatus)
	if !strings.Contains(exchange.Rejection, expectedSubstring) {
		t.Errorf("Rejection = %q, expected it to contain %q", exchange.Rejection, expectedSubstring)
	}
	check.Equal(t, "message", getResponseField(exchange, "error.message").Str, exchange.Rejection)
	isAnthropic := exchange.API == Messages || exchange.API == CountTokens
	check.Equal(t, "has Anthropic's error format", getResponseField(exchange, "type").Str == "error", isAnthropic)
	check.Equal(t, "has OpenAI's error format", getResponseField(exchange, "error.param").Exists(), !isAnthropic)
	check.Equal(t, "cost", exchange.Cost, 0)
}

// makeFillerText returns a text of exactly tokenCount tokens.
func makeFillerText(letter string, tokenCount int) string {
	return strings.Repeat(letter, tokenCount*29/10)
}

func buildMessagesBody(model, members string, messages ...string) string {
	return fmt.Sprintf(`{"model":%q,%s"messages":%s}`, model, members, formatArray(messages))
}

func buildInputBody(model, members string, items ...string) string {
	return fmt.Sprintf(`{"model":%q,%s"input":%s}`, model, members, formatArray(items))
}

func buildUserMessage(blocks ...string) string {
	return `{"role":"user","content":` + formatArray(blocks) + "}"
}
func buildAssistantMessage(blocks ...string) string {
	return `{"role":"assistant","content":` + formatArray(blocks) + "}"
}
func buildUserText(text string) string   { return `{"role":"user","content":` + quoteJSON(text) + "}" }
func formatTextBlock(text string) string { return `{"type":"text","text":` + quoteJSON(text) + "}" }
func buildToolUse(id string) string {
	return `{"type":"tool_use","id":"` + id + `","name":"read","input":{"a":1,"b":2}}`
}

func buildToolResult(id, content string) string {
	return `{"type":"tool_result","tool_use_id":"` + id + `","content":` + quoteJSON(content) + "}"
}

func addBreakpoint(ttl, block string) string {
	return `{"cache_control":{"type":"ephemeral","ttl":"` + ttl + `"},` + block[1:]
}

// buildMinimalBody returns a minimal valid request body for api.
func buildMinimalBody(api API, members string) string {
	if api == Responses || api == Compact {
		return buildInputBody("gpt-5.4", members, buildUserText("hi"))
	}
	return buildMessagesBody("any", members, buildUserText("hi"))
}
