//go:build unix

package cluster

import (
	"bytes"
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"sync"

	"github.com/secateur/secateur/integration/cluster/internal/checker"
	"github.com/secateur/secateur/internal/testkit/fakeprovider"
)

// providerFault is a failure that the provider is scripted to return for a request.
type providerFault string

const (
	faultOverloaded    providerFault = "overloaded"
	faultRejectEdits   providerFault = "refuse edits"
	faultPromptTooLong providerFault = "too long at first"

	// requestIDHeader, which the proxy forwards, maps an attempt at the provider to its upstreamRequest.
	requestIDHeader = "X-Test-Serial"
)

// sessionProvider is a fake provider for one session, so that its cache is freed when the session ends.
type sessionProvider struct {
	fakeprovider.Provider
	// The mutex is held during each request, and guards the providerAttempt of every upstreamRequest.
	sync.Mutex
	activeRequest *upstreamRequest
}

func newSessionProvider() *sessionProvider {
	provider := new(sessionProvider)
	provider.DisableRecording = true
	provider.Script = func(request fakeprovider.Request) fakeprovider.Reply {
		return provider.activeRequest.buildReply(request)
	}
	provider.OnExchangeEnd = func(exchange fakeprovider.Exchange) { provider.activeRequest.Exchange = exchange }
	return provider
}

// upstreamRequest is the provider-side handler and state of one agent request.
type upstreamRequest struct {
	provider      *sessionProvider
	injectedFault providerFault
	providerAttempt
}

// providerAttempt is the latest attempt that reached the provider.
type providerAttempt struct {
	attemptCount int
	fakeprovider.Exchange
}

func (a *providerAttempt) computeUsage() checker.Usage {
	usage := a.Usage
	return checker.Usage{
		RequestCount: 1, CostUSD: a.Cost * dollarsPerToken,
		PromptTokens: int64(usage.PromptTokens()), ReadTokens: int64(usage.CacheReadTokens), WriteTokens: int64(usage.CacheWriteTokens()), LongWriteTokens: int64(usage.LongWriteTokens), OutputTokens: int64(usage.OutputTokens),
	}
}

// ServeHTTP buffers the response and writes it once, after the attempt is recorded.
func (u *upstreamRequest) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	recorder := httptest.NewRecorder()
	u.provider.Lock()
	u.provider.activeRequest, u.attemptCount = u, u.attemptCount+1
	u.provider.ServeHTTP(recorder, r)
	u.provider.Unlock()
	maps.Copy(w.Header(), recorder.Header())
	w.Header().Set("Content-Length", strconv.Itoa(recorder.Body.Len()))
	w.WriteHeader(recorder.Code)
	_, _ = recorder.Body.WriteTo(w) // The agent records a failed response itself.
}

var editSubstrings = []string{"[Tool result trimmed", "[Old tool result", "[Removed ", "clear_tool_uses"}

func (u *upstreamRequest) buildReply(request fakeprovider.Request) fakeprovider.Reply {
	switch {
	case u.injectedFault == faultOverloaded:
		return fakeprovider.Reply{Status: 529, Text: string(u.injectedFault)}
	case u.injectedFault == faultPromptTooLong && u.attemptCount == 1:
		return fakeprovider.Reply{Status: http.StatusBadRequest, Text: "prompt is too long: 1100 tokens > 1000 maximum; " + string(u.injectedFault)}
	case u.injectedFault == faultRejectEdits && slices.ContainsFunc(editSubstrings, func(substring string) bool { return bytes.Contains(request.Body, []byte(substring)) }):
		return fakeprovider.Reply{Status: http.StatusBadRequest, Text: "this body was tampered with"}
	}
	return fakeprovider.Reply{Thinking: "Hm."}
}
