package fakeprovider

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/secateur/secateur/internal/testkit/check"
)

func TestFaults_ChangeCacheReadAfterEdit(t *testing.T) {
	for faults, expectedReadTokens := range map[Faults]int{{}: 2000, {TokenMultiplier: 1.5}: 3000, {IgnoresAddedBreakpoints: true}: 0, {ExpiresEarlyEntries: true}: 0} {
		fixture := newProviderFixture(t)
		fixture.Faults = faults
		boundaryMessage := buildUserMessage(addBreakpoint("5m", formatTextBlock(largeText)))
		fixture.mustPost(Messages, buildMessagesBody(sonnetModel, topLevelBreakpoint, boundaryMessage, buildUserText("a"), buildUserText("b")))
		fixture.advanceClock(4 * time.Minute)
		check.Equal(t, "write tokens with warm cache", fixture.mustPost(Messages, buildMessagesBody(sonnetModel, topLevelBreakpoint, buildUserText(largeText), buildUserText("a"), buildUserText("b"))).Usage.CacheWriteTokens(), 0)
		fixture.advanceClock(4 * time.Minute)
		check.Equal(t, fmt.Sprintf("%+v", faults), fixture.mustPost(Messages, buildMessagesBody(sonnetModel, topLevelBreakpoint, boundaryMessage, buildUserText("edited"), buildUserText("b"))).Usage.CacheReadTokens, expectedReadTokens)
	}
}

func TestFaults_ChangeClearedResultCount(t *testing.T) {
	const clearingMember = `"context_management":{"edits":[{"type":"clear_tool_uses_20250919","trigger":{"type":"input_tokens","value":1},` +
		`"keep":{"type":"tool_uses","value":2},"exclude_tools":["plan"]}]},`
	history := []string{buildUserText("go")}
	for _, toolName := range []string{"read", "read", "read", "plan", "read"} {
		history = append(history, buildAssistantMessage(strings.Replace(buildToolUse("a"), "read", toolName, 1)), buildUserMessage(buildToolResult("a", largeText)))
	}
	for faults, expectedClearedCount := range map[Faults]int{{}: 3, {KeepSkipsExcluded: true}: 2, {KeepOffset: 1}: 2, {KeepOffset: -2}: 4} {
		fixture := newProviderFixture(t)
		fixture.Faults = faults
		check.Equal(t, fmt.Sprintf("%+v", faults), fixture.mustPost(Messages, buildMessagesBody(sonnetModel, clearingMember, history...), "Anthropic-Beta", contextBeta).ClearedResultCount, expectedClearedCount)
	}
}

func TestBreakpoint_InToolOutputIsValidatedAndCached(t *testing.T) {
	fixture := newProviderFixture(t)
	sendToolOutput := func(output, userText string) Exchange {
		return fixture.postRequest(Responses, buildInputBody("gpt-5.6", "", `{"type":"function_call","call_id":"a"}`, `{"type":"function_call_output","call_id":"a","output":`+output+`}`, buildUserText(userText)))
	}
	outputParts := `[{"type":"input_text","text":` + quoteJSON(largeText) + `,"prompt_cache_breakpoint":{"mode":"explicit"}}]`
	sendToolOutput(outputParts, "one")
	check.Equal(t, "cache read tokens", sendToolOutput(quoteJSON(largeText), "two").Usage.CacheReadTokens, 2000)
	assertRejection(t, sendToolOutput(strings.Replace(outputParts, "explicit", "other", 1), "two"), 400, "prompt_cache_breakpoint")
	assertRejection(t, sendToolOutput(strings.Replace(outputParts, "input_text", "output_text", 1), "two"), 400, "prompt_cache_breakpoint")
}
