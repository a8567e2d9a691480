package clouds

import (
	"fmt"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/secateur/secateur/internal/proxy"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/wire"
)

// runAutoSession runs a session with pauses in mode auto, and checks that the provider rejects no request. It returns
// the fixture and the concatenated request bodies that the provider received.
func runAutoSession(t *testing.T, testRoute route, model string) (testFixture *fixture, sentBodies string) {
	testFixture, dialogue := newFixture(t, wire.Config{Mode: settings.ModeAuto}, func(options *proxy.Options) { options.ContextWindow = 0 }), newConversation(testRoute, model)
	dialogue.route.bodyTemplate = strings.Replace(testRoute.bodyTemplate, `"name":"read"`, `"name":"mcp__secateur__recall"`, 1)
	for stepIndex := range 16 {
		if stepIndex%5 == 4 {
			testFixture.advanceClock(10 * time.Minute)
		} else if stepIndex == 13 {
			testFixture.advanceClock(48 * time.Hour)
		}
		dialogue.runStep(testFixture)
		testFixture.proxy.Wait()
		sentBodies += string(testFixture.lastExchange().Body) + "\n"
	}
	check.Equal(t, "provider request count", len(testFixture.provider.Exchanges()), 16)
	return testFixture, sentBodies
}

func TestRecall_StubHandleReturnsResult(t *testing.T) {
	runOnRoutes(t, allRoutes, func(t *testing.T, testRoute route) {
		testFixture, sentBodies := runAutoSession(t, testRoute, sonnetModel)
		handleMatch := regexp.MustCompile(`recall\(\\"(\w+)\\"\)`).FindStringSubmatch(sentBodies)
		if handleMatch == nil {
			t.Fatal("the sent bodies contain no stub with a recall handle, expected at least one")
		}
		actual := testFixture.post("/mcp", fmt.Sprintf(`{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"recall","arguments":{"id":%q}}}`, handleMatch[1]),
			"Content-Type", "application/json", "Accept", "application/json, text/event-stream")
		check.Equal(t, "recall response contains the original result", strings.Contains(actual.body, quoteJSON(buildLogText(0))), true)
	})
}
