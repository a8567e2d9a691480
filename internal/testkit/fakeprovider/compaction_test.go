package fakeprovider

import (
	"slices"
	"testing"

	"github.com/secateur/secateur/internal/testkit/check"
)

func TestCompaction_EarlierHistoryIsIgnored(t *testing.T) {
	fixture := newProviderFixture(t)
	originalHistory := fixture.buildSignedHistory()
	fixture.setReply(Reply{Text: "So far."})
	compactionExchange := fixture.mustPost(Messages, buildMessagesBody(opus55Model, compactionMember, originalHistory...))
	check.Equal(t, "stop reason and content", getResponseField(compactionExchange, "[stop_reason,content]").Raw, `["compaction",[`+summaryBlock+`]]`)

	history := fixture.appendThinkingTurn("", slices.Concat(originalHistory, []string{buildAssistantMessage(summaryBlock), buildUserText("go on")}))
	truncatedExchange := fixture.mustPost(Messages, buildMessagesBody(opus55Model, "", history[len(originalHistory):]...))
	editedExchange := fixture.mustPost(Messages, buildMessagesBody(opus55Model, "", replaceInHistory(history, "output of c1", makeFillerText("x", 500))...))
	check.Equal(t, "prompt tokens", editedExchange.Usage.PromptTokens(), truncatedExchange.Usage.PromptTokens())
}

func TestResponsesCompact_ReturnsCompactionItemAndSharesCache(t *testing.T) {
	fixture := newProviderFixture(t)
	request := buildInputBody("gpt-6.3-astra", "", toolsItem, buildUserText(makeFillerText("x", 2000)), customCallItem, customOutputItem)
	turnExchange, compactionExchange := fixture.mustPost(Responses, request), fixture.mustPost(Compact, request)
	check.Equal(t, "HasTools", turnExchange.HasTools, true)
	check.Equal(t, "response object and output", getResponseField(compactionExchange, "[object,output.#,output.0.role,output.1.type]").Raw, `["response.compaction",2,"user","compaction"]`)
	check.Equal(t, "cached tokens", int(getResponseField(compactionExchange, "usage.input_tokens_details.cached_tokens").Int()), turnExchange.Usage.PromptTokens())
}
