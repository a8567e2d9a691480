package format_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/secateur/secateur/internal/descriptor"
	"github.com/secateur/secateur/internal/format"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/wire"
)

var (
	thousandCharString = `"` + strings.Repeat("x", 1000) + `"`
	largeFileData      = `"` + strings.Repeat("A", 200_000) + `"`
)

func wrapInResult(blocks string) string {
	return `{"role":"user","content":[{"type":"tool_result","content":[` + blocks + `]}]}`
}

func wrapInReply(blocks string) string { return `{"role":"assistant","content":[` + blocks + `]}` }

var weightCases = []struct {
	format         wire.Format
	message        string
	expectedWeight uint32
}{
	{wire.FormatAnthropic, wrapInResult(`{"type":"document","title":"ab","source":{"type":"text","media_type":"text/plain","data":` + thousandCharString + `}}`), 1002},
	{wire.FormatAnthropic, wrapInResult(`{"type":"document","source":{"type":"base64","data":` + largeFileData + `}}`), 20_000},
	{wire.FormatAnthropic, wrapInResult(`{"type":"document","source":{"type":"content","content":[{"type":"image","source":{"data":` + largeFileData + `}}]}}`), 8000},
	{wire.FormatAnthropic, wrapInResult(`{"type":"search_result","source":"s","content":[{"type":"text","text":` + thousandCharString + `}]}`), 1001},
	{wire.FormatAnthropic, wrapInResult(`{"type":"browser_state","tabs":[{"tab_id":"1","title":` + thousandCharString + `}]}`), 1000},
	{wire.FormatAnthropic, `{"role":"user","content":[{"type":"document","source":{"type":"url","url":"u"}}]}`, 8000},
	{wire.FormatAnthropic, wrapInReply(`{"type":"mcp_tool_result","tool_use_id":"a","content":` + thousandCharString + `}`), 1000},
	{wire.FormatAnthropic, wrapInReply(`{"type":"server_tool_use","id":"a","name":"n","input":{"code":` + thousandCharString + `}}`), 1001},
	{wire.FormatAnthropic, wrapInReply(`{"type":"web_search_tool_result","content":[{"type":"web_search_result","url":"u","encrypted_content":` + thousandCharString + `}]}`), 1001},
	{wire.FormatAnthropic, wrapInReply(`{"type":"bash_code_execution_tool_result","content":{"stdout":` + thousandCharString + `,"content":[{"type":"bash_code_execution_output","file_id":"f"}]}}`), 1000},
	{wire.FormatOpenAIChat, `{"role":"user","content":[{"type":"file","file":{"file_data":` + largeFileData + `}}]}`, 20_000},
	{wire.FormatOpenAIChat, `{"role":"user","content":[{"type":"input_audio","input_audio":{"data":` + largeFileData + `,"format":"wav"}}]}`, 20_003},
	{wire.FormatOpenAIResponses, `{"type":"function_call_output","output":[{"type":"input_file","file_id":"f"}]}`, 8000},
	{wire.FormatOpenAIResponses, `{"type":"mcp_call","id":"i","name":"n","output":` + thousandCharString + `}`, 1001},
	{wire.FormatOpenAIResponses, `{"type":"shell_call_output","output":[{"stdout":` + thousandCharString + `,"stderr":"e"}]}`, 1001},
	{wire.FormatOpenAIResponses, `{"type":"computer_call_output","output":{"type":"computer_screenshot","image_url":` + largeFileData + `}}`, 8000},
	{wire.FormatOpenAIResponses, `{"type":"image_generation_call","result":` + largeFileData + `}`, 8000},
	{wire.FormatOpenAIResponses, `{"type":"agent_message","content":[{"type":"input_text","text":` + thousandCharString + `}]}`, 1000},
	{wire.FormatOpenAIResponses, `{"type":"additional_tools","tools":[{"description":` + thousandCharString + `}]}`, 0},
	{wire.FormatOpenClaw, `{"role":"toolResult","content":[{"type":"document","data":` + thousandCharString + `}]}`, 0},
}

func TestDescribe_CountsWeightOfEachBlockType(t *testing.T) {
	for _, testCase := range weightCases {
		messageDescriptor := mustDescribe(testCase.format, testCase.message)
		for _, slot := range messageDescriptor.Slots {
			messageDescriptor.Weight += slot.Weight
		}
		check.Equal(t, fmt.Sprintf("%.130s", testCase.message), messageDescriptor.Weight, testCase.expectedWeight)
	}
}

func TestSoftTrim_NoteListsRemovedAttachments(t *testing.T) {
	const (
		trimNotePrefix       = `\n\n[Tool result trimmed: kept first 2 chars and last 2 chars of `
		attachmentNotePrefix = `\n[Removed during context pruning, but for any text above: `
		pdfBlock             = `{"type":"document","source":{"type":"base64","data":"AAAA"}}`
	)
	config := wire.Config{Mode: "cache-ttl", SoftTrimRatio: new(0.0), SoftTrim: &wire.SoftTrim{MaxChars: new(8), HeadChars: new(2), TailChars: new(2)}}
	for blocks, expected := range map[string]string{
		`{"type":"text","text":"01234"},` + pdfBlock + `,{"type":"text","text":"56789"}`:       `01\n...\n89` + trimNotePrefix + `11 chars.]` + attachmentNotePrefix + `document]`,
		`{"type":"search_result","content":[{"type":"text","text":"0123456789"}]},` + pdfBlock: `01\n...\n89` + trimNotePrefix + `10 chars.]` + attachmentNotePrefix + `search_result, document]`,
		`{"type":"text","text":"see"},` + pdfBlock:                                             `see` + attachmentNotePrefix + `document]`,
		`{"type":"image"},` + pdfBlock:                                                         `[i\n...\nl]` + trimNotePrefix + `49 chars.]` + attachmentNotePrefix + `document]`,
		`{"type":"search_result","title":"short"}`:                                             "",
	} {
		if expected = wrapInResult(`{"type":"text","text":"` + expected + `"}`); strings.Contains(blocks, "short") {
			expected = wrapInResult(blocks)
		}
		check.Equal(t, blocks, string(mustPrune(t, wire.FormatAnthropic, config, 1000, embedInHistory(wrapInResult(blocks))...).Answer.Messages[1]), expected)
	}
}

func TestExtractResultText_IncludesDocumentText(t *testing.T) {
	_, text, err := format.ExtractResultText([]byte(wrapInResult(`{"type":"text","text":"a"},{"type":"document","source":{"type":"text","data":"b"}}`)), 0)
	check.NoError(t, err)
	check.Equal(t, "text", text, "a\nb")
}

func TestDescribe_ProtectedResultKeepsSlotAndForms(t *testing.T) {
	slots := mustDescribe(wire.FormatAnthropic, wrapInResult(`{"type":"text","text":"The user answered: `+thousandCharString[1:]+`}`)).Slots
	check.Equal(t, "slot has a trim form", len(slots) == 1 && slots[0].FindTrimForm(descriptor.TrimSizes{Max: 40, Head: 10, Tail: 10}, false) != nil, true)
}

func TestDescribe_ChatThinkingIsCountedOnce(t *testing.T) {
	for members, expectedWeight := range map[string]uint32{
		`"reasoning_details":[{"type":"reasoning.text","text":"abc","signature":"12"}],"reasoning":"abc"`:     5,
		`"reasoning_details":[{"type":"reasoning.encrypted","data":"1234"}]`:                                  4,
		`"thinking_blocks":[{"type":"thinking","thinking":"","signature":"12"},{"data":"3"}],"reasoning":"a"`: 3,
		`"thinking_blocks":[],"reasoning_details":null,"reasoning_content":"abc"`:                             3,
		`"thinking_blocks":[],"reasoning_details":[]`:                                                         0,
	} {
		messageDescriptor := mustDescribe(wire.FormatOpenAIChat, `{"role":"assistant",`+members+`}`)
		check.Equal(t, members, messageDescriptor.HasThinking, expectedWeight > 0)
		check.Equal(t, members, messageDescriptor.Weight, expectedWeight)
	}
}

var scriptCases = []struct {
	code, target string
	names        []string
}{
	{`text((await tools.exec_command({workdir: "/", cmd: "echo \"a)\""})).output)`, `echo "a)"`, []string{"exec_command"}},
	{"await tools.mcp__notes__search({'query': `red`});\ntools['b'] (); tools?.b()", "mcp__notes__search red", []string{"mcp__notes__search", "b"}},
	{`for (const cmd of all) text(await tools.exec_command({cmd})); text("done")`, "exec_command", []string{"exec_command"}},
	{`tools.exec_command({cmd: "cat tools.go; mytools.run()"})`, "cat tools.go; mytools.run()", []string{"exec_command"}},
	{`text(1 + 1)`, `text(1 + 1)`, nil},
}

func TestDescribe_ScriptCallHasToolsAndTarget(t *testing.T) {
	for _, testCase := range scriptCases {
		for formatName, message := range map[wire.Format]string{
			wire.FormatOpenAIResponses: fmt.Sprintf(`{"type":"custom_tool_call","name":"exec","input":%q}`, testCase.code),
			wire.FormatAnthropic:       wrapInReply(fmt.Sprintf(`{"type":"tool_use","name":"exec","input":{"code":%q}}`, testCase.code)),
		} {
			call := mustDescribe(formatName, message).Calls[0]
			check.Equal(t, testCase.code, call.ExtraNames, testCase.names)
			check.Equal(t, testCase.code, call.Target, testCase.target)
		}
	}
}

func TestDescribe_CallHasQualifiedAndDispatchedNames(t *testing.T) {
	for _, testCase := range []struct {
		format   wire.Format
		message  string
		expected []string
	}{
		{wire.FormatOpenAIResponses, `{"type":"function_call","namespace":"mcp__notes__","name":"n"}`, []string{"n", "mcp__notes__n"}},
		{wire.FormatOpenAIResponses, `{"type":"function_call","namespace":"functions","name":"n"}`, []string{"n"}},
		{wire.FormatOpenAIResponses, `{"type":"custom_tool_call","name":"apply_patch","input":"+tools.run()"}`, []string{"apply_patch"}},
		{wire.FormatAnthropic, wrapInReply(`{"type":"tool_use","toolset_name":"browser","name":"n"}`), []string{"n", "browser__n"}},
		{wire.FormatOpenAIChat, `{"role":"assistant","function_call":{"name":"n"}}`, []string{"n"}},
		{wire.FormatOpenClaw, wrapInReply(`{"type":"toolCall","name":"exec","arguments":{"code":"tools.a()"}}`), []string{"exec"}},
		{wire.FormatAnthropic, wrapInReply(`{"type":"tool_use","name":"tool_call","input":{"id":"ask_user"}}`), []string{"tool_call", "ask_user"}},
		{wire.FormatOpenAIResponses, `{"type":"function_call","name":"tool_call","arguments":"{\"id\":\"mcp:notes:notes__search\"}"}`, []string{"tool_call", "notes__search"}},
		{wire.FormatAnthropic, wrapInReply(`{"type":"tool_use","name":"tool_call","input":{}}`), []string{"tool_call"}},
		{wire.FormatOpenClaw, wrapInReply(`{"type":"toolCall","name":"tool_call","arguments":{"id":"ask_user"}}`), []string{"tool_call"}},
	} {
		call := mustDescribe(testCase.format, testCase.message).Calls[0]
		check.Equal(t, testCase.message, append([]string{call.Tool}, call.ExtraNames...), testCase.expected)
	}
}

// FuzzScript checks that the size of a call's descriptor is bounded for any script.
func FuzzScript(f *testing.F) {
	for _, testCase := range scriptCases {
		f.Add(testCase.code)
	}
	f.Fuzz(func(t *testing.T, code string) {
		input := check.Must(wire.JSON.Append(nil, strings.ToValidUTF8(code, "")))
		call := mustDescribe(wire.FormatOpenAIResponses, `{"type":"custom_tool_call","name":"exec","input":`+string(input)+`}`).Calls[0]
		if len(call.Target) > 64 || len(call.ExtraNames) > 64 {
			t.Fatalf("call descriptor = %+v, expected at most 64 Target bytes and 64 ExtraNames", call)
		}
	})
}
