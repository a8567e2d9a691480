//go:build unix

package cluster

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/secateur/secateur/client"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/wire"
)

// cacheTTL spans only a few agent steps, because a real proxy uses the wall clock.
const cacheTTL = 500 * time.Millisecond

// smallWindowRequest has settings that trigger both trimming and clearing in histories of a few kilobytes.
var smallWindowRequest = client.Request{
	ContextWindow: 1200,
	Config: &client.Config{
		Mode: settings.ModeCacheTTL, TTL: wire.Duration(cacheTTL.String()), BoundThinking: settings.ThinkingDrop,
		MinPrunableToolChars: new(int64(800)), KeepLastAssistants: new(2),
		SoftTrim: &client.SoftTrim{MaxChars: new(200), HeadChars: new(40), TailChars: new(40)},
	},
}

// These tenants use mode auto. The cost limit allows few rounds in such short histories, so unlimitedTenant disables
// it.
const costLimitedTenant, unlimitedTenant = "guarded", "bold"

// dollarsPerToken is the price of uncached input for every model.
const dollarsPerToken = 3e-6

// buildProxySettings returns the proxies' settings file, in which all models have the fake provider's prices.
func buildProxySettings() string {
	formatModelTable := func(windowTokens int64) string {
		var rows []string
		for _, model := range []string{unboundThinkingModel, boundThinkingModel, chatModel, gptModel, geminiModel} {
			rows = append(rows, fmt.Sprintf(`%q: {contextWindow: %d, inputPrice: %g, readPrice: 0.1, writePrice: 1.25, longWritePrice: 2, priceTiers: []}`, model, windowTokens, dollarsPerToken*1e6))
		}
		return "modelTable: {" + strings.Join(rows, ",") + "}"
	}
	autoSettings := `mode: "auto", boundThinking: "server", ttl: "5m", ` + formatModelTable(3*smallWindowRequest.ContextWindow)
	return fmt.Sprintf(`{contextPruning: %s, %s, tenants: {%s: {%s}, %s: {guard: false, %[4]s}}}`,
		check.Must(wire.JSON.Marshal(smallWindowRequest.Config)), formatModelTable(smallWindowRequest.ContextWindow), costLimitedTenant, autoSettings, unlimitedTenant)
}

// proxy is a backend of a load balancer. Its process can be replaced without failing a request.
type proxy struct {
	link           *link
	startInstance  func() *proxyInstance
	activeInstance atomic.Pointer[proxyInstance]
	client         *http.Client
	lastRequestID  atomic.Int64
	requestByID    sync.Map // request ID to *upstreamRequest
}

type proxyInstance struct {
	process
	url string
	// inFlightMu is read-locked by each request in flight.
	inFlightMu sync.RWMutex
}

func (c *cluster) startProxy(natsURL string, deadline time.Duration) *proxy {
	proxySlot := &proxy{client: &http.Client{
		Timeout:   30 * time.Second,
		Transport: &http.Transport{DisableCompression: true, MaxIdleConnsPerHost: 256},
	}}
	upstream := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if request, ok := proxySlot.requestByID.Load(r.Header.Get(requestIDHeader)); ok {
			request.(*upstreamRequest).ServeHTTP(w, r)
		} else {
			http.Error(w, "request ID is not in flight", http.StatusGone)
		}
	}))
	c.t.Cleanup(upstream.Close)
	configPath := filepath.Join(c.t.TempDir(), "config.json")
	check.NoError(c.t, os.WriteFile(configPath, []byte(buildProxySettings()), 0o600))
	proxySlot.startInstance = func() *proxyInstance {
		process := c.startProgram("gateway", natsURL, "secateur", "proxy", "--listen", "127.0.0.1:0", "--config", configPath,
			"--anthropic-url", upstream.URL, "--openai-url", upstream.URL, "--gemini-url", upstream.URL, "--vertex-url", upstream.URL, "--bedrock-url", upstream.URL,
			"--deadline", deadline.String())
		return &proxyInstance{process: process, url: process.WaitForLog(`proxy listening on (http://[\d.:]+)`)[1]}
	}
	proxySlot.activeInstance.Store(proxySlot.startInstance())
	return proxySlot
}

// replaceInstance starts a new process, and kills the previous one once it has no request in flight. Its unsent reports
// to the pool are lost.
func (p *proxy) replaceInstance() (heal func()) {
	previousInstance := p.activeInstance.Swap(p.startInstance())
	previousInstance.inFlightMu.Lock()
	defer previousInstance.inFlightMu.Unlock()
	previousInstance.Kill()
	return func() {}
}

// acquireInstance returns the active process, which is not killed until release is called.
func (p *proxy) acquireInstance() (instance *proxyInstance, release func()) {
	for {
		instance = p.activeInstance.Load()
		if instance.inFlightMu.RLock(); instance == p.activeInstance.Load() {
			return instance, instance.inFlightMu.RUnlock
		}
		instance.inFlightMu.RUnlock()
	}
}

type proxyResponse struct {
	pid, status int
	reason      wire.Reason
	body        string
	providerAttempt
}

func (p *proxy) postRequest(provider *sessionProvider, sessionID, path, body string, injectedFault providerFault) (result proxyResponse, err error) {
	instance, release := p.acquireInstance()
	defer release()
	request := check.Must(http.NewRequest(http.MethodPost, instance.url+path, strings.NewReader(body)))
	requestID := fmt.Sprint(p.lastRequestID.Add(1))
	request.Header = http.Header{"Authorization": {"Bearer key"}, "X-Secateur-Session": {sessionID}, requestIDHeader: {requestID}}
	if strings.Contains(path, "/v1beta/") {
		request.Header.Set("X-Goog-Api-Key", "key")
	}
	upstream := &upstreamRequest{provider: provider, injectedFault: injectedFault}
	p.requestByID.Store(requestID, upstream)
	defer p.requestByID.Delete(requestID)
	response, err := p.client.Do(request)
	if err != nil {
		return result, err
	}
	defer response.Body.Close()
	responseBody, err := io.ReadAll(response.Body)
	result = proxyResponse{pid: instance.PID(), status: response.StatusCode, reason: wire.Reason(response.Header.Get("X-Secateur-Reason")), body: string(responseBody)}
	provider.Lock()
	defer provider.Unlock()
	result.providerAttempt = upstream.providerAttempt
	return result, err
}
