package clouds

import (
	"strings"
	"testing"

	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/wire"
)

func TestAutoMode_AddsBreakpointsAndLongTTL(t *testing.T) {
	runOnRoutes(t, claudeRoutes, func(t *testing.T, testRoute route) {
		testFixture, sentBodies := runAutoSession(t, testRoute, sonnetModel)
		lastBody := string(testFixture.lastExchange().Body)
		check.Equal(t, "a cache breakpoint is added to the caller's", strings.Count(lastBody, `"cachePoint"`)+strings.Count(lastBody, `"cache_control"`) > 1, true)
		check.Equal(t, "a request has the 1h TTL", strings.Contains(sentBodies, `"ttl":"1h"`), true)
	})
}

func TestServerClearing_IsUsedExceptOnConverse(t *testing.T) {
	runOnRoutes(t, claudeRoutes, func(t *testing.T, testRoute route) {
		testFixture, sentBodies := runAutoSession(t, testRoute, opusModel)
		supportsServerClearing := testRoute.name != "converse"
		check.Equal(t, "the clear_tool_uses edit is sent", strings.Contains(sentBodies, wire.EditClearToolUses), supportsServerClearing)
		check.Equal(t, "the provider clears results", testFixture.lastExchange().ClearedResultCount > 0, supportsServerClearing)
	})
}
