package proxy

import (
	"bytes"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/coder/websocket"
	"github.com/klauspost/compress/zstd"
	"github.com/tidwall/gjson"

	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/wire"
)

func TestForwarding_AddsNothingToRequest(t *testing.T) {
	fixture := newProxyFixture(t, wire.Config{})
	body := buildToolLoop(4, "")
	// A reader of unknown length makes the request chunked.
	response := fixture.sendRequest("/t/acme"+messagesPath+"?beta=true&a=;", io.MultiReader(strings.NewReader(body)), "Anthropic-Beta", "a, b")
	check.NoError(t, response.Body.Close())
	upstreamRequest := fixture.getLastExchange()
	check.Equal(t, "body", string(upstreamRequest.RawBody), body)
	check.Equal(t, "length", upstreamRequest.ContentLength, int64(len(body)))
	check.Equal(t, "URL", upstreamRequest.Path+"?"+upstreamRequest.Query, messagesPath+"?beta=true&a=;")
	check.Equal(t, "headers", strings.Join(slices.Sorted(maps.Keys(upstreamRequest.Header)), " "), "Anthropic-Beta Content-Length User-Agent X-Api-Key")
	check.Equal(t, "header values", upstreamRequest.Header.Get("X-Api-Key")+upstreamRequest.Header.Get("Anthropic-Beta"), secretKey+"a, b")
	check.Equal(t, "session", response.Header.Get("X-Secateur-Session"), "acme/"+sessionID)
}

func TestPassThrough_DoesNotModifySession(t *testing.T) {
	fixture := newProxyFixture(t, wire.Config{})
	fixture.postAndExpect("no-clock", messagesPath, buildToolLoop(7, ""))
	fixture.advanceClock(4 * time.Minute)
	for _, testCase := range []struct{ reason, path, body, encoding string }{
		{"other-path", "/v1/files", "anything", ""},
		{"unreadable", messagesPath, "", ""},
		{"unreadable", messagesPath, strings.Replace(buildToolLoop(2, ""), `"call_1"`, `call_1`, 1), ""},
		{"unreadable", messagesPath, buildToolLoop(2, "") + "}", ""},
		{"unreadable", messagesPath, buildToolLoop(2, ""), "gzip"},
		{"unreadable", messagesPath, buildToolLoop(2, ""), "rot13"},
		{"no-tools", messagesPath, strings.Replace(buildToolLoop(2, ""), `"tools"`, `"unused"`, 1), ""},
		{"no-history", responsesPath, buildRequestBody(wire.FormatOpenAIResponses, `"previous_response_id":"r",`, buildHistory(wire.FormatOpenAIResponses, 1)), ""},
		{"no-history", responsesPath, `{"model":"m","input":"hello"}`, ""},
	} {
		actual := fixture.post(testCase.path, testCase.body, "Content-Encoding", testCase.encoding)
		check.Equal(t, "reason", actual.reason, testCase.reason)
		check.Equal(t, "body", string(actual.upstream.RawBody), testCase.body)
		check.Equal(t, "response", actual.body, string(actual.upstream.Response))
	}
	fixture.advanceClock(time.Minute)
	fixture.postAndExpect("pruned", messagesPath, buildToolLoop(8, ""))
}

func TestCompressedRequest_IsForwardedOrPruned(t *testing.T) {
	for encoding, compressBody := range map[string]func(string) string{
		"gzip": testenv.CompressGzip,
		"zstd": func(text string) string { return string(zstd.EncodeTo(nil, []byte(text))) },
	} {
		fixture := newProxyFixture(t, wire.Config{})
		body := compressBody(buildToolLoop(8, ""))
		check.Equal(t, "unedited body", string(fixture.postAndExpect("no-clock", messagesPath, body, "Content-Encoding", encoding).upstream.RawBody), body)
		fixture.advanceClock(time.Hour)
		actual := fixture.postAndExpect("pruned", messagesPath, body, "Content-Encoding", encoding)
		check.Equal(t, "edited messages", actual.header.Get("X-Secateur-Edited-Messages"), strconv.Itoa(bytes.Count(actual.upstream.RawBody, []byte("Tool result trimmed"))))
		check.Equal(t, "length", actual.upstream.ContentLength, int64(len(actual.upstream.Body)))
	}
}

func TestRouting_OtherPathsSelectProviderByCredential(t *testing.T) {
	echoServer := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { _, _ = io.WriteString(w, r.RequestURI) }))
	defer echoServer.Close()
	fixture := newProxyFixture(t, wire.Config{}, func(options *Options) {
		options.AnthropicURL, options.OpenAIURL = echoServer.URL+"/anthropic/", echoServer.URL+"/openai/v1"
	})
	check.Equal(t, "by key", fixture.post("/t/a/v1/models/a%2Fb", "").body, "/anthropic/v1/models/a%2Fb")
	check.Equal(t, "by token", fixture.post("/v1/models", "", "X-Api-Key", "", "Authorization", "Bearer sk-ant-oat1").body, "/anthropic/v1/models")
	check.Equal(t, "without a credential", fixture.post("/v1/models?a=1", "", "X-Api-Key", "").body, "/openai/v1/models?a=1")
	check.Equal(t, "no version", fixture.post("/responses", "").body, "/openai/v1/responses")

	echoServer.Close()
	actual := fixture.post(messagesPath, buildToolLoop(1, ""))
	check.Equal(t, "status without a provider", actual.status, http.StatusBadGateway)
	check.Equal(t, "error type", gjson.Get(actual.body, "error.type").Str, "api_error")
}

func TestWebSocket_IsPassedThrough(t *testing.T) {
	echoServer := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if conn, err := websocket.Accept(w, r, nil); err == nil {
			defer func() { _ = conn.CloseNow() }()
			messageType, message, _ := conn.Read(r.Context())
			_ = conn.Write(r.Context(), messageType, append(message, r.URL.Path...))
		}
	}))
	defer echoServer.Close()
	fixture := newProxyFixture(t, wire.Config{}, func(options *Options) { options.AnthropicURL, options.OpenAIURL = echoServer.URL, echoServer.URL })
	conn, _, err := websocket.Dial(t.Context(), fixture.server.URL+responsesPath, nil) //nolint:bodyclose // The connection owns the body.
	check.NoError(t, err)
	defer func() { _ = conn.CloseNow() }()
	check.NoError(t, conn.Write(t.Context(), websocket.MessageText, []byte("hello ")))
	_, message, err := conn.Read(t.Context())
	check.NoError(t, err)
	check.Equal(t, "echo", string(message), "hello "+responsesPath)
}
