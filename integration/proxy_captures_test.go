package integration

import (
	"bytes"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"github.com/secateur/secateur/internal/bootstrap"
	"github.com/secateur/secateur/internal/proxy"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/testkit/fakeprovider"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/testkit/testpool"
	"github.com/secateur/secateur/internal/wire"
)

// gapIndexByCapture maps each capture to the index of the request that follows the idle gap. The gap is early, so that
// the agents' retries, rewrites and compaction come after the round.
var gapIndexByCapture = map[string]int{
	"openclaw-anthropic": 7, "openclaw-chat": 5, "openclaw-responses": 5,
	"openclaw-anthropic-all-tools": 6, "openclaw-anthropic-compaction": 5,
	"pi-anthropic": 5, "pi-chat": 5, "pi-responses": 5,
}

type capturedRequest struct {
	Path, Body string
	Headers    map[string]string
	Status     int
}

// captureFixture has one fake provider behind the proxy, and a control provider that receives the same requests
// directly.
type captureFixture struct {
	proxiedProvider, controlProvider *fakeprovider.Provider
	proxiedURL, controlURL           string
	responseStatus, elapsedHours     atomic.Int64
}

func newCaptureFixture(t *testing.T) *captureFixture {
	fixture := new(captureFixture)
	startProvider := func() (*fakeprovider.Provider, string) {
		provider := &fakeprovider.Provider{Now: fixture.readClock, Script: func(fakeprovider.Request) fakeprovider.Reply {
			return fakeprovider.Reply{Status: int(fixture.responseStatus.Load())}
		}}
		server := httptest.NewServer(provider)
		t.Cleanup(server.Close)
		return provider, server.URL
	}
	fixture.proxiedProvider, fixture.proxiedURL = startProvider()
	fixture.controlProvider, fixture.controlURL = startProvider()
	return fixture
}

func (f *captureFixture) readClock() time.Time {
	return time.Unix(1_800_000_000+3600*f.elapsedHours.Load(), 0)
}

// sendRequest posts recordedRequest to url, and returns the proxy's reason and the exchange that provider recorded.
func (f *captureFixture) sendRequest(t *testing.T, url string, provider *fakeprovider.Provider, recordedRequest capturedRequest) (string, fakeprovider.Exchange) {
	t.Helper()
	f.responseStatus.Store(int64(recordedRequest.Status))
	request, err := http.NewRequestWithContext(t.Context(), http.MethodPost, url+recordedRequest.Path, strings.NewReader(recordedRequest.Body))
	if err != nil {
		t.Fatal(err)
	}
	for name, value := range recordedRequest.Headers {
		request.Header.Set(name, value)
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	_, err = io.Copy(io.Discard, response.Body)
	exchanges := provider.Exchanges()
	lastExchange := exchanges[len(exchanges)-1]
	if err != nil || lastExchange.Rejection != "" || response.StatusCode != recordedRequest.Status {
		t.Fatalf("response status = %d, expected %d; read error = %v, provider rejection = %s", response.StatusCode, recordedRequest.Status, err, lastExchange.Rejection)
	}
	return response.Header.Get("X-Secateur-Reason"), lastExchange
}

// captureReplay sends one capture through a proxy and directly to the control provider, and compares the two. The only
// round must occur at gapIndex. Requests before the round and requests without tools must be unchanged. Later requests
// must repeat the round's replacements, and the proxy must cause no other cache miss.
type captureReplay struct {
	*captureFixture
	name                string
	requests            []capturedRequest
	nextIndex, gapIndex int
	// replacementByText maps the text of each result that the round changed to its replacement.
	replacementByText map[string]string
	// Usage of the last successful request with tools at each provider.
	lastProxiedUsage, lastControlUsage fakeprovider.Usage
	// resentCount counts the pruned results sent after the round. rewrittenCount counts the results that the agent
	// trimmed itself.
	resentCount, rewrittenCount int
}

func (f *captureFixture) newReplay(t *testing.T, name string) *captureReplay {
	requests := testenv.ReadGzipJSONLines[capturedRequest](t, testenv.FindTestdata(t, "captures/"+name+".jsonl.gz"))
	return &captureReplay{captureFixture: f, name: name, requests: requests, gapIndex: gapIndexByCapture[name], replacementByText: map[string]string{}}
}

func (c *captureReplay) replayUntil(t *testing.T, proxyURL string, endIndex int) {
	t.Helper()
	for ; c.nextIndex < min(endIndex, len(c.requests)); c.nextIndex++ {
		i, recordedRequest := c.nextIndex, c.requests[c.nextIndex]
		reason, proxiedExchange := c.sendRequest(t, proxyURL, c.proxiedProvider, recordedRequest)
		_, controlExchange := c.sendRequest(t, c.controlURL, c.controlProvider, recordedRequest)
		if (reason == "pruned") != (i == c.gapIndex) || reason == "degraded" {
			t.Fatalf("%s, request %d: reason = %s, expected pruned only after the gap and never degraded", c.name, i, reason)
		}
		if (i < c.gapIndex || !controlExchange.HasTools) && !bytes.Equal(proxiedExchange.RawBody, controlExchange.RawBody) {
			t.Errorf("%s, request %d: forwarded body differs from the original, expected no change before the gap or without tools", c.name, i)
		}
		c.checkResults(t, recordedRequest.Body, string(proxiedExchange.RawBody))
		if !controlExchange.HasTools || recordedRequest.Status != http.StatusOK {
			continue
		}
		if i != c.gapIndex && isCacheMiss(proxiedExchange, c.lastProxiedUsage) && !isCacheMiss(controlExchange, c.lastControlUsage) {
			t.Errorf("%s, request %d: the proxy caused a cache miss: %+v after %+v", c.name, i, proxiedExchange.Usage, c.lastProxiedUsage)
		}
		c.lastProxiedUsage, c.lastControlUsage = proxiedExchange.Usage, controlExchange.Usage
	}
	// In the compaction capture, OpenClaw's own pruning immediately rewrites the pruned result.
	if c.nextIndex == len(c.requests) && (c.rewrittenCount > 0) == (c.resentCount > 0) {
		t.Errorf("%s: resent pruned results = %d and rewritten results = %d, expected exactly one count to be positive", c.name, c.resentCount, c.rewrittenCount)
	}
}

func (c *captureReplay) checkResults(t *testing.T, originalBody, forwardedBody string) {
	t.Helper()
	originalResults, originalRemainder := splitCapturedResults(originalBody)
	forwardedResults, forwardedRemainder := splitCapturedResults(forwardedBody)
	if originalRemainder != forwardedRemainder {
		t.Fatalf("%s, request %d: forwarded body differs from the original outside the tool results", c.name, c.nextIndex)
	}
	for i, result := range originalResults {
		text := extractResultText(result)
		switch replacement, wasPruned := c.replacementByText[text]; {
		case c.nextIndex == c.gapIndex && forwardedResults[i].Raw != result.Raw:
			c.replacementByText[text] = forwardedResults[i].Raw
		case wasPruned && forwardedResults[i].Raw == replacement:
			c.resentCount++
		case wasPruned || forwardedResults[i].Raw != result.Raw:
			t.Errorf("%s, request %d: result %d differs from its expected content (the round's replacement if pruned, otherwise the original)", c.name, c.nextIndex, i)
		case strings.Contains(text, "[Tool result trimmed"):
			c.rewrittenCount++
		}
	}
}

// isCacheMiss reports whether exchange read fewer tokens than the previous request left in the cache. Anthropic caches
// the tokens that were read or written. OpenAI caches prompts of at least 1024 tokens, in blocks of 128.
func isCacheMiss(exchange fakeprovider.Exchange, previousUsage fakeprovider.Usage) bool {
	if exchange.API == fakeprovider.Messages {
		return exchange.Usage.CacheReadTokens < previousUsage.CacheReadTokens+previousUsage.CacheWriteTokens()
	}
	const cacheBlockTokens = 128
	return previousUsage.PromptTokens() >= 1024 && exchange.Usage.CacheReadTokens < previousUsage.PromptTokens()/cacheBlockTokens*cacheBlockTokens
}

// splitCapturedResults returns the content of each tool result, and all other bytes.
func splitCapturedResults(body string) (results []gjson.Result, remainder string) {
	var collectResults func(_, item gjson.Result) bool
	collectResults = func(_, item gjson.Result) bool {
		switch content := item.Get("content"); {
		case item.Get("type").Str == "function_call_output":
			results = append(results, item.Get("output"))
		case item.Get("type").Str == "tool_result", item.Get("role").Str == "tool":
			results = append(results, content)
		case content.IsArray():
			content.ForEach(collectResults)
		}
		return true
	}
	gjson.Get(body, "messages").ForEach(collectResults)
	gjson.Get(body, "input").ForEach(collectResults)
	offset := 0
	for _, result := range results {
		remainder += body[offset:result.Index]
		offset = result.Index + len(result.Raw)
	}
	return results, remainder + body[offset:]
}

func extractResultText(content gjson.Result) string {
	text := content.Str
	for _, block := range content.Get("#.text").Array() {
		text += block.Str
	}
	return text
}

func TestProxyCaptures_PruneOnceWithoutCacheMiss(t *testing.T) {
	conn := testpool.Start(t, bootstrap.Options{}).Connect()
	for name := range gapIndexByCapture {
		t.Run(name, func(t *testing.T) {
			fixture := newCaptureFixture(t)
			handler, err := proxy.New(proxy.Options{
				Conn: conn, AnthropicURL: fixture.proxiedURL, OpenAIURL: fixture.proxiedURL, ContextWindow: 40_000, Now: fixture.readClock,
				Settings: settings.Defaults{Config: wire.Config{Mode: settings.ModeCacheTTL}}, Deadline: 20 * time.Second,
			})
			if err != nil {
				t.Fatal(err)
			}
			server := httptest.NewServer(handler)
			defer server.Close()
			replay := fixture.newReplay(t, name)
			replay.replayUntil(t, server.URL, replay.gapIndex)
			fixture.elapsedHours.Add(2)
			replay.replayUntil(t, server.URL, len(replay.requests))
			t.Logf("%d requests; %d results pruned, sent again %d times; %d rewritten by the client", len(replay.requests), len(replay.replacementByText), replay.resentCount, replay.rewrittenCount)
		})
	}
}

// A proxy process uses the real clock, so each phase configures a ttl that makes all of its requests warm or all of
// them cold.
func TestProxyCaptures_ViewSurvivesKill(t *testing.T) {
	fixture, dir := newCaptureFixture(t), t.TempDir()
	var replays []*captureReplay
	for name := range gapIndexByCapture {
		replays = append(replays, fixture.newReplay(t, name))
	}
	for _, phase := range []struct {
		ttl              string
		requestsAfterGap int
	}{{"1h", 0}, {"1ms", 1}, {"1h", 5}, {"1h", 100}} {
		configPath := filepath.Join(dir, "config.json5")
		if err := os.WriteFile(configPath, []byte(`{mode: "cache-ttl", ttl: "`+phase.ttl+`"}`), 0o600); err != nil {
			t.Fatal(err)
		}
		process, url := startProxy(t, fixture.proxiedURL, "--data-dir", filepath.Join(dir, "data"), "--config", configPath)
		for _, replay := range replays {
			replay.replayUntil(t, url, replay.gapIndex+phase.requestsAfterGap)
		}
		process.Kill()
	}
}
