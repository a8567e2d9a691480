package format_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/secateur/secateur/internal/descriptor"
	"github.com/secateur/secateur/internal/engine"
	"github.com/secateur/secateur/internal/format"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/pipeline"
)

var allFormats = format.ListNames()

// sendColdRequest sends history to a new session whose prompt cache has expired.
func sendColdRequest(formatName wire.Format, config wire.Config, contextWindow int64, history ...string) (engine.Step, error) {
	request := wire.Request{
		Format: formatName, Config: &config, ContextWindow: &contextWindow, IncludeView: true, Messages: wire.Messages{},
		Outcome: &wire.Outcome{Success: new(true), StartedAtMs: 1},
	}
	for _, message := range history {
		request.Messages = append(request.Messages, []byte(message))
	}
	return new(engine.Engine).DecideRequest(new(pipeline.State), &request, 0, 1_800_000_000_000)
}

func mustPrune(t *testing.T, formatName wire.Format, config wire.Config, contextWindow int64, history ...string) engine.Step {
	t.Helper()
	step, err := sendColdRequest(formatName, config, contextWindow, history...)
	if err != nil {
		t.Fatalf("sendColdRequest(%s): %v", formatName, err)
	}
	return step
}

const (
	userMessage      = `{"role":"user","content":"go"}`
	assistantMessage = `{"role":"assistant","content":[{"type":"text","text":"ok"}]}`
)

// embedInHistory returns a history with messages starting at index 1, outside the protected head and tail.
func embedInHistory(messages ...string) []string {
	return slices.Concat([]string{userMessage}, messages, []string{assistantMessage, userMessage, assistantMessage, userMessage, assistantMessage, userMessage, assistantMessage, userMessage})
}

// buildToolStep returns a tool call and its result in the given format.
func buildToolStep(formatName wire.Format, id, tool, text string) []string {
	templates := map[wire.Format][]string{
		wire.FormatOpenClaw: {
			`{"role":"assistant","content":[{"type":"thinking","thinking":"hm"},{"type":"toolCall","id":ID,"name":TOOL,"arguments":{"path":"a"}}]}`,
			`{"role":"toolResult","toolCallId":ID,"toolName":TOOL,"content":[{"type":"text","text":TEXT}]}`},
		wire.FormatAnthropic: {
			`{"role":"assistant","content":[{"type":"thinking","thinking":"hm"},{"type":"tool_use","id":ID,"name":TOOL,"input":{"path":"a"}}]}`,
			`{"role":"user","content":[{"type":"tool_result","tool_use_id":ID,"content":TEXT}]}`},
		wire.FormatOpenAIChat: {
			`{"role":"assistant","reasoning_content":"hm","tool_calls":[{"id":ID,"function":{"name":TOOL,"arguments":"{\"path\": \"a\"}"}}]}`,
			`{"role":"tool","tool_call_id":ID,"content":TEXT}`},
		wire.FormatOpenAIResponses: {
			`{"type":"reasoning","summary":[{"type":"summary_text","text":"hm"}]}`,
			`{"type":"function_call","call_id":ID,"name":TOOL,"arguments":"{\"path\":\"a\"}"}`,
			`{"type":"function_call_output","call_id":ID,"output":TEXT}`},
		wire.FormatGemini: {
			`{"role":"model","parts":[{"thought":true,"text":"hm"},{"functionCall":{"id":ID,"name":TOOL,"args":{"path":"a"}},"thoughtSignature":"c2ln"}]}`,
			`{"role":"user","parts":[{"functionResponse":{"id":ID,"name":TOOL,"response":{"output":TEXT}}}]}`},
		wire.FormatBedrockConverse: {
			`{"role":"assistant","content":[{"reasoningContent":{"reasoningText":{"text":"hm"}}},{"toolUse":{"toolUseId":ID,"name":TOOL,"input":{"path":"a"}}}]}`,
			`{"role":"user","content":[{"toolResult":{"toolUseId":ID,"content":[{"text":TEXT}]}}]}`},
	}[formatName]
	replacer := strings.NewReplacer("ID", fmt.Sprintf("%q", id), "TOOL", fmt.Sprintf("%q", tool), "TEXT", fmt.Sprintf("%q", text))
	for i := range templates {
		templates[i] = replacer.Replace(templates[i])
	}
	return templates
}

func TestPrune_AllFormatsEditSameResults(t *testing.T) {
	for _, mode := range []string{"cache-ttl", "payback"} {
		var expected []string
		for _, formatName := range allFormats {
			history := []string{userMessage}
			if formatName != wire.FormatOpenClaw {
				history = []string{`{"role":"system","content":"counts nothing"}`, userMessage}
			}
			if formatName == wire.FormatGemini {
				history[1] = buildGeminiMessage(`{"text":"go"}`)
			}
			for i := range 40 {
				history = append(history, buildToolStep(formatName, "reused", []string{"read", "exec", "spared"}[i%3], strings.Repeat("語x\n", 50*i))...)
			}
			step := mustPrune(t, formatName, wire.Config{Mode: mode, Tools: &wire.ToolPolicy{Deny: []string{"spared"}}}, 80_000, history...)
			actual := []string{fmt.Sprint(step.Answer.CharsBefore, step.Answer.CharsAfter)}
			for _, result := range step.Events[0].Results {
				actual = append(actual, fmt.Sprint(result.Tool, result.Action, result.CharsBefore, result.CharsAfter))
			}
			if expected == nil {
				expected = actual
			}
			if !slices.Equal(actual, expected) || len(actual) < 15 || strings.Contains(fmt.Sprint(actual), "spared") {
				t.Errorf("mode %s, format %s: results =\n%v\nexpected at least 14 results, none of the denied tool, equal to\n%v", mode, formatName, actual, expected)
			}
		}
	}
}

func TestPrune_PreservesBytesOutsideSlots(t *testing.T) {
	const breakpoint = `"cache_control" : {"type":"ephemeral"}`
	const trimNotePrefix = `\n\n[Tool result trimmed: kept first 2 chars and last 2 chars of `
	const agedImageMember = `"text":"[image data removed - already processed by model]"`
	config := wire.Config{Mode: "cache-ttl", SoftTrimRatio: new(0.0), SoftTrim: &wire.SoftTrim{MaxChars: new(8), HeadChars: new(2), TailChars: new(2)}}
	for _, testCase := range []struct {
		name            string
		format          wire.Format
		input, expected string
	}{
		{"two results in one message", wire.FormatAnthropic,
			`{ "content": [{"content": "\u0041bcdefghi", "is_error": true, "type":"tool_result", ` + breakpoint + `}, {"type":"tool_result","content":"short"}, {"type":"tool_result","content":[{` + breakpoint + `,"type":"text","text":"012345678\""}]}], "role":"user" }`,
			`{ "content": [{"content": "\u0041b\n...\nhi` + trimNotePrefix + `9 chars.]", "is_error": true, "type":"tool_result", ` + breakpoint + `}, {"type":"tool_result","content":"short"}, {"type":"tool_result","content":[{"type":"text","text":"01\n...\n8\"` + trimNotePrefix + `10 chars.]",` + breakpoint + `}]}], "role":"user" }`},
		{"escaped pairs and lone surrogates", wire.FormatOpenAIChat,
			`{"role":"tool","content":"a\ud83d\ude00bcdefg\udc00\ud83d"}`,
			`{"role":"tool","content":"a\n...\n\udc00\ud83d` + trimNotePrefix + `11 chars.]"}`},
		{"a list of input_text", wire.FormatOpenAIResponses,
			`{"type":"custom_tool_call_output","output":[{"type":"input_text","text":"abcde"},{"type":"input_text","text":"fghi"}]}`,
			`{"type":"custom_tool_call_output","output":[{"type":"input_text","text":"ab\n...\nhi` + trimNotePrefix + `10 chars.]"}]}`},
		{"the breakpoint of a removed block", wire.FormatAnthropic,
			`{"role":"user","content":[{"type":"tool_result","content":[{"type":"document",` + breakpoint + `},{"type":"text","text":"012345678"}]}]}`,
			`{"role":"user","content":[{"type":"tool_result","content":[{"type":"text","text":"01\n...\n78` + trimNotePrefix + `9 chars.]\n[Removed during context pruning, but for any text above: document]",` + breakpoint + `}]}]}`},
		{"a local shell output", wire.FormatOpenAIResponses,
			`{"type":"local_shell_call_output","output":"012345678"}`,
			`{"type":"local_shell_call_output","output":"01\n...\n78` + trimNotePrefix + `9 chars.]"}`},
		{"an output with a tool-specific schema", wire.FormatOpenAIResponses,
			`{"type":"shell_call_output","output":[{"type":"text","text":"012345678"}]}`,
			`{"type":"shell_call_output","output":[{"type":"text","text":"012345678"}]}`},
		{"an image with a breakpoint", wire.FormatAnthropic,
			`{"role":"user","content":[{"type":"image","source":{},` + breakpoint + `},{"type":"text","text":"see"}]}`,
			`{"role":"user","content":[{"type":"text",` + agedImageMember + `,` + breakpoint + `},{"type":"text","text":"see"}]}`},
		{"an input_image", wire.FormatOpenAIResponses,
			`{"role":"user","content":[{"type":"input_image","image_url":"data:"}]}`,
			`{"role":"user","content":[{"type":"input_text",` + agedImageMember + `}]}`},
		{"a result that loads a tool", wire.FormatAnthropic,
			`{"role":"user","content":[{"type":"tool_result","content":[{"type":"text","text":"0123456789"},{"type":"tool_reference"}]}]}`,
			`{"role":"user","content":[{"type":"tool_result","content":[{"type":"text","text":"0123456789"},{"type":"tool_reference"}]}]}`},
	} {
		if actual := mustPrune(t, testCase.format, config, 1000, embedInHistory(testCase.input)...).Answer.Messages[1]; string(actual) != testCase.expected {
			t.Errorf("%s: edited message =\n%s\nexpected\n%s", testCase.name, actual, testCase.expected)
		}
	}
}

func TestPrune_ResultOnlyMessageIsNotUserTurn(t *testing.T) {
	imageBlock := `{"type":"image_url","image_url":{"url":"data:"}}`
	for _, testCase := range []struct {
		format           wire.Format
		followingMessage string
		expected         wire.Reason
	}{
		{wire.FormatAnthropic, `{"role":"user","content":[{"type":"tool_result","content":"x"},{"type":"image"}]}`, wire.ReasonNoUser},
		{wire.FormatAnthropic, `{"role":"user","content":[{"type":"tool_result","content":"x"},{"type":"text","text":"stop"}]}`, wire.ReasonNothingToPrune},
		{wire.FormatOpenAIChat, `{"role":"user","content":[{"type":"text","text":"Image(s) from tool result #1:"},` + imageBlock + `]}`, wire.ReasonNoUser},
		{wire.FormatOpenAIChat, `{"role":"user","content":[{"type":"text","text":"look"},` + imageBlock + `]}`, wire.ReasonNothingToPrune},
	} {
		history := append(buildToolStep(testCase.format, "a", "read", "x"), testCase.followingMessage, assistantMessage, assistantMessage, assistantMessage)
		if actual := mustPrune(t, testCase.format, wire.Config{Mode: "cache-ttl", SoftTrimRatio: new(0.0)}, 1000, history...).Answer.Reason; actual != testCase.expected {
			t.Errorf("message %s: Reason = %s, expected %s", testCase.followingMessage, actual, testCase.expected)
		}
	}
}

func TestParseResultID_EventIDLocatesResult(t *testing.T) {
	text := strings.Repeat("line\n", 2000)
	for _, formatName := range allFormats {
		history := embedInFormatHistory(formatName, buildToolStep(formatName, "a", "read", text)...)
		result := mustPrune(t, formatName, wire.Config{Mode: "cache-ttl"}, 1000, history...).Events[0].Results[0]
		message := []byte(history[result.Index])
		digest, ordinal, err := format.ParseResultID(result.ID)
		if err != nil || digest != wire.ComputeDigest(message) {
			t.Fatalf("%s: ParseResultID(%q) = %s, %v, expected the digest of message %d", formatName, result.ID, digest, err, result.Index)
		}
		rawResult, actual, err := format.ExtractResultText(message, ordinal)
		if err != nil || actual != text || !json.Valid(rawResult) || !bytes.Contains(message, rawResult) {
			t.Errorf("%s: ExtractResultText returned %d bytes of text and error %v, expected the original %d bytes and a JSON value from the message", formatName, len(actual), err, len(text))
		}
	}
}

func TestPrune_ResultAboveMaxBlocksIsCountedButNotEdited(t *testing.T) {
	const textBlock = `{"type":"text","text":"abc"}`
	result := `{"role":"toolResult","content":[` + strings.Repeat(textBlock+",", 9999) + textBlock + `]}`
	answer := mustPrune(t, wire.FormatOpenClaw, wire.Config{Mode: "cache-ttl"}, 1000, embedInHistory(result)...).Answer
	if answer.Reason != wire.ReasonNothingToPrune || answer.CharsBefore != 30_018 {
		t.Errorf("Reason, CharsBefore = %s, %d, expected %s, 30018", answer.Reason, answer.CharsBefore, wire.ReasonNothingToPrune)
	}
}

func TestPrune_ServerToolItemsDoNotSplitReply(t *testing.T) {
	history := []string{userMessage}
	for range 3 {
		history = append(history, `{"type":"tool_search_call"}`, `{"type":"tool_search_output"}`)
		history = append(history, buildToolStep(wire.FormatOpenAIResponses, "a", "read", strings.Repeat("x", 9000))...)
	}
	if actual := mustPrune(t, wire.FormatOpenAIResponses, wire.Config{Mode: "cache-ttl"}, 1000, history...).Answer.Reason; actual != wire.ReasonNothingToPrune {
		t.Errorf("Reason = %s, expected %s", actual, wire.ReasonNothingToPrune)
	}
}

func TestDescribe_OmitTargetsExcludesContent(t *testing.T) {
	parser := format.Parser{Format: wire.FormatOpenClaw, TrimSizes: []descriptor.TrimSizes{{Max: 8, Head: 90}}, OmitTargets: true}
	for _, message := range []string{
		`{"role":"assistant","content":[{"type":"toolCall","arguments":{"path":"SECRET"}}]}`,
		`{"role":"toolResult","isError":true,"content":[{"type":"text","text":{"a":"` + strings.Repeat("SECRET", 50) + `"}}]}`,
	} {
		messageDescriptor, err := parser.Describe([]byte(message))
		if encodedDescriptor, _ := wire.Msgpack.Marshal(messageDescriptor); err != nil || bytes.Contains(encodedDescriptor, []byte("SECRET")) {
			t.Errorf("Describe(%.30s) encodes as %q with error %v, expected no message content and no error", message, encodedDescriptor, err)
		}
	}
}

func TestDescribe_InvalidMessageErrorHasIndexAndCause(t *testing.T) {
	for message, expected := range map[string]string{
		`[]`:                     "message 1 is not a JSON object",
		`{"a":`:                  "message 1 is not JSON",
		`{} {}`:                  "trailing data after the top-level value",
		strings.Repeat("[", 300): "limit of 256 levels",
	} {
		if _, err := sendColdRequest(wire.FormatOpenClaw, wire.Config{}, 1000, userMessage, message); err == nil || !strings.Contains(err.Error(), expected) {
			t.Errorf("message %.20s: error = %v, expected to contain %q", message, err, expected)
		}
	}
}

// FuzzMessage checks that every edit of an accepted message is valid JSON, and that the message key ignores whitespace.
func FuzzMessage(f *testing.F) {
	for i, formatName := range allFormats {
		for _, message := range buildToolStep(formatName, "a", "read", "Error: [media attached: a] 語😀\n media://inbound/x "+strings.Repeat("y", 300)) {
			f.Add(uint8(i), uint8(i), message)
		}
	}
	f.Add(uint8(0), uint8(0), `{"role":"toolResult","isError":true,"content":[{"type":"image"},{"type":"text","text":1e3},{"type":"text","text":"\ud83d[Image: source:"}]}`)
	f.Add(uint8(1), uint8(1), `{"role":"user","content":[{"type":"tool_result","content":[{"type":"image","cache_control":{}}]},{"type":"image"}]}`)
	for _, testCase := range weightCases {
		f.Add(uint8(slices.Index(allFormats, testCase.format)), uint8(0), strings.NewReplacer(largeFileData, `"AA"`, thousandCharString, `"0123456789"`).Replace(testCase.message))
	}
	f.Fuzz(func(t *testing.T, formatIndex, policyBits uint8, message string) {
		config := wire.Config{
			Mode: "cache-ttl", SoftTrimRatio: new(0.0), ImageCleanup: []string{"with-rounds", "off"}[policyBits>>2%2],
			SoftTrim: &wire.SoftTrim{MaxChars: new(8), HeadChars: new(int(policyBits >> 3)), TailChars: new(3)},
		}
		switch policyBits % 4 {
		case 2:
			config.MinPrunableToolChars, config.HardClearRatio = new(int64(0)), new(0.0)
		case 3:
			config.Mode, config.KeepLastAssistants = "payback", new(3)
		}
		step, err := sendColdRequest(allFormats[int(formatIndex)%len(allFormats)], config, 100, embedInHistory(message)...)
		if err != nil {
			if json.Valid([]byte(message)) && strings.HasPrefix(message, "{") && len(message) < 2*wire.MaxNestingDepth {
				t.Fatalf("sendColdRequest rejected a valid JSON object: %v", err)
			}
			return
		}
		if editedMessage := step.Answer.Messages[1]; !json.Valid(editedMessage) {
			t.Fatalf("edited message = %s, expected valid JSON", editedMessage)
		}
		var indentedMessage bytes.Buffer
		check.NoError(t, json.Indent(&indentedMessage, []byte(message), "", " "))
		check.Equal(t, "key", mustDescribe(allFormats[int(formatIndex)%len(allFormats)], indentedMessage.String()).Key, mustDescribe(allFormats[int(formatIndex)%len(allFormats)], message).Key)
	})
}
