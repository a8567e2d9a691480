// Package proxy is an HTTP gateway that prunes model requests before it forwards them to a provider, or to a server
// with a provider's API. Proxy is the handler, and Options configures it. Each request is an exchange, which sends one
// or more attempts to its target.
package proxy

import (
	"cmp"
	"context"
	"errors"
	"math"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/rs/zerolog"

	"github.com/secateur/secateur/client"
	"github.com/secateur/secateur/internal/gateway/body"
	"github.com/secateur/secateur/internal/httpauth"
	"github.com/secateur/secateur/internal/lru"
	"github.com/secateur/secateur/internal/mcpserver"
	"github.com/secateur/secateur/internal/proxy/sigv4"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/wire"
)

// Size limits of the proxy's caches, which are separate from those of package client.
const (
	summaryCacheBytes = 32 << 20
	movedCacheBytes   = 1 << 20
	// entryOverheadBytes is the estimated size of a cache entry, excluding its strings.
	entryOverheadBytes = 128
	logKeyCacheBytes   = 4 << 20
)

// The defaults of Options.
const (
	DefaultDeadline    = 250 * time.Millisecond
	DefaultBodyBudget  = 256 << 20
	DefaultBodyTimeout = 20 * time.Second
)

// One part in backlogDivisor of the body budget is reserved for degraded requests that the pool has not yet received,
// so that a slow or unavailable pool cannot cause a rejection.
const backlogDivisor = 4

// Options configures a Proxy.
type Options struct {
	// Conn is the connection to the pool. The caller must close it.
	Conn *nats.Conn
	// AnthropicURL and OpenAIURL are upstream base URLs. If one is empty, requests go to the provider's default host,
	// unless they have another provider's key or path.
	AnthropicURL, OpenAIURL string
	// otherURLs holds the base URLs of the other providers, by name. FindURLOption gives access to all base URLs.
	otherURLs map[string]*string
	// Upstreams are the base URLs under /u/NAME.
	Upstreams map[string]string
	// Signer, if set, signs Bedrock model requests that have no API key.
	Signer *sigv4.Signer
	// RejectWebSockets makes Responses clients fall back to HTTP.
	RejectWebSockets bool
	// Settings holds the config that is sent with every request, until Reload replaces it. The pool decides unset
	// values.
	Settings settings.Defaults
	// ContextWindow, if not 0, overrides the context window of every model.
	ContextWindow int64
	// Deadline is how long a request waits for the pool: DefaultDeadline if 0.
	Deadline time.Duration
	// BodyBudget bounds the bytes of all request bodies in memory: DefaultBodyBudget if 0, and none if negative.
	BodyBudget int64
	// BodyTimeout is how long the body of a model request may stall: DefaultBodyTimeout if 0.
	BodyTimeout time.Duration
	// TrustTenant is set if tokens or a reverse proxy authenticate /t/NAME, so that session IDs under it need not be
	// scoped to a credential.
	TrustTenant bool
	// Authenticator authenticates callers. If it is nil, all callers are allowed.
	Authenticator *httpauth.Authenticator
	// RecallSecret is the default for model requests without the recall secret header.
	RecallSecret string
	// MCP configures access to /mcp.
	MCP mcpserver.Access
	// Version is the server version that /mcp reports.
	Version string
	// AddsTools is set if the agent was started with a Secateur tool. That changes the tools of a conversation that
	// began without it, so the proxy must recover from a rejection of its thinking blocks.
	AddsTools bool
	// LogClearings makes the proxy log server-side clearings, for use with a pool that logs elsewhere.
	LogClearings bool

	// The remaining fields are optional.
	Log       zerolog.Logger
	Metrics   *prometheus.Registry
	Now       func() time.Time
	Transport http.RoundTripper
}

// Proxy is the http.Handler that prunes and forwards requests.
type Proxy struct {
	options   Options
	upstreams map[upstreamKey]*upstream

	settings atomic.Pointer[settingsSnapshot]

	budget  *memoryBudget
	client  *client.Client
	scanner *body.Scanner
	mcp     *mcpserver.HTTPHandler
	// movedSessions holds the legacy session IDs to which the pool has redirected a conversation.
	movedSessions *lru.Cache[string, struct{}]
	eventLog      *eventLogger
	metrics       *metrics
}

// New returns a Proxy. It fails if an upstream URL is invalid.
func New(options Options) (*Proxy, error) {
	upstreams, err := newUpstreams(&options)
	if err != nil {
		return nil, err
	}
	options.Deadline = cmp.Or(options.Deadline, DefaultDeadline)
	options.BodyTimeout = cmp.Or(options.BodyTimeout, DefaultBodyTimeout)
	if options.BodyBudget = cmp.Or(options.BodyBudget, DefaultBodyBudget); options.BodyBudget < 0 {
		options.BodyBudget = math.MaxInt
	}
	backlogBytes := max(options.BodyBudget/backlogDivisor, 1)
	bodyBudget := &memoryBudget{limitBytes: options.BodyBudget - backlogBytes}
	if options.Now == nil {
		options.Now = time.Now
	}
	if options.Transport == nil {
		options.Transport = newTransport(defaultPingTimeout)
	}
	proxy := &Proxy{
		options: options, upstreams: upstreams,
		budget:        bodyBudget,
		client:        client.New(options.Conn, client.Options{Deadline: options.Deadline, StrictDeadline: true, MaxBacklog: int(backlogBytes)}),
		scanner:       body.NewScanner(summaryCacheBytes),
		movedSessions: lru.New[string, struct{}](movedCacheBytes),
		eventLog:      newEventLogger(options.Log, options.LogClearings),
		metrics:       newMetrics(cmp.Or(options.Metrics, prometheus.NewRegistry()), bodyBudget),
	}
	proxy.Reload(options.Settings)
	proxy.mcp = mcpserver.NewHTTPHandler(options.Version, options.MCP, proxy.client.Recall)
	return proxy, nil
}

// ServeHTTP forwards one request.
func (p *Proxy) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if r.RequestURI == "*" {
		p.serveProbe(w, r)
		return
	}
	if r = p.authorizeRequest(w, normalizePrefixOrder(r)); r == nil {
		return
	}
	currentExchange := &exchange{Proxy: p, inbound: r, target: p.resolveTarget(r), reason: reasonOtherPath}
	isMCPPath := currentExchange.target.path == "/mcp" || currentExchange.target.path == "/mcp/"
	if currentExchange.target.name == "" && isMCPPath {
		p.mcp.Serve(w, r, wire.NormalizeTenant(currentExchange.target.tenant))
		return
	}
	if currentExchange.rejectUnroutable(w) {
		return
	}
	if currentExchange.target.Format != "" && currentExchange.keepsCallerSignature() {
		currentExchange.reason = reasonSigned
		currentExchange.eventLog.logSignedRequest()
	}
	if currentExchange.reason == reasonSigned || currentExchange.target.Format == "" {
		currentExchange.forwardRequest(w)
		return
	}
	receivedPayload := &payload{reservation: budgetReservation{budget: p.budget}}
	defer receivedPayload.release()
	switch err := receivedPayload.receiveBody(w, r, p.options.BodyTimeout); {
	case err == nil:
		currentExchange.prepareRequest(receivedPayload)
		currentExchange.forwardRequest(w)
	case errors.Is(err, errBodyTooLarge):
		currentExchange.reason, currentExchange.inbound = reasonTooLarge, receivedPayload.restoreRequest(r)
		respondAndDrain(w, r, func() { currentExchange.forwardRequest(w) })
	default:
		receivedPayload.release()
		currentExchange.rejectUnreceivedBody(w, err)
	}
}

// Wait blocks until the outcomes of all served requests have been delivered or dropped. No request may be in progress.
func (p *Proxy) Wait() {
	if err := p.client.Flush(context.Background()); err != nil {
		p.options.Log.Warn().Err(err).Msg("failed to report some degraded requests to the pool")
	}
}
