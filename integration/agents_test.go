package integration

import (
	"net/http/httptest"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/secateur/secateur/internal/bootstrap"
	"github.com/secateur/secateur/internal/proxy"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/fakeprovider"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/testkit/testpool"
	"github.com/secateur/secateur/internal/testkit/verifier"
	"github.com/secateur/secateur/internal/wire"
)

// TestAgentCaptures_PassVerification replays the sessions that scripts/real-clients.sh recorded.
func TestAgentCaptures_PassVerification(t *testing.T) {
	for name, testCase := range map[string]struct {
		captureName string
		vendor      fakeprovider.Vendor
		config      wire.Config
		expected    verifier.Expectation
	}{
		"claude-code":      {"claude-code", fakeprovider.Anthropic, wire.Config{}, verifier.Expectation{NoRoundReason: "bound-thinking"}},
		"claude-code-drop": {"claude-code", fakeprovider.Anthropic, wire.Config{BoundThinking: "drop"}, verifier.Expectation{RequiresDroppedThinking: true}},
		"codex":            {"codex", fakeprovider.OpenAI, wire.Config{}, verifier.Expectation{}},
		"opencode":         {"opencode", fakeprovider.Anthropic, wire.Config{}, verifier.Expectation{}},
	} {
		t.Run(name, func(t *testing.T) {
			testCase.config.Mode, testCase.expected.RequiresSubAgentAndCompaction = settings.ModeCacheTTL, true
			capture := testenv.ReadGzipJSONLines[verifier.Request](t, testenv.FindTestdata(t, "captures/"+testCase.captureName+".jsonl.gz"))
			report := verifier.Verify(replayAgentCapture(t, capture, testCase.vendor, testCase.config))
			t.Log(report)
			for _, problem := range report.ListProblems(testCase.expected) {
				t.Error(problem)
			}
			check.Equal(t, "request count", report.RequestCount, len(capture))
			if testCase.expected.NoRoundReason == "" {
				check.Equal(t, "round indexes (none while the cache is warm)", report.RoundIndexes, []int{slices.IndexFunc(capture, isAfterGap)})
			}
		})
	}
}

func isAfterGap(request verifier.Request) bool { return request.Turn > 0 }

// replayAgentCapture sends capture through a proxy and returns the verifier's entries. The clock advances by one second
// before each request, and by two hours after the first turn.
func replayAgentCapture(t *testing.T, capture []verifier.Request, vendor fakeprovider.Vendor, config wire.Config) []verifier.Entry {
	var elapsedSeconds, gapSeconds atomic.Int64
	readClock := func() time.Time { return time.Unix(1_800_000_000+elapsedSeconds.Load()+gapSeconds.Load(), 0) }
	provider := &fakeprovider.Provider{Now: readClock, Vendor: vendor, Script: func(fakeprovider.Request) fakeprovider.Reply {
		return fakeprovider.Reply{Thinking: verifier.ThinkingText}
	}}
	upstream := httptest.NewServer(provider)
	defer upstream.Close()
	handler, err := proxy.New(proxy.Options{
		Conn: testpool.Start(t, bootstrap.Options{}).Connect(), AnthropicURL: upstream.URL, OpenAIURL: upstream.URL,
		ContextWindow: 40_000, Now: readClock, Settings: settings.Defaults{Config: config}, Deadline: 20 * time.Second,
	})
	check.NoError(t, err)
	server := httptest.NewServer(handler)
	defer server.Close()

	recorder := &verifier.Recorder{Provider: provider, ProxyURL: server.URL}
	recorder.Replay(capture, func(request verifier.Request) {
		elapsedSeconds.Add(1)
		if isAfterGap(request) {
			gapSeconds.Store(2 * 3600)
		}
	})
	return recorder.ListEntries()
}
