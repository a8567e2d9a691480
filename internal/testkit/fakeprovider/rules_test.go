package fakeprovider

import (
	"strings"
	"testing"

	"github.com/secateur/secateur/internal/testkit/check"
)

const (
	chatCallMessage    = `{"role":"assistant","content":null,"tool_calls":[{"id":"a","type":"function","function":{"name":"read","arguments":"{}"}}]}`
	chatResultMessage  = `{"role":"tool","tool_call_id":"a","content":"x"}`
	functionCallItem   = `{"type":"function_call","call_id":"a","name":"read","arguments":"{}"}`
	functionOutputItem = `{"type":"function_call_output","call_id":"a","output":"x"}`
	dropBlockMember    = `"thinking":{"type":"adaptive","block_binding":{"prefix_mismatch_behavior":"drop_block"}},`
	topLevelBreakpoint = `"cache_control":{"type":"ephemeral"},`

	compactionMember  = `"compaction":{"type":"summarize"},`
	summaryBlock      = `{"type":"compaction","content":"So far."}`
	threadMember      = `"thread":{"type":"continue","previous_message_id":"msg_1"},`
	browserStateBlock = `{"type":"browser_state","tabs":[]}`

	toolsItem        = `{"type":"additional_tools","role":"developer","tools":[{"type":"namespace","name":"functions","tools":[{"type":"custom","name":"exec"}]}]}`
	customCallItem   = `{"type":"custom_tool_call","call_id":"a","name":"exec","input":"1+1"}`
	customOutputItem = `{"type":"custom_tool_call_output","call_id":"a","output":"2"}`
)

func TestValidation_AcceptsValidAndRejectsInvalidRequests(t *testing.T) {
	userMessage, shortTTLBlock, longTTLBlock := buildUserText("hi"), addBreakpoint("5m", formatTextBlock("x")), addBreakpoint("1h", formatTextBlock("x"))
	buildBody := func(messages ...string) string { return buildMessagesBody(sonnetModel, "", messages...) }
	buildResponsesBody := func(items ...string) string { return buildInputBody("gpt-5.4", "", items...) }
	buildResultBody := func(content string) string {
		return buildBody(userMessage, buildAssistantMessage(buildToolUse("a")), buildUserMessage(`{"type":"tool_result","tool_use_id":"a","content":`+content+"}"))
	}
	buildBrowserBody := func(toolName, content string) string {
		return strings.Replace(buildResultBody(content), `"name":"read"`, `"toolset_name":"browser","name":"`+toolName+`"`, 1)
	}
	buildEditsBody := func(edits string) string {
		return buildMessagesBody(sonnetModel, `"context_management":{"edits":[`+edits+`]},`, userMessage)
	}
	for name, testCase := range map[string]struct {
		api               API
		body, beta        string
		expectedRejection string // empty if the request is valid
	}{
		"malformed JSON":     {Chat, `{"model":`, "", "not valid JSON"},
		"unpaired surrogate": {Messages, buildBody(`{"role":"user","content":"\ud83d"}`), "", "not valid JSON"},
		"duplicate key":      {Messages, buildMessagesBody(sonnetModel, `"model":"x",`, userMessage), "", "not valid JSON"},
		"no model":           {Responses, `{"input":"hi"}`, "", "model"},
		"no messages":        {Messages, buildBody(), "", "at least one"},
		"unknown role":       {Messages, buildBody(chatResultMessage), "", "unexpected role"},

		"parallel results":      {Messages, buildBody(userMessage, buildAssistantMessage(buildToolUse("a"), buildToolUse("b")), buildUserMessage(buildToolResult("b", "x"), buildToolResult("a", ""), formatTextBlock("go"))), "", ""},
		"orphan result":         {Messages, buildBody(buildUserMessage(buildToolResult("a", "x"))), "", "no `tool_use`"},
		"orphan in CountTokens": {CountTokens, buildBody(buildUserMessage(buildToolResult("a", "x"))), "", "no `tool_use`"},
		"duplicate result":      {Messages, buildBody(userMessage, buildAssistantMessage(buildToolUse("a")), buildUserMessage(buildToolResult("a", "x"), buildToolResult("a", "x"))), "", "no `tool_use`"},
		"missing result":        {Messages, buildBody(userMessage, buildAssistantMessage(buildToolUse("a"), buildToolUse("b")), buildUserMessage(buildToolResult("a", "x"))), "", "b has no `tool_result`"},
		"late result":           {Messages, buildBody(userMessage, buildAssistantMessage(buildToolUse("a")), userMessage, buildUserMessage(buildToolResult("a", "x"))), "", "no `tool_result`"},
		"ends in a call":        {Messages, buildBody(userMessage, buildAssistantMessage(buildToolUse("a"))), "", "no `tool_result`"},
		"result after text":     {Messages, buildBody(userMessage, buildAssistantMessage(buildToolUse("a")), buildUserMessage(formatTextBlock("x"), buildToolResult("a", "x"))), "", "must come before"},

		"empty block":           {Messages, buildBody(buildUserMessage(formatTextBlock(""))), "", "non-empty"},
		"empty string":          {Messages, buildBody(buildUserText("")), "", "non-empty"},
		"empty message":         {Messages, buildBody(buildUserMessage()), "", "non-empty"},
		"empty system":          {Messages, buildMessagesBody(sonnetModel, `"system":[`+formatTextBlock("")+`],`, userMessage), "", "non-empty"},
		"empty block in result": {Messages, buildResultBody(formatArray([]string{formatTextBlock("")})), "", "non-empty"},
		"bare string in result": {Messages, buildResultBody(`["x"]`), "", "list of blocks"},
		"untyped block":         {Messages, buildBody(buildUserMessage(`{"text":"x"}`)), "", "type: field required"},

		"four breakpoints":        {Messages, buildBody(buildUserMessage(longTTLBlock, longTTLBlock, shortTTLBlock, shortTTLBlock)), "", ""},
		"five breakpoints":        {Messages, buildMessagesBody(sonnetModel, `"tools":[`+addBreakpoint("5m", `{"name":"read"}`)+`],`, buildUserMessage(shortTTLBlock, shortTTLBlock, shortTTLBlock, shortTTLBlock)), "", "found 5"},
		"fifth at top level":      {Messages, buildMessagesBody(sonnetModel, topLevelBreakpoint, buildUserMessage(shortTTLBlock, shortTTLBlock, shortTTLBlock, shortTTLBlock, formatTextBlock("x"))), "", "found 5"},
		"five nested breakpoints": {Messages, buildResultBody(formatArray([]string{shortTTLBlock, shortTTLBlock, shortTTLBlock, shortTTLBlock, shortTTLBlock})), "", "found 5"},
		"1h after 5m":             {Messages, buildMessagesBody(sonnetModel, `"system":[`+shortTTLBlock+`],`, buildUserMessage(longTTLBlock)), "", "must not come after"},
		"unknown ttl":             {Messages, buildBody(buildUserMessage(addBreakpoint("2h", formatTextBlock("x")))), "", "ttl 5m or 1h"},
		"breakpoint on thinking":  {Messages, buildBody(userMessage, buildAssistantMessage(addBreakpoint("5m", `{"type":"thinking","thinking":"x"}`)), userMessage), "", "cannot carry"},

		"edits":                  {Messages, buildEditsBody(`{"type":"clear_thinking_20251015"},{"type":"clear_tool_uses_20250919"}`), "other, " + contextBeta, ""},
		"edits without beta":     {Messages, buildEditsBody(""), bindingBeta, contextBeta},
		"edits out of order":     {Messages, buildEditsBody(`{"type":"clear_tool_uses_20250919"},{"type":"clear_thinking_20251015"}`), contextBeta, "listed first"},
		"unknown edit":           {Messages, buildEditsBody(`{"type":"clear"}`), contextBeta, "unknown type"},
		"bare trigger":           {Messages, buildEditsBody(`{"type":"clear_tool_uses_20250919","trigger":5}`), contextBeta, "trigger needs"},
		"binding":                {Messages, buildMessagesBody(opus55Model, dropBlockMember, userMessage), bindingBeta, ""},
		"binding without beta":   {Messages, buildMessagesBody(opus55Model, dropBlockMember, userMessage), contextBeta, bindingBeta},
		"binding, thinking off":  {Messages, buildMessagesBody(opus55Model, strings.Replace(dropBlockMember, "adaptive", "disabled", 1), userMessage), bindingBeta, "thinking.type"},
		"binding, between tools": {Messages, buildMessagesBody(opus55Model, strings.Replace(dropBlockMember, "adaptive", "between_tools", 1), userMessage), bindingBeta, "thinking.type"},
		"unknown behavior":       {Messages, buildMessagesBody(opus55Model, strings.Replace(dropBlockMember, "drop_block", "drop", 1), userMessage), bindingBeta, "error or drop_block"},

		"compaction with edits":          {Messages, buildMessagesBody(sonnetModel, compactionMember+buildClearingMember(""), userMessage), contextBeta, "cannot be combined"},
		"compaction by threshold":        {Messages, buildEditsBody(`{"type":"compact_20260112"}`), contextBeta, ""},
		"orphan before a summary":        {Messages, buildBody(buildUserMessage(buildToolResult("a", "x")), buildAssistantMessage(buildToolUse("b"), summaryBlock), userMessage), "", ""},
		"orphan before a failed summary": {Messages, buildBody(buildUserMessage(buildToolResult("a", "x")), buildAssistantMessage(`{"type":"compaction","content":null}`), userMessage), "", "no `tool_use`"},
		"empty summary":                  {Messages, buildBody(buildAssistantMessage(`{"type":"compaction","content":""}`), userMessage), "", "must not be empty"},

		"empty system entries":       {Messages, buildBody(userMessage, `{"role":"system","content":[]}`, `{"role":"system","content":""}`), "", ""},
		"thread continued":           {Messages, buildMessagesBody(sonnetModel, threadMember, buildUserMessage(buildToolResult("a", "x"))), "", ""},
		"thread with a later orphan": {Messages, buildMessagesBody(sonnetModel, threadMember, userMessage, buildUserMessage(buildToolResult("a", "x"))), "", "no `tool_use`"},
		"thread without previous id": {Messages, buildMessagesBody(sonnetModel, `"thread":{"type":"continue"},`, userMessage), "", "previous_message_id"},
		"thread created":             {Messages, buildMessagesBody(sonnetModel, `"thread":{"type":"create"},`, buildUserMessage(buildToolResult("a", "x"))), "", "no `tool_use`"},

		"tabs":                  {Messages, buildBrowserBody("list_tabs", "["+browserStateBlock+"]"), "", ""},
		"tabs as a placeholder": {Messages, buildBrowserBody("list_tabs", `"[cleared]"`), "", "exactly one"},
		"tabs with text":        {Messages, buildBrowserBody("new_tab", formatArray([]string{browserStateBlock, formatTextBlock("x")})), "", "exactly one"},
		"tabs failed":           {Messages, buildBrowserBody("close_tab", `"no such tab","is_error":true`), "", ""},
		"page with tabs":        {Messages, buildBrowserBody("navigate", formatArray([]string{formatTextBlock("x"), browserStateBlock})), "", ""},
		"page with tabs twice":  {Messages, buildBrowserBody("navigate", formatArray([]string{browserStateBlock, browserStateBlock})), "", "at most one"},

		"tools item":             {Responses, buildResponsesBody(toolsItem, userMessage, customCallItem, customOutputItem), "", ""},
		"tools item of a user":   {Responses, buildResponsesBody(strings.Replace(toolsItem, "developer", "user", 1), userMessage), "", "role developer"},
		"nameless namespace":     {Responses, buildResponsesBody(strings.Replace(toolsItem, `"name":"functions",`, "", 1), userMessage), "", "needs a name"},
		"output of another kind": {Responses, buildResponsesBody(userMessage, customCallItem, functionOutputItem), "", "no tool call"},
		"tool search":            {Responses, buildResponsesBody(userMessage, `{"type":"tool_search_call","call_id":"s"}`, `{"type":"tool_search_output","call_id":"s","tools":[]}`), "", ""},
		"orphan in a compaction": {Compact, buildResponsesBody(userMessage, functionOutputItem), "", "no tool call"},

		"chat reused id":      {Chat, buildBody(userMessage, chatCallMessage, chatResultMessage, chatCallMessage, chatResultMessage), "", ""},
		"chat no messages":    {Chat, buildBody(), "", "at least one"},
		"chat orphan":         {Chat, buildBody(userMessage, chatResultMessage), "", "must answer"},
		"chat missing result": {Chat, buildBody(userMessage, chatCallMessage), "", "must be followed"},
		"chat late result":    {Chat, buildBody(userMessage, chatCallMessage, userMessage, chatResultMessage), "", "must be followed"},
		"chat empty part":     {Chat, buildBody(buildUserMessage(formatTextBlock(""))), "", "non-empty"},
		"chat foreign part":   {Chat, buildBody(buildUserMessage(`{"type":"input_text","text":"x"}`)), "", "invalid content type"},

		"responses string":       {Responses, `{"model":"gpt-5.4","input":"hi"}`, "", ""},
		"responses incremental":  {Responses, buildInputBody("gpt-5.4", `"previous_response_id":"r",`, functionOutputItem), "", ""},
		"responses no input":     {Responses, buildResponsesBody(), "", "input: field required"},
		"responses orphan":       {Responses, buildResponsesBody(userMessage, functionOutputItem), "", "no tool call"},
		"responses no output":    {Responses, buildResponsesBody(userMessage, functionCallItem, userMessage), "", "no tool output"},
		"responses empty part":   {Responses, buildResponsesBody(functionCallItem, strings.Replace(functionOutputItem, `"x"`, `[{"type":"input_text","text":""}]`, 1)), "", "non-empty"},
		"responses foreign part": {Responses, buildResponsesBody(buildUserMessage(formatTextBlock("x"))), "", "invalid content type"},
	} {
		t.Run(name, func(t *testing.T) {
			fixture := newProviderFixture(t)
			if testCase.expectedRejection == "" {
				fixture.mustPost(testCase.api, testCase.body, "Anthropic-Beta", testCase.beta)
				return
			}
			exchange := fixture.postRequest(testCase.api, testCase.body, "Anthropic-Beta", testCase.beta)
			assertRejection(t, exchange, 400, testCase.expectedRejection)
			check.Equal(t, "error type", getResponseField(exchange, "error.type").Str, "invalid_request_error")
			check.Equal(t, "script calls", len(fixture.scriptCalls), 0)
		})
	}
}

func TestCountTokens_CountsTextAndImagesWithoutCaching(t *testing.T) {
	fixture := newProviderFixture(t)
	imageBlock := `{"type":"image","source":{"type":"base64","data":"` + makeFillerText("A", 9000) + `"}}`
	request := buildMessagesBody(sonnetModel, "", buildUserMessage(addBreakpoint("5m", formatTextBlock(strings.Repeat("é", 290))), formatTextBlock("abc"), imageBlock))
	check.Equal(t, "token count", getResponseField(fixture.mustPost(CountTokens, request), "input_tokens").Int(), 100+2+ImageTokens)
	check.Equal(t, "usage after CountTokens, which does not write the cache", fixture.mustPost(Messages, request).Usage, Usage{UncachedTokens: 1702, OutputTokens: 2})
}

func TestTurnResultCount_ResetsAtUserTurn(t *testing.T) {
	fixture, userMessage := newProviderFixture(t), buildUserText("hi")
	callMessage, resultMessage := buildAssistantMessage(buildToolUse("a")), buildUserMessage(buildToolResult("a", "x"))
	internalContextMessage, imageMessage := buildUserText("<<<BEGIN_OPENCLAW_INTERNAL_CONTEXT>>>"), buildUserMessage(`{"type":"image_url","image_url":{"url":"data:"}}`)
	check.Equal(t, "Messages", fixture.mustPost(Messages, buildMessagesBody(sonnetModel, "", userMessage, callMessage, resultMessage, userMessage, callMessage, resultMessage, callMessage, resultMessage, internalContextMessage)).TurnResultCount, 2)
	check.Equal(t, "Chat", fixture.mustPost(Chat, buildMessagesBody("m", "", chatCallMessage, chatResultMessage, userMessage, chatCallMessage, chatResultMessage, imageMessage, internalContextMessage)).TurnResultCount, 1)
	check.Equal(t, "Responses", fixture.mustPost(Responses, buildInputBody("m", "", functionCallItem, functionOutputItem, userMessage, functionCallItem, functionOutputItem, internalContextMessage)).TurnResultCount, 1)
}
