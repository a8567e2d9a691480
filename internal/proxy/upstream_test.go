package proxy

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"github.com/secateur/secateur/internal/gateway/provider"
	"github.com/secateur/secateur/internal/gateway/sessionid"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/wire"
)

// withUpstreamHandler sets both upstream URLs, with a transport that can reach only handler.
func withUpstreamHandler(t *testing.T, anthropicURL, openAIURL string, handler http.HandlerFunc) func(*Options) {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	dial := func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "tcp", server.Listener.Addr().String())
	}
	return func(options *Options) {
		options.AnthropicURL, options.OpenAIURL = anthropicURL, openAIURL
		options.Transport = &http.Transport{DialContext: dial, DialTLSContext: dial, DisableCompression: true}
	}
}

func echoAddress(w http.ResponseWriter, r *http.Request) {
	_, _ = io.WriteString(w, r.Host+r.RequestURI)
}

func TestRouting_RejectsMisdirectedRequestToDefaultHost(t *testing.T) {
	var forwardedCount atomic.Int64
	defaultFixture := newProxyFixture(t, wire.Config{}, withUpstreamHandler(t, "", "", func(w http.ResponseWriter, r *http.Request) {
		forwardedCount.Add(1)
		echoAddress(w, r)
	}))
	configuredFixture := newProxyFixture(t, wire.Config{}, withUpstreamHandler(t, provider.Anthropic.DefaultURL, provider.OpenAI.DefaultURL, echoAddress))
	const authorizationHeader = "Authorization"
	for _, testCase := range []struct {
		path, providerName, expectedError string
		headers                           []string
	}{
		{messagesPath, "anthropic", "", []string{"X-Api-Key", secretKey}},
		{messagesPath, "anthropic", "", []string{authorizationHeader, "Bearer sk-ant-oat01-hush"}},
		{messagesPath, "anthropic", "", []string{"X-Api-Key", "of-a-new-kind"}},
		{chatPath, "openai", "", []string{authorizationHeader, "Bearer sk-proj-hush", "Api-Key", "sk-proj-hush"}},
		{"/v1/models", "openai", "", nil},
		{chatPath, "openai", "a key for Anthropic", []string{authorizationHeader, "bearer " + secretKey}},
		{responsesPath, "openai", "a key for Anthropic", []string{"X-Api-Key", secretKey}},
		{chatPath, "openai", "a key for OpenRouter", []string{authorizationHeader, "Bearer sk-or-v1-hush"}},
		{chatPath, "openai", "a key for Groq", []string{authorizationHeader, "Bearer gsk_hush"}},
		{chatPath, "openai", "a key for Azure", []string{"Api-Key", "hush"}},
		{chatPath, "openai", "a key for Google", []string{authorizationHeader, "Bearer AIzahush"}},
		{messagesPath, "anthropic", "a key for OpenAI", []string{"X-Api-Key", "sk-proj-hush"}},
		{messagesPath, "anthropic", "a key for OpenRouter", []string{"X-Api-Key", secretKey, authorizationHeader, "Bearer sk-or-v1-hush"}},
		{messagesPath, "anthropic", "a key for AWS", []string{authorizationHeader, "AWS4-HMAC-SHA256 Credential=hush"}},
		{"/v1/models?key=hush", "openai", "a key for Google", nil},
		{"/v1internal:generateContent", "openai", "a path for Google", nil},
		{"/v1/models/gemini-3%3AstreamGenerateContent?alt=sse", "gemini", "a key for Anthropic", []string{authorizationHeader, "Bearer " + secretKey}},
		{"/v1/projects/p/locations/l/publishers/anthropic/models/m:rawPredict", "vertex", "each region", nil},
		{"/model/us.anthropic.claude-opus-5-5/converse-stream", "bedrock", "each region", nil},
		{"/openai/deployments/prod/chat/completions", "openai", "a path for Azure", []string{authorizationHeader, "Bearer eyJhush"}},
		{"/v1/embeddings", "anthropic", "a path for OpenAI", []string{"X-Api-Key", secretKey}},
	} {
		headers, address := append([]string{"X-Api-Key", ""}, testCase.headers...), "api."+testCase.providerName+".com"+testCase.path
		// A configured URL also receives the paths of providers that have no URL, and the API key selects the upstream.
		if fallbackProvider := map[string]string{"gemini": "anthropic", "vertex": "openai", "bedrock": "openai"}[testCase.providerName]; fallbackProvider != "" {
			address = "api." + fallbackProvider + ".com" + testCase.path
		}
		check.Equal(t, "with a configured URL", configuredFixture.post("/t/a"+testCase.path, "{}", headers...).body, address)
		forwardedCount.Store(0)
		actual := defaultFixture.post("/t/a"+testCase.path, "{}", headers...)
		if testCase.expectedError == "" {
			check.Equal(t, "by default", actual.body, address)
			continue
		}
		message := gjson.Get(actual.body, "[error.message,message].0").Str
		if !strings.Contains(message, testCase.expectedError) || !strings.Contains(message, "--"+testCase.providerName+"-url") || strings.Contains(message, "hush") {
			t.Errorf("%s %v: response = %s, expected an error with %q and the URL flag, without the credential", testCase.path, testCase.headers, actual.body, testCase.expectedError)
		}
		check.Equal(t, "status, reason and requests sent", fmt.Sprint(actual.status, " ", actual.reason, " ", forwardedCount.Load()), "400 misdirected 0")
	}
}

func TestJoinPaths_DoesNotDuplicateVersion(t *testing.T) {
	for root, expected := range map[string]string{
		"": "/v1/models", "/v1": "/v1/models", "/api/paas/v4/": "/api/paas/v4/models", "/v1beta": "/v1beta/models",
		"/v1/acme/openai": "/v1/acme/openai/v1/models", "/vllm": "/vllm/v1/models", "/v2ray": "/v2ray/v1/models",
	} {
		check.Equal(t, root, joinPaths(root, "/v1/models"), expected)
	}
}

func TestOversizedBody_IsPassedThrough(t *testing.T) {
	fixture := newProxyFixture(t, wire.Config{}, withUpstreamHandler(t, "", "", func(w http.ResponseWriter, r *http.Request) {
		if r.URL.RawQuery == "refuse" {
			http.Error(w, "the provider's own", http.StatusRequestEntityTooLarge)
			return
		}
		hash := sha256.New()
		_, _ = io.Copy(hash, r.Body)
		fmt.Fprintf(w, "%s %d %x", r.Header.Get("Content-Encoding"), r.ContentLength, hash.Sum(nil))
	}))
	oversizedBody := buildToolLoop(1, `"padding":"`+strings.Repeat("0123456789abcdef", maxBodyBytes/16)+`",`)
	compressedBody := testenv.CompressGzip(oversizedBody)
	for _, testCase := range []struct {
		reason, encoding, body string
		contentLength          int
	}{
		{"too-large", "", oversizedBody, len(oversizedBody)}, {"too-large", "", oversizedBody, -1}, {"too-large", "gzip", compressedBody, len(compressedBody)},
		{"unreadable", "", oversizedBody[:maxBodyBytes], maxBodyBytes},
	} {
		var body io.Reader = strings.NewReader(testCase.body)
		if testCase.contentLength < 0 {
			body = io.MultiReader(body)
		}
		response := fixture.sendRequest(messagesPath, body, "Content-Encoding", testCase.encoding)
		check.Equal(t, "reason", response.Header.Get("X-Secateur-Reason"), testCase.reason)
		check.Equal(t, "upstream encoding, length and digest", string(check.Must(io.ReadAll(response.Body))), fmt.Sprintf("%s %d %x", testCase.encoding, testCase.contentLength, sha256.Sum256([]byte(testCase.body))))
		check.NoError(t, response.Body.Close())
	}
	actual := fixture.post(messagesPath+"?refuse", compressedBody, "Content-Encoding", "gzip")
	check.Equal(t, "rejection", fmt.Sprint(actual.status, " ", actual.body), "413 the provider's own\n")
}

// A lossyConn discards writes while dropsWrites is set.
type lossyConn struct {
	net.Conn
	dropsWrites *atomic.Bool
}

func (c lossyConn) Write(p []byte) (int, error) {
	if c.dropsWrites.Load() {
		return len(p), nil
	}
	return c.Conn.Write(p)
}

func TestTransport_DetectsDeadConnection(t *testing.T) {
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { _, _ = io.WriteString(w, r.Proto) }))
	server.EnableHTTP2 = true
	server.StartTLS()
	defer server.Close()
	var dropsWrites atomic.Bool
	transport := newTransport(500 * time.Millisecond)
	defer transport.CloseIdleConnections()
	transport.Proxy, transport.TLSClientConfig = nil, server.Client().Transport.(*http.Transport).TLSClientConfig
	transport.DialContext = func(ctx context.Context, _, _ string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", server.Listener.Addr().String())
		return lossyConn{conn, &dropsWrites}, err
	}
	fixture := newProxyFixture(t, wire.Config{}, func(options *Options) { options.AnthropicURL, options.Transport = server.URL, transport })
	check.Equal(t, "protocol", fixture.post(messagesPath, "{}").body, "HTTP/2.0")
	dropsWrites.Store(true)
	check.Equal(t, "status on the dead connection", fixture.post(messagesPath, "{}").status, http.StatusBadGateway)
	dropsWrites.Store(false)
	check.Equal(t, "status on a new connection", fixture.post(messagesPath, "{}").status, http.StatusOK)
}

func TestCompact_AppliesEditsWithoutModifyingSession(t *testing.T) {
	fixture := newProxyFixture(t, wire.Config{})
	buildTurn := func(callCount int) string {
		return buildRequestBody(wire.FormatOpenAIResponses, "", buildHistory(wire.FormatOpenAIResponses, callCount))
	}
	fixture.postAndExpect("no-clock", responsesPath, buildTurn(7))
	fixture.advanceClock(time.Hour)
	prunedResult := fixture.postAndExpect("pruned", responsesPath, buildTurn(8))
	fixture.advanceClock(time.Hour)
	actual := fixture.post(responsesPath+"/compact", buildTurn(8))
	check.Equal(t, "reason", actual.reason, "peek")
	check.Equal(t, "body", string(actual.upstream.RawBody), string(prunedResult.upstream.RawBody))
	fixture.postAndExpect("pruned", responsesPath, buildTurn(12))
}

func TestContextWindow_FollowsBetaHeader(t *testing.T) {
	const model, beta = "claude-sonnet-4-5", "effort-2025-11-24, context-1m-2025-08-07"
	for _, testCase := range []struct {
		path, beta string
		options    Options
		expected   int64
	}{
		{messagesPath, "effort-2025-11-24", Options{}, 0},
		{messagesPath, beta, Options{}, 1_000_000},
		{chatPath, beta, Options{}, 0},
		{messagesPath, beta, Options{ContextWindow: 50_000}, 50_000},
		{messagesPath, beta, Options{Settings: settings.Defaults{Models: settings.Table{model: {ContextWindow: new(int64(60_000))}}}}, 60_000},
	} {
		proxy := check.Must(New(testCase.options))
		request := httptest.NewRequest(http.MethodPost, testCase.path, nil)
		request.Header.Set("Anthropic-Beta", testCase.beta)
		currentExchange := exchange{Proxy: proxy, inbound: request, target: proxy.resolveTarget(request)}
		windowTokens, _ := currentExchange.resolveContextWindow(model)
		check.Equal(t, testCase.path+" "+testCase.beta, windowTokens, testCase.expected)
	}
}

func TestTrustTenant_SessionPersistsAcrossKeyRotation(t *testing.T) {
	for _, isTrusted := range []bool{false, true} {
		fixture := newProxyFixture(t, wire.Config{}, func(options *Options) { options.TrustTenant = isTrusted })
		resolveSession := func(prefix, id, key string) string {
			return fixture.post(prefix+messagesPath, buildToolLoop(2, ""), sessionid.SessionHeader, id, "X-Api-Key", key).header.Get(sessionid.SessionHeader)
		}
		check.Equal(t, "session ID is the tenant and the caller's ID", resolveSession("/t/acme", "demo", "old") == "acme/demo", isTrusted)
		check.Equal(t, "one session under a tenant", resolveSession("/t/acme", "demo", "old") == resolveSession("/t/acme", "demo", "new"), isTrusted)
		check.Equal(t, "one session without a tenant", resolveSession("", "demo", "old") == resolveSession("", "demo", "new"), false)
		check.Equal(t, "one session without an id", resolveSession("/t/acme", "", "old") == resolveSession("/t/acme", "", "new"), false)
	}
}
