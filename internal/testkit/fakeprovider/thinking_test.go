package fakeprovider

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"github.com/secateur/secateur/internal/testkit/check"
)

// appendThinkingTurn returns history extended by an assistant message with signed thinking and one tool call, and by
// that call's result.
func (f *providerFixture) appendThinkingTurn(members string, history []string) []string {
	f.t.Helper()
	id := fmt.Sprint("c", len(history))
	f.setReply(Reply{Thinking: "about " + id, Calls: []Call{{ID: id, Name: "read", Input: `{"a":1,"b":2}`}}})
	content := getResponseField(f.mustPost(Messages, buildMessagesBody(opus55Model, members, history...), "Anthropic-Beta", bindingBeta), "content").Raw
	return slices.Concat(history, []string{`{"role":"assistant","content":` + content + "}", buildUserMessage(buildToolResult(id, "output of "+id))})
}

// buildSignedHistory returns a history with signed thinking in messages 1, 3 and 5.
func (f *providerFixture) buildSignedHistory() []string {
	return f.appendThinkingTurn("", f.appendThinkingTurn("", f.appendThinkingTurn("", []string{buildUserText("hi")})))
}

func replaceInHistory(history []string, oldText, newText string) []string {
	editedHistory := slices.Clone(history)
	for i := range editedHistory {
		editedHistory[i] = strings.ReplaceAll(editedHistory[i], oldText, newText)
	}
	return editedHistory
}

func TestThinking_IsBoundToPrefix(t *testing.T) {
	fixture := newProviderFixture(t)
	history := fixture.buildSignedHistory()
	omitThinking := func(messageIndexes ...int) []string {
		editedHistory := slices.Clone(history)
		for _, i := range messageIndexes {
			editedHistory[i] = buildAssistantMessage(gjson.Get(history[i], "content.1").Raw)
		}
		return editedHistory
	}
	prunedHistory := replaceInHistory(history, "output of c3", "pruned")
	for name, request := range map[string]string{
		"unchanged":        buildMessagesBody(opus55Model, `"temperature":1,`, history...),
		"JSON formatting":  gjson.Get(buildMessagesBody(opus55Model, "", history...), `@pretty:{"sortKeys":true}`).Raw,
		"input key order":  buildMessagesBody(opus55Model, "", replaceInHistory(history, `"a":1,"b":2`, `"b":2,"a":1`)...),
		"escapes":          buildMessagesBody(opus55Model, "", replaceInHistory(history, "output", `\u006futput`)...),
		"added breakpoint": buildMessagesBody(opus55Model, "", replaceInHistory(history, buildUserText("hi"), buildUserMessage(addBreakpoint("5m", formatTextBlock("hi"))))...),
		"last result":      buildMessagesBody(opus55Model, "", replaceInHistory(history, "output of c5", "pruned")...),
		"oldest omitted":   buildMessagesBody(opus55Model, "", omitThinking(1)...),
		"newest omitted":   buildMessagesBody(opus55Model, "", omitThinking(5)...),
		"all omitted":      buildMessagesBody(opus55Model, "", replaceInHistory(omitThinking(1, 3, 5), "output", "pruned")...),
		"an earlier model": buildMessagesBody(sonnetModel, "", prunedHistory...),
	} {
		check.Equal(t, name, fixture.postRequest(Messages, request).Rejection, "")
	}
	const invalidSignatureFormat = "messages.%d.content.0: Invalid `signature` in `thinking` block"
	const prefixMismatchFormat = invalidSignatureFormat + ". The block is bound to a different conversation."
	for _, testCase := range []struct{ request, expectedRejection string }{
		{buildMessagesBody(opus55Model, "", prunedHistory...), fmt.Sprintf(prefixMismatchFormat, 5)},
		{buildMessagesBody("claude-fable-5-1-20261001", "", prunedHistory...), fmt.Sprintf(prefixMismatchFormat, 5)},
		{buildMessagesBody(opus55Model, strings.Replace(dropBlockMember, "drop_block", "error", 1), prunedHistory...), fmt.Sprintf(prefixMismatchFormat, 5)},
		{buildMessagesBody(opus55Model, `"system":"new",`, history...), fmt.Sprintf(prefixMismatchFormat, 1)},
		{buildMessagesBody(opus55Model, `"tools":[{"name":"recall"}],`, history...), fmt.Sprintf(prefixMismatchFormat, 1)},
		{buildMessagesBody(opus55Model, "", omitThinking(3)...), fmt.Sprintf(prefixMismatchFormat, 5)},
		{buildMessagesBody(opus55Model, dropBlockMember, replaceInHistory(history, "about c3", "altered")...), fmt.Sprintf(invalidSignatureFormat, 3)},
		{buildMessagesBody(opus55Model, "", buildUserText("hi"), buildAssistantMessage(`{"type":"thinking","thinking":"x","signature":"made-up"}`)), fmt.Sprintf(invalidSignatureFormat, 1)},
	} {
		assertRejection(t, fixture.postRequest(Messages, testCase.request, "Anthropic-Beta", bindingBeta), 400, testCase.expectedRejection)
	}
}

func TestThinking_BindingDependsOnModel(t *testing.T) {
	fixture := newProviderFixture(t)
	prunedHistory := replaceInHistory(fixture.buildSignedHistory(), "output of c1", "pruned")
	for model, shouldBind := range map[string]bool{
		"claude-opus-5-6": true, "claude-sonnet-5-6": true, "claude-haiku-5-5": true, "claude-mythos-5-1": true,
		"claude-opus-6": true, "claude-sonnet-5-10": true, "anthropic/claude-opus-5.6": true, "us.anthropic.claude-fable-5-2-v1:0": true,
		"claude-opus-5": false, "claude-fable-5": false, "claude-opus-5-20260701": false, "claude-opus-4-8": false,
		"claude-3-7-sonnet": false, "gpt-6.3-astra": false,
	} {
		check.Equal(t, model, fixture.postRequest(Messages, buildMessagesBody(model, "", prunedHistory...)).Rejection != "", shouldBind)
	}
	fixture = newProviderFixture(t)
	fixture.BindsThinking = func(model string) bool { return model == sonnetModel }
	assertRejection(t, fixture.postRequest(Messages, buildMessagesBody(sonnetModel, "", prunedHistory...)), 400, "different conversation")
	fixture.mustPost(Messages, buildMessagesBody(opus55Model, "", prunedHistory...))
}

func TestThinking_IsBoundToSystemMessages(t *testing.T) {
	fixture := newProviderFixture(t)
	history := fixture.appendThinkingTurn("", []string{buildUserText("hi"), `{"role":"system","content":[],"output_config":{"effort":"low"}}`})
	fixture.mustPost(Messages, buildMessagesBody(opus55Model, "", history...))
	assertRejection(t, fixture.postRequest(Messages, buildMessagesBody(opus55Model, "", slices.Delete(history, 1, 2)...)), 400, "different conversation")
}

func TestThinking_IsBoundOnChatAPI(t *testing.T) {
	for _, thinkingKey := range []string{thinkingBlocksKey, reasoningDetailsKey} {
		fixture := newProviderFixture(t)
		fixture.setReply(Reply{Thinking: "hm", Calls: []Call{{ID: "a", Name: "read"}}})
		history := []string{buildUserText("hi")}
		for _, output := range []string{`"first"`, `"second"`} {
			reply := getResponseField(fixture.mustPost(Chat, buildMessagesBody(opus55Model, "", history...)), "choices.0.message.{role,tool_calls,"+thinkingKey+"}")
			history = append(history, reply.Raw, strings.Replace(chatResultMessage, `"x"`, output, 1))
		}
		fixture.mustPost(Chat, buildMessagesBody(opus55Model, "", replaceInHistory(history, "second", "pruned")...))
		prunedHistory := replaceInHistory(history, "first", "pruned")
		fixture.mustPost(Chat, buildMessagesBody(sonnetModel, "", prunedHistory...))
		assertRejection(t, fixture.postRequest(Chat, buildMessagesBody(opus55Model, "", prunedHistory...)), 400, "messages[3]."+thinkingKey+"[0]: Invalid `signature`")
	}
}

func TestDropBlock_RemovesThinkingAfterEdit(t *testing.T) {
	fixture := newProviderFixture(t)
	history := fixture.buildSignedHistory()
	sendHistory := func(history []string) Exchange {
		return fixture.mustPost(Messages, buildMessagesBody(opus55Model, dropBlockMember, history...), "Anthropic-Beta", bindingBeta)
	}
	uneditedExchange := sendHistory(history)
	check.Equal(t, "transformations of unedited history", getResponseField(uneditedExchange, "input_transformations").Raw, "[]")

	prunedHistory := replaceInHistory(history, "output of c1", "pruned of c1")
	exchange := sendHistory(prunedHistory)
	const droppedPathsQuery, expectedDroppedPaths = "input_transformations.#.path", `["messages.3.content.0","messages.5.content.0"]`
	check.Equal(t, "dropped paths", getResponseField(exchange, droppedPathsQuery).Raw, expectedDroppedPaths)
	check.Equal(t, "DroppedThinkingCount", exchange.DroppedThinkingCount, 2)
	check.Equal(t, "prompt tokens", exchange.Usage.PromptTokens(), uneditedExchange.Usage.PromptTokens()-2*CountTextTokens("about c3"))

	extendedHistory := fixture.appendThinkingTurn(dropBlockMember, fixture.appendThinkingTurn(dropBlockMember, prunedHistory))
	check.Equal(t, "dropped paths after two more turns", getResponseField(sendHistory(extendedHistory), droppedPathsQuery).Raw, expectedDroppedPaths)
	assertRejection(t, fixture.postRequest(Messages, buildMessagesBody(opus55Model, "", extendedHistory...)), 400, "different conversation")
	restoredExchange := sendHistory(replaceInHistory(extendedHistory, "pruned", "output"))
	check.Equal(t, "dropped paths after reverting the edit", getResponseField(restoredExchange, droppedPathsQuery).Raw, `["messages.7.content.0","messages.9.content.0"]`)
}

func TestServerClearing_AppliesEditOptions(t *testing.T) {
	history := []string{buildUserText("hi")}
	for _, id := range []string{"a", "b", "c", "d", "e"} {
		history = append(history, buildAssistantMessage(buildToolUse(id)), buildUserMessage(buildToolResult(id, makeFillerText(id, 1000))))
	}
	const lowTrigger = `,"trigger":{"type":"input_tokens","value":5000}`
	for options, expectedClearedCount := range map[string]int{
		"":         0,
		lowTrigger: 2,
		lowTrigger + `,"keep":{"type":"tool_uses","value":1}`:                 4,
		lowTrigger + `,"keep":{"type":"tool_uses","value":9}`:                 0,
		lowTrigger + `,"exclude_tools":["read"]`:                              0,
		lowTrigger + `,"exclude_tools":["write"]`:                             2,
		lowTrigger + `,"clear_at_least":{"type":"input_tokens","value":1900}`: 2,
		lowTrigger + `,"clear_at_least":{"type":"input_tokens","value":2000}`: 0,
		`,"trigger":{"type":"tool_uses","value":4}`:                           2,
		`,"trigger":{"type":"tool_uses","value":5}`:                           0,
	} {
		fixture := newProviderFixture(t)
		request := buildMessagesBody(sonnetModel, buildClearingMember(options), history...)
		exchange, countExchange := fixture.mustPost(Messages, request, "Anthropic-Beta", contextBeta), fixture.mustPost(CountTokens, request, "Anthropic-Beta", contextBeta)
		appliedEdits, savedTokens := getResponseField(exchange, "context_management.applied_edits"), expectedClearedCount*(1000-CountTextTokens(clearedPlaceholder))
		check.Equal(t, options+" applied edit count", len(appliedEdits.Array()), min(expectedClearedCount, 1))
		check.Equal(t, options+" cleared tool uses", int(appliedEdits.Get("0.cleared_tool_uses").Int()), expectedClearedCount)
		check.Equal(t, options+" cleared tokens", int(appliedEdits.Get("0.cleared_input_tokens").Int()), savedTokens)
		check.Equal(t, options+" ClearedResultCount", exchange.ClearedResultCount, expectedClearedCount)
		check.Equal(t, options+" counted tokens", int(getResponseField(countExchange, "input_tokens").Int()), exchange.Usage.PromptTokens())
		check.Equal(t, options+" original tokens", int(getResponseField(countExchange, "context_management.original_input_tokens").Int()), exchange.Usage.PromptTokens()+savedTokens)
	}
}

func buildClearingMember(options string) string {
	return `"context_management":{"edits":[{"type":"clear_tool_uses_20250919"` + options + `}]},`
}

func TestServerClearing_KeepsThinkingValid(t *testing.T) {
	fixture := newProviderFixture(t)
	members := buildClearingMember(`,"trigger":{"type":"tool_uses","value":1},"keep":{"type":"tool_uses","value":1}`)
	check.Equal(t, "ClearedResultCount", fixture.mustPost(Messages, buildMessagesBody(opus55Model, members, fixture.buildSignedHistory()...), "Anthropic-Beta", contextBeta).ClearedResultCount, 2)
}
