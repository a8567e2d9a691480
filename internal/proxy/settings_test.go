package proxy

import (
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/secateur/secateur/internal/bootstrap"
	"github.com/secateur/secateur/internal/rollup"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testpool"
	"github.com/secateur/secateur/internal/wire"
)

func TestContextWindow_PoolSettingOverridesBetaHeader(t *testing.T) {
	pool := testpool.Start(t, bootstrap.Options{Defaults: settings.Defaults{Models: settings.Table{sonnetModel: {ContextWindow: new(int64(40_000))}}}})
	fixture := newProxyFixture(t, wire.Config{}, func(options *Options) { options.Conn, options.ContextWindow = pool.Connect(), 0 })
	fixture.postAndExpect("no-clock", messagesPath, buildToolLoop(7, ""), betaHeader, "context-1m-2025-08-07")
	fixture.advanceClock(time.Hour)
	fixture.postAndExpect("pruned", messagesPath, buildToolLoop(8, ""), betaHeader, "context-1m-2025-08-07")
}

func TestObserve_PromptTooLongCountsOneError(t *testing.T) {
	fixture := newProxyFixture(t, wire.Config{Observe: new(true)}, func(options *Options) {
		options.Transport = promptTooLongTransport{}
	})
	check.Equal(t, "status", fixture.post(messagesPath, buildToolLoop(8, "")).status, http.StatusBadRequest)
	fixture.proxy.Wait()
	total := check.Must(rollup.NewReader(check.Must(store.Open(t.Context(), fixture.options.Conn))).Read(t.Context(), rollup.Filter{})).ComputeTotal()
	check.Equal(t, "error count and missing usage count", [2]int64{total.ErrorCount, total.MissingUsageCount}, [2]int64{1, 0})
}

type promptTooLongTransport struct{}

func (promptTooLongTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	rejectionBody := io.NopCloser(strings.NewReader(`{"error":{"message":"prompt is too long"}}`))
	return &http.Response{StatusCode: http.StatusBadRequest, Header: http.Header{}, Body: rejectionBody}, r.Body.Close()
}

func TestObserve_RequestIsUnmodifiedDuringOutage(t *testing.T) {
	fixture := newProxyFixture(t, wire.Config{Observe: new(true), BoundThinking: settings.ThinkingDrop})
	body := strings.Replace(buildToolLoop(2, `"thinking":{"type":"adaptive"},`), sonnetModel, opusModel, 1)
	fixture.postAndExpect("observed", messagesPath, body)
	fixture.options.Conn.Close()
	actual := fixture.postAndExpect("degraded", messagesPath, body)
	check.Equal(t, "upstream body equals the caller's body", string(actual.upstream.RawBody) == body, true)
	check.Equal(t, "betas", actual.upstream.Header.Get(betaHeader), "")
}
