package ledger

import (
	"bytes"
	"io"
	"math"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/secateur/secateur/internal/bootstrap"
	"github.com/secateur/secateur/internal/proxy"
	"github.com/secateur/secateur/internal/rollup"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/fakeprovider"
	"github.com/secateur/secateur/internal/testkit/testpool"
	"github.com/secateur/secateur/internal/wire"
)

// dollarsPerToken is the model's price for an uncached input token.
const dollarsPerToken = 3e-6

// fixture is a pool and a fake provider that share a clock with the proxies between them.
type fixture struct {
	*testing.T
	pool           *testpool.Pool
	store          *store.Store
	config         wire.Config
	clockMs        atomic.Int64
	providerURL    string
	endedExchanges chan fakeprovider.Exchange
	// startMs is the initial value of clockMs.
	startMs int64
	// shouldFailNext and nextRequestHook apply to the provider's next request only.
	shouldFailNext  atomic.Bool
	nextRequestHook atomic.Pointer[func()]
}

func newFixture(t *testing.T, config wire.Config) *fixture {
	testFixture := &fixture{T: t, pool: testpool.Start(t, bootstrap.Options{}), config: config, endedExchanges: make(chan fakeprovider.Exchange, 8)}
	testFixture.store = check.Must(store.Open(t.Context(), testFixture.pool.Connect()))
	testFixture.startMs = time.Now().AddDate(0, -6, 0).UnixMilli()
	testFixture.clockMs.Store(testFixture.startMs)
	server := httptest.NewServer(&fakeprovider.Provider{
		Now: testFixture.now, DisableRecording: true, Faults: fakeprovider.Faults{TokenMultiplier: 1.3}, OnExchangeEnd: func(exchange fakeprovider.Exchange) { testFixture.endedExchanges <- exchange },
		Script: func(fakeprovider.Request) (reply fakeprovider.Reply) {
			if hook := testFixture.nextRequestHook.Swap(nil); hook != nil {
				(*hook)()
			}
			if testFixture.shouldFailNext.Swap(false) {
				reply.Status = http.StatusServiceUnavailable
			}
			return reply
		},
	})
	t.Cleanup(server.Close)
	testFixture.providerURL = server.URL
	return testFixture
}

func (f *fixture) now() time.Time { return time.UnixMilli(f.clockMs.Load()) }

// proxyInstance is a proxy that runs in the test process, so that it can use the fixture's clock. Closing conn loses
// everything that the proxy has not yet reported to the pool.
type proxyInstance struct {
	*proxy.Proxy
	conn *nats.Conn
	url  string
}

func (f *fixture) startProxy(deadline time.Duration) *proxyInstance {
	conn := f.pool.Connect()
	handler := check.Must(proxy.New(proxy.Options{
		Conn: conn, AnthropicURL: f.providerURL, Settings: settings.Defaults{Config: f.config}, Deadline: deadline, Now: f.now, TrustTenant: true,
	}))
	server := httptest.NewServer(handler)
	f.Cleanup(server.Close)
	return &proxyInstance{handler, conn, server.URL}
}

// send advances the clock by the step's pause and posts its history. It returns the provider's last exchange for the
// request, and the body that the agent sent.
func (f *fixture) send(testProxy *proxyInstance, sessionID string, requestStep step) (fakeprovider.Exchange, []byte) {
	f.clockMs.Add(requestStep.pause.Milliseconds())
	body := buildBody(sessionID, requestStep.history)
	request := check.Must(http.NewRequestWithContext(f.Context(), http.MethodPost, testProxy.url+"/t/team/v1/messages", bytes.NewReader(body)))
	request.Header = http.Header{"X-Api-Key": {"sk-ant-api-test"}, "Anthropic-Version": {"2023-06-01"}, "Content-Type": {"application/json"}, "X-Secateur-Session": {sessionID}}
	response, err := http.DefaultClient.Do(request)
	check.NoError(f, err)
	check.Must(io.Copy(io.Discard, response.Body))
	check.NoError(f, response.Body.Close())
	exchange := <-f.endedExchanges
	for len(f.endedExchanges) > 0 {
		exchange = <-f.endedExchanges
	}
	return exchange, body
}

func (f *fixture) readLedger() *rollup.Ledger {
	return check.Must(rollup.NewReader(f.store).Read(f.Context(), rollup.Filter{}))
}

func assertNear(t testing.TB, label string, actual, expected, tolerance float64) {
	t.Helper()
	if !(math.Abs(actual-expected) <= tolerance) {
		t.Errorf("%s = %g, expected %g within %g", label, actual, expected, tolerance)
	}
}
