package clouds

import (
	"strings"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"github.com/secateur/secateur/internal/proxy"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/wire"
)

func runOnRoutes(t *testing.T, routes []route, runTest func(t *testing.T, testRoute route)) {
	for _, testRoute := range routes {
		t.Run(testRoute.name, func(t *testing.T) { runTest(t, testRoute) })
	}
}

func TestBoundThinking_IsProtectedOrDropped(t *testing.T) {
	runOnRoutes(t, claudeRoutes, func(t *testing.T, testRoute route) {
		testFixture, dialogue := newFixture(t, wire.Config{}), newConversation(testRoute, opusModel)
		for range 7 {
			dialogue.runStep(testFixture)
		}
		testFixture.advanceClock(time.Hour)
		check.Equal(t, "status and reason by default", dialogue.runStep(testFixture).formatSummary(), "200 bound-thinking")

		testFixture, dialogue = newFixture(t, wire.Config{BoundThinking: settings.ThinkingDrop}), newConversation(testRoute, opusModel)
		testFixture.runToolLoop(func(int) { dialogue.runStep(testFixture) })
		check.Equal(t, "thinking was dropped", testFixture.lastExchange().DroppedThinkingCount > 0, true)
	})
}

func TestRecovery_RejectedEditIsRolledBack(t *testing.T) {
	runOnRoutes(t, claudeRoutes, func(t *testing.T, testRoute route) {
		testFixture, dialogue := newFixture(t, wire.Config{}), newConversation(testRoute, sonnetModel)
		testFixture.provider.BindsThinking = func(string) bool { return true }
		for range 7 {
			dialogue.runStep(testFixture)
		}
		testFixture.advanceClock(time.Hour)
		body, actual := dialogue.buildBody(), dialogue.runStep(testFixture)
		check.Equal(t, "status, reason and recovery", actual.formatSummary()+" "+actual.header.Get("X-Secateur-Recovery"), "200 edits-refused original")
		check.Equal(t, "body", string(testFixture.lastExchange().RawBody), body)
	})
}

func TestOverflow_OpensRound(t *testing.T) {
	runOnRoutes(t, allRoutes, func(t *testing.T, testRoute route) {
		testFixture, dialogue := newFixture(t, wire.Config{}, enableSigning), newConversation(testRoute, sonnetModel)
		testFixture.provider.ContextWindow = 36_000
		for range 7 {
			dialogue.runStep(testFixture)
		}
		var headers []string
		if testRoute.name != "vertex" {
			headers = []string{"Authorization", ""} // Without a key, the proxy signs each attempt separately.
		}
		actual := dialogue.send(testFixture, headers...)
		check.Equal(t, "status, reason and recovery", actual.formatSummary()+" "+actual.header.Get("X-Secateur-Recovery"), "200 pruned overflow")
	})
}

func TestCountTokens_WrappedRequestIsEdited(t *testing.T) {
	testFixture, dialogue := newFixture(t, wire.Config{}), newConversation(geminiRoute, "")
	testFixture.runToolLoop(func(int) { dialogue.runStep(testFixture) })
	actual := testFixture.post(strings.Replace(dialogue.buildPath(), "generateContent", "countTokens", 1),
		`{ "generateContentRequest" : `+dialogue.buildBody()+` }`, "X-Secateur-Session", dialogue.sessionID)
	check.Equal(t, "status and reason", actual.formatSummary(), "200 peek")
	check.Equal(t, "wrapped contents are trimmed", strings.Contains(gjson.GetBytes(testFixture.lastExchange().Body, "generateContentRequest.contents").Raw, "Tool result trimmed"), true)
}

func TestNamedUpstream_IsPrunedWithTenantPrefix(t *testing.T) {
	for _, prefix := range []string{"/t/acme/u/second", "/u/second/t/acme"} {
		testFixture := newFixture(t, wire.Config{}, func(options *proxy.Options) { check.NoError(t, options.AddUpstream("second="+options.OpenAIURL)) })
		dialogue := newConversation(newClaudeRoute("", prefix+"/v1/messages", `"model":"MODEL"`), sonnetModel)
		testFixture.runToolLoop(func(int) {
			check.Equal(t, "session", dialogue.runStep(testFixture).header.Get("X-Secateur-Session"), "acme/"+dialogue.sessionID)
		})
	}
}
