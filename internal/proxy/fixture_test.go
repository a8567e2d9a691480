package proxy

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/rs/zerolog"

	"github.com/secateur/secateur/internal/bootstrap"
	"github.com/secateur/secateur/internal/gateway/sessionid"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/fakeprovider"
	"github.com/secateur/secateur/internal/testkit/testpool"
	"github.com/secateur/secateur/internal/wire"
)

const (
	sessionID   = "30425a6a-9503-4f34-8963-ba541d8138bd"
	secretKey   = "sk-ant-api03-very-secret"
	sonnetModel = "claude-sonnet-4-6"
	opusModel   = "claude-opus-5-5"

	messagesPath  = string(fakeprovider.Messages)
	chatPath      = string(fakeprovider.Chat)
	responsesPath = string(fakeprovider.Responses)
)

// plainClient neither requests compression nor decompresses responses.
var plainClient = &http.Client{Transport: &http.Transport{DisableCompression: true}}

// A proxyFixture is a proxy between a real pool and a fake provider, with a fake clock that the test advances.
type proxyFixture struct {
	t        testing.TB
	pool     *testpool.Pool
	provider *fakeprovider.Provider
	options  Options
	proxy    *Proxy
	server   *httptest.Server

	elapsedNs atomic.Int64
	reply     atomic.Pointer[fakeprovider.Reply]
	log       logBuffer
}

type logBuffer struct {
	mu   sync.Mutex
	text strings.Builder
}

func (b *logBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *logBuffer) countOccurrences(text string) int {
	b.mu.Lock()
	defer b.mu.Unlock()
	return strings.Count(b.text.String(), text)
}

func newProxyFixture(t testing.TB, config wire.Config, overrides ...func(*Options)) *proxyFixture {
	fixture := &proxyFixture{t: t, pool: testpool.Start(t, bootstrap.Options{})}
	fixture.setReply(fakeprovider.Reply{})
	fixture.provider = &fakeprovider.Provider{Now: fixture.now, Script: func(fakeprovider.Request) fakeprovider.Reply { return *fixture.reply.Load() }}
	upstream := httptest.NewServer(fixture.provider)
	t.Cleanup(upstream.Close)
	config.Mode = cmp.Or(config.Mode, settings.ModeCacheTTL)
	fixture.options = Options{
		Conn: fixture.pool.Connect(), AnthropicURL: upstream.URL, OpenAIURL: upstream.URL,
		Settings: settings.Defaults{Config: config}, ContextWindow: 40_000, Deadline: 20 * time.Second,
		Log: zerolog.New(&fixture.log), Now: fixture.now,
	}
	for _, applyOverride := range overrides {
		applyOverride(&fixture.options)
	}
	fixture.restartProxy()
	t.Cleanup(func() {
		check.Equal(t, "log lines with the API key or tool output", fixture.log.countOccurrences(secretKey)+fixture.log.countOccurrences("line of"), 0)
	})
	return fixture
}

// restartProxy replaces the proxy with a new instance that has no in-memory state.
func (f *proxyFixture) restartProxy() {
	if f.proxy != nil {
		f.server.Close()
		f.proxy.Wait()
	}
	var err error
	f.proxy, err = New(f.options)
	check.NoError(f.t, err)
	f.server = httptest.NewServer(f.proxy)
	f.t.Cleanup(f.server.Close)
}

func (f *proxyFixture) now() time.Time {
	return time.UnixMilli(1_800_000_000_000).Add(time.Duration(f.elapsedNs.Load()))
}
func (f *proxyFixture) advanceClock(duration time.Duration) { f.elapsedNs.Add(int64(duration)) }
func (f *proxyFixture) setReply(reply fakeprovider.Reply)   { f.reply.Store(&reply) }

// sendRequest posts body in the test's session and returns the unread response. headers holds name-value pairs; an
// empty value removes the header.
func (f *proxyFixture) sendRequest(path string, body io.Reader, headers ...string) *http.Response {
	f.t.Helper()
	request, err := http.NewRequestWithContext(f.t.Context(), http.MethodPost, f.server.URL+path, body)
	check.NoError(f.t, err)
	request.Header = http.Header{"X-Api-Key": {secretKey}, sessionid.SessionHeader: {sessionID}}
	for i := 0; i < len(headers); i += 2 {
		if request.Header.Set(headers[i], headers[i+1]); headers[i+1] == "" {
			request.Header.Del(headers[i])
		}
	}
	response, err := plainClient.Do(request)
	check.NoError(f.t, err)
	return response
}

type postResult struct {
	status       int
	header       http.Header
	reason, body string
	upstream     fakeprovider.Exchange
}

func (f *proxyFixture) post(path, body string, headers ...string) postResult {
	f.t.Helper()
	response := f.sendRequest(path, strings.NewReader(body), headers...)
	defer response.Body.Close()
	responseBody, err := io.ReadAll(response.Body)
	check.NoError(f.t, err)
	return postResult{response.StatusCode, response.Header, response.Header.Get("X-Secateur-Reason"), string(responseBody), f.getLastExchange()}
}

// postAndExpect posts a request, and fails the test unless the response has status 200 and expectedReason.
func (f *proxyFixture) postAndExpect(expectedReason, path, body string, headers ...string) postResult {
	f.t.Helper()
	actual := f.post(path, body, headers...)
	if actual.reason != expectedReason || actual.status != http.StatusOK {
		f.t.Fatalf("reason = %q, expected %q; status = %d, expected 200: %s", actual.reason, expectedReason, actual.status, actual.upstream.Rejection)
	}
	return actual
}

func (f *proxyFixture) getLastExchange() fakeprovider.Exchange {
	exchanges := append([]fakeprovider.Exchange{{}}, f.provider.Exchanges()...)
	return exchanges[len(exchanges)-1]
}

// subscribe returns a function that waits for the next message on subject and decodes it.
func subscribe[T any](fixture *proxyFixture, subject string) func() T {
	conn := fixture.pool.Connect()
	subscription, err := conn.SubscribeSync(subject)
	check.NoError(fixture.t, err)
	check.NoError(fixture.t, conn.Flush())
	return func() (value T) {
		fixture.t.Helper()
		var msg *nats.Msg
		msg, err = subscription.NextMsg(10 * time.Second)
		check.NoError(fixture.t, err)
		check.NoError(fixture.t, wire.ParseEncoding(msg.Header.Get(wire.HeaderContentType)).Unmarshal(msg.Data, &value))
		return value
	}
}

func quoteJSON(text string) string {
	quotedText, _ := json.Marshal(text)
	return string(quotedText)
}

// buildToolOutput returns about 16,000 characters. For every fourth callIndex, the output is too short to trim.
func buildToolOutput(callIndex int) string {
	return strings.Repeat(fmt.Sprintf("a line of \"output\" %02d: né ✓ 🌿\n", callIndex), []int{500, 500, 20, 500}[callIndex%4])
}

// buildHistory returns a user prompt followed by callCount tool calls with their results.
func buildHistory(format wire.Format, callCount int) [][]byte {
	templatesByFormat := map[wire.Format][]string{
		wire.FormatOpenClaw: {
			`{"role":"assistant","content":[{"type":"toolCall","id":"ID","name":"read","arguments":{}}]}`,
			`{"role":"toolResult","toolCallId":"ID","toolName":"read","content":[{"type":"text","text":TEXT}]}`,
		},
		wire.FormatAnthropic: {
			`{"role":"assistant","content":[{"type":"tool_use","id":"ID","name":"read","input":{}}]}`,
			`{"role":"user","content":[{"type":"tool_result","tool_use_id":"ID","content":TEXT}]}`,
		},
		wire.FormatOpenAIChat: {
			`{"role":"assistant","tool_calls":[{"id":"ID","type":"function","function":{"name":"read","arguments":"{}"}}]}`,
			`{"role":"tool","tool_call_id":"ID","content":TEXT}`,
		},
		wire.FormatOpenAIResponses: {
			`{"type":"function_call","call_id":"ID","name":"read","arguments":"{}"}`,
			`{"type":"function_call_output","call_id":"ID","output":TEXT}`,
		},
		wire.FormatGemini: {
			`{"role":"model","parts":[{"functionCall":{"name":"read","args":{}},"thoughtSignature":"skip_thought_signature_validator"}]}`,
			`{"role":"user","parts":[{"functionResponse":{"name":"read","response":{"output":TEXT}}}]}`,
		},
		wire.FormatBedrockConverse: {
			`{"role":"assistant","content":[{"toolUse":{"toolUseId":"ID","name":"read","input":{}}}]}`,
			`{"role":"user","content":[{"toolResult":{"toolUseId":"ID","content":[{"text":TEXT}]}}]}`,
		},
	}
	messages := [][]byte{[]byte(cmp.Or(map[wire.Format]string{
		wire.FormatGemini:          `{"role":"user","parts":[{"text":"Read the logs."}]}`,
		wire.FormatBedrockConverse: `{"role":"user","content":[{"text":"Read the logs."}]}`,
	}[format], `{"role":"user","content":"Read the logs."}`))}
	for callIndex := range callCount {
		replacer := strings.NewReplacer("ID", fmt.Sprint("call_", callIndex), "TEXT", quoteJSON(buildToolOutput(callIndex)))
		for _, template := range templatesByFormat[format] {
			messages = append(messages, []byte(replacer.Replace(template)))
		}
	}
	return messages
}

var pathByFormat = map[wire.Format]string{
	wire.FormatAnthropic: messagesPath, wire.FormatOpenAIChat: chatPath, wire.FormatOpenAIResponses: responsesPath,
	wire.FormatGemini: "/v1beta/models/gemini-3-pro:generateContent?key=dummy", wire.FormatBedrockConverse: "/model/" + sonnetModel + "/converse",
}

// buildRequestBody wraps messages in a request body. Each JSON member in extraMembers must end with a comma.
func buildRequestBody(format wire.Format, extraMembers string, messages [][]byte) string {
	bodyPrefix := map[wire.Format]string{
		wire.FormatAnthropic: `"model":"` + sonnetModel + `","max_tokens":9,"cache_control":{"type":"ephemeral"},` +
			`"tools":[{"name":"read","input_schema":{"type":"object"}}],"messages"`,
		wire.FormatOpenAIChat:      `"model":"local","tools":[{"type":"function","function":{"name":"read"}}],"messages"`,
		wire.FormatOpenAIResponses: `"model":"gpt-5.6","tools":[{"type":"function","name":"read"}],"input"`,
		wire.FormatGemini:          `"tools":[{"functionDeclarations":[{"name":"read"}]}],"contents"`,
		wire.FormatBedrockConverse: `"toolConfig":{"tools":[{"toolSpec":{"name":"read"}}]},"messages"`,
	}[format]
	return fmt.Sprintf("{%s%s : [\n%s ] }\n", extraMembers, bodyPrefix, bytes.Join(messages, []byte(" ,\n")))
}

func buildToolLoop(callCount int, extraMembers string) string {
	return buildRequestBody(wire.FormatAnthropic, extraMembers, buildHistory(wire.FormatAnthropic, callCount))
}

// triggerRound lets the cache expire and causes a round on buildToolLoop(8, "").
func (f *proxyFixture) triggerRound() postResult {
	f.t.Helper()
	f.postAndExpect("no-clock", messagesPath, buildToolLoop(7, ""))
	f.advanceClock(time.Hour)
	return f.postAndExpect("pruned", messagesPath, buildToolLoop(8, ""))
}
