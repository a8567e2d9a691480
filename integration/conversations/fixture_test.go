package conversations

import (
	"net/http/httptest"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/secateur/secateur/internal/bootstrap"
	"github.com/secateur/secateur/internal/proxy"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/testkit/testpool"
	"github.com/secateur/secateur/internal/wire"
)

// proxyInstance is one running proxy.
type proxyInstance struct {
	url string
	// waitForOutcomes blocks until the proxy has delivered or dropped all pending outcomes. kill stops the proxy
	// without that wait.
	waitForOutcomes, kill func()
	// disconnect closes the proxy's NATS connection.
	disconnect func()
	metrics    *prometheus.Registry
}

// fixture is a pool and a fake provider, between which a test starts proxies.
type fixture struct {
	*upstream
	pool          *testpool.Pool
	config        wire.Config
	contextWindow int64
}

func newFixture(t *testing.T, config wire.Config) *fixture {
	config.SoftTrim = &wire.SoftTrim{MaxChars: new(400), HeadChars: new(150), TailChars: new(150)}
	if config.Mode == "" {
		config.Mode = settings.ModeCacheTTL
	}
	return &fixture{newUpstream(t), testpool.Start(t, bootstrap.Options{}), config, 8000}
}

func (f *fixture) startProxy() *proxyInstance {
	conn, registry := check.Must(nats.Connect(f.pool.URL())), prometheus.NewRegistry()
	handler := check.Must(proxy.New(proxy.Options{
		Conn: conn, AnthropicURL: f.upstreamURL, OpenAIURL: f.upstreamURL, Settings: settings.Defaults{Config: f.config},
		ContextWindow: f.contextWindow, Deadline: 20 * time.Second, Now: f.now, Metrics: registry,
	}))
	server := httptest.NewServer(handler)
	instance := &proxyInstance{url: server.URL, waitForOutcomes: handler.Wait, metrics: registry, disconnect: conn.Close, kill: func() {
		conn.Close()
		server.Close()
	}}
	f.t.Cleanup(instance.kill)
	return instance
}

func (f *fixture) runCommand(args ...string) string {
	f.t.Helper()
	return testenv.RunSecateur(f.t, append(args, "--nats-url", f.pool.URL())...)
}

func (f *fixture) readAuditEvents() []wire.Event {
	f.t.Helper()
	return testenv.DecodeJSONLines[wire.Event](f.t, f.runCommand("audit", "--from-start", "--no-follow", "--json"))
}

func (p *proxyInstance) sumCounter(name string) (total float64) {
	for _, family := range check.Must(p.metrics.Gather()) {
		for _, metric := range family.GetMetric() {
			if family.GetName() == "secateur_proxy_"+name {
				total += metric.GetCounter().GetValue()
			}
		}
	}
	return total
}
