// Package clouds tests the proxy's routes to Gemini, Vertex and Bedrock. A fixture holds the proxy, a route describes
// one API, and a conversation sends a tool loop on it. Only this package imports Google's and AWS's client SDKs,
// because they are slow to compile.
package clouds

import (
	"cmp"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/credentials"

	"github.com/secateur/secateur/internal/bootstrap"
	"github.com/secateur/secateur/internal/gateway/provider"
	"github.com/secateur/secateur/internal/proxy"
	"github.com/secateur/secateur/internal/proxy/sigv4"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/fakeprovider"
	"github.com/secateur/secateur/internal/testkit/testpool"
	"github.com/secateur/secateur/internal/wire"
)

const (
	sonnetModel = "claude-sonnet-4-6"
	opusModel   = "claude-opus-5-6" // binds thinking blocks to their prefix
	geminiModel = "gemini-3.1-pro-preview"
)

// fixture is a proxy between a real pool and the fake provider. Every model reply has a thinking block and a call that
// reads a log.
type fixture struct {
	t         *testing.T
	pool      *testpool.Pool
	provider  *fakeprovider.Provider
	proxy     *proxy.Proxy
	proxyURL  string
	elapsedNs atomic.Int64
}

func newFixture(t *testing.T, config wire.Config, optionFuncs ...func(*proxy.Options)) *fixture {
	testFixture := &fixture{t: t, pool: testpool.Start(t, bootstrap.Options{})}
	testFixture.provider = &fakeprovider.Provider{Now: testFixture.now, Script: func(request fakeprovider.Request) fakeprovider.Reply {
		return fakeprovider.Reply{Thinking: "One more.", Calls: []fakeprovider.Call{{Name: "read", Input: fmt.Sprintf(`{"path":"%d.log"}`, request.TurnResultCount)}}}
	}}
	upstream := httptest.NewServer(testFixture.provider)
	t.Cleanup(upstream.Close)
	config.Mode = cmp.Or(config.Mode, settings.ModeCacheTTL)
	options := proxy.Options{
		Conn: testFixture.pool.Connect(), Settings: settings.Defaults{Config: config}, ContextWindow: 40_000, Deadline: 20 * time.Second, Now: testFixture.now,
	}
	for _, host := range provider.ListHosts() {
		*options.FindURLOption(host) = upstream.URL
	}
	for _, applyOption := range optionFuncs {
		applyOption(&options)
	}
	testFixture.proxy = check.Must(proxy.New(options))
	server := httptest.NewServer(testFixture.proxy)
	t.Cleanup(server.Close)
	testFixture.proxyURL = server.URL
	return testFixture
}

func enableSigning(options *proxy.Options) {
	options.Signer = sigv4.New(credentials.NewStaticCredentialsProvider(fakeprovider.AWSKeyID, fakeprovider.AWSSecret, ""), fakeprovider.AWSRegion)
}

func (f *fixture) now() time.Time {
	return time.UnixMilli(1_800_000_000_000).Add(time.Duration(f.elapsedNs.Load()))
}

func (f *fixture) advanceClock(duration time.Duration) { f.elapsedNs.Add(int64(duration)) }

func (f *fixture) lastExchange() fakeprovider.Exchange {
	exchanges := append([]fakeprovider.Exchange{{}}, f.provider.Exchanges()...)
	return exchanges[len(exchanges)-1]
}

func buildLogText(stepIndex int) string {
	return strings.Repeat(fmt.Sprintf("a line of \"log\" %02d: né ✓\n", stepIndex), 600)
}

// runToolLoop calls runStep for each request of a tool loop with one long pause. It checks that a round trims the
// prompt after the pause, and that the next request reads the trimmed prompt from the cache.
func (f *fixture) runToolLoop(runStep func(stepIndex int)) {
	f.t.Helper()
	const pauseIndex = 7
	priorExchangeCount := len(f.provider.Exchanges())
	for stepIndex := range pauseIndex + 2 {
		if stepIndex == pauseIndex {
			f.advanceClock(2 * time.Hour)
		}
		runStep(stepIndex)
		check.Equal(f.t, fmt.Sprint("body is trimmed at step ", stepIndex), strings.Contains(string(f.lastExchange().Body), "Tool result trimmed"), stepIndex >= pauseIndex)
	}
	exchanges := f.provider.Exchanges()[priorExchangeCount:]
	check.Equal(f.t, "provider request count", len(exchanges), pauseIndex+2)
	check.Equal(f.t, "the pruned prompt is read from the cache", f.lastExchange().Usage.CacheReadTokens > exchanges[pauseIndex].Usage.PromptTokens()*9/10, true)
}

type proxyResponse struct {
	status int
	header http.Header
	body   string
}

func (r proxyResponse) formatSummary() string {
	return fmt.Sprint(r.status, " ", r.header.Get("X-Secateur-Reason"))
}

// post sends body to the proxy. headers holds name and value pairs; an empty value removes the header.
func (f *fixture) post(path, body string, headers ...string) proxyResponse {
	f.t.Helper()
	request := check.Must(http.NewRequestWithContext(f.t.Context(), http.MethodPost, f.proxyURL+path, strings.NewReader(body)))
	request.Header.Set("Authorization", "Bearer dummy")
	for i := 0; i < len(headers); i += 2 {
		if request.Header.Set(headers[i], headers[i+1]); headers[i+1] == "" {
			request.Header.Del(headers[i])
		}
	}
	response, err := http.DefaultClient.Do(request)
	check.NoError(f.t, err)
	defer response.Body.Close()
	return proxyResponse{response.StatusCode, response.Header, string(check.Must(io.ReadAll(response.Body)))}
}
