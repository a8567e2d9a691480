package body

import (
	"bytes"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/wire"
)

func scanAnthropic(t *testing.T, text string) *Body {
	t.Helper()
	return scanFormat(t, wire.FormatAnthropic, text)
}

func scanFormat(t *testing.T, requestFormat wire.Format, text string) *Body {
	t.Helper()
	body, err := NewScanner(1<<20).Scan([]byte(text), requestFormat)
	if err != nil {
		t.Fatalf("Scan(%s) failed: %v", text, err)
	}
	return body
}

var invalidBodies = []string{
	``, `[]`, `{`, `{"messages":[{}]`, `{"messages":[{}]}x`, `{"messages":[{},]}`, `{"messages":[{}{}]}`, `{"messages":[{}],}`,
	`{"messages":[1]}`, `{"messages":[{"a":tru}]}`, `{"messages":[{"a":"` + "\n" + `"}]}`, `{"messages":[{}],"a":01}`,
	`{"messages" [{}]}`, `{1:2}`, `{"messages":[{}],"messages":[{}]}`, `{"messages":[{}]}` + "\x00",
	`{"a":` + strings.Repeat("[", 300) + strings.Repeat("]", 300) + `}`,
}

func TestScan_RejectsInvalidBodies(t *testing.T) {
	for _, text := range invalidBodies {
		if _, err := NewScanner(0).Scan([]byte(text), wire.FormatAnthropic); err == nil {
			t.Errorf("Scan(%q) succeeded, expected an error", text)
		}
	}
}

func TestResolveCacheTTL_FollowsLastBreakpoint(t *testing.T) {
	const shortBreakpoint, longBreakpoint = `"cache_control":{"type":"ephemeral"}`, `"cache_control":{"ttl":"1h"}`
	for text, expected := range map[string]wire.Duration{
		`{"messages":[{"content":[{"type":"tool_use","input":{` + longBreakpoint + `}}]}]}`:             "",
		`{"messages":[{"content":[{` + shortBreakpoint + `}]}]}`:                                        "5m",
		`{"messages":[{"content":[{"content":[{` + longBreakpoint + `}]}]},{}]}`:                        "1h",
		`{"messages":[{"content":[{` + longBreakpoint + `},{` + shortBreakpoint + `}]}]}`:               "5m",
		`{"messages":[{"content":[{` + shortBreakpoint + `,"content":[{` + longBreakpoint + `}]}]}]}`:   "5m",
		`{"messages":[{"content":[{` + longBreakpoint + `}]},{"content":[{` + shortBreakpoint + `}]}]}`: "5m",
		`{"system":[{` + longBreakpoint + `}],"messages":[{"content":[{` + shortBreakpoint + `}]}]}`:    "5m",
		`{` + shortBreakpoint + `,"messages":[{"content":[{` + longBreakpoint + `}]}]}`:                 "5m",
		`{"tools":[{` + longBreakpoint + `}]}`:                                                          "",
		`{` + longBreakpoint + `}`:                                                                      "1h",
	} {
		check.Equal(t, text, scanAnthropic(t, text).ResolveCacheTTL(), expected)
		check.Equal(t, "Chat format: "+text, scanFormat(t, wire.FormatOpenAIChat, text).ResolveCacheTTL(), expected)
	}
	const breakpoint = `"input":[{"output":[{"prompt_cache_breakpoint":{"ttl":"12h"}}]}`
	const explicitOptions = `"prompt_cache_options":{"mode":"explicit","ttl":"30m"},`
	for members, expected := range map[string]wire.Duration{
		`"prompt_cache_options":{"ttl":"12h"}`: "12h",
		`"prompt_cache_retention":"24h"`:       "24h",
		`"prompt_cache_retention":"in_memory"`: "10m",
		breakpoint + `]`:                       "",
		explicitOptions + breakpoint + `]`:     "12h",
		explicitOptions + breakpoint + `,{"content":[{"prompt_cache_breakpoint":{}}]}]`: "30m",
	} {
		check.Equal(t, members, scanFormat(t, wire.FormatOpenAIResponses, "{"+members+"}").ResolveCacheTTL(), expected)
	}
}

var toolCases = []struct {
	format   wire.Format
	text     string
	expected []string
}{
	{wire.FormatOpenAIChat, `{"tools":[{"name":"a"},{"type":"function","function":{"name":"b"}},{"type":"web_search"}]}`, []string{"a", "b", "web_search"}},
	{wire.FormatOpenAIResponses, `{"tools":[{"type":"namespace","name":"mcp__notes","tools":[{"name":"a"},{"name":"b"}]}]}`, []string{"mcp__notes__a", "mcp__notes__b"}},
	{wire.FormatOpenAIResponses, `{"input":[{"type":"additional_tools","tools":[{"type":"namespace","name":"functions","tools":[{"name":"exec"}]}]},
		{"type":"mcp_list_tools","tools":[{"name":"listed"}]},{"type":"additional_tools","tools":[{"name":"late"}]}]}`, []string{"exec", "late"}},
	{wire.FormatAnthropic, `{"tools":[{"name":"a"}],"messages":[{"role":"system","content":[{"type":"tool_addition","tool":{"name":"a"}},
		{"type":"tool_addition","tool":{"definition":{"name":"late"}}}]}]}`, []string{"a", "late"}},
}

func TestListToolNames_ReadsEachFormat(t *testing.T) {
	for _, testCase := range toolCases {
		check.Equal(t, testCase.text, scanFormat(t, testCase.format, testCase.text).ListToolNames(), testCase.expected)
	}
}

func TestHasFullHistory_FalseForContinuation(t *testing.T) {
	for _, testCase := range []struct {
		format         wire.Format
		members        string
		hasFullHistory bool
	}{
		{wire.FormatAnthropic, `"thread":{"type":"continue"}`, false},
		{wire.FormatAnthropic, `"thread":{"type":"create"}`, true},
		{wire.FormatOpenAIResponses, `"previous_response_id":"r"`, false},
		{wire.FormatOpenAIResponses, `"conversation":"c"`, false},
		{wire.FormatOpenAIResponses, `"previous_response_id":null`, true},
	} {
		check.Equal(t, testCase.members, scanFormat(t, testCase.format, `{"messages":[{}],"input":[{}],`+testCase.members+`}`).HasFullHistory(), testCase.hasFullHistory)
	}
}

// These bytes are hashed into session IDs, so a change would rename existing sessions.
func TestFingerprintFields_EqualInEachFormat(t *testing.T) {
	const userMessage = `{"role":"user","content":[{"type":"text","text":"g"},{"type":"text","text":"o"}]}`
	for requestFormat, testCase := range map[wire.Format]struct{ text, input string }{
		wire.FormatAnthropic: {`{"system":[{"text":"x"},{"text":"me"}],"messages":[` + userMessage + `,{"content":[{"id":"1","name":"n","input":{ }}]},
			{"content":[{"type":"tool_result","tool_use_id":"1","content":"r"}]}]}`, `{ }`},
		wire.FormatOpenAIChat: {`{"messages":[{"role":"system","content":"me"},` + userMessage + `,{"tool_calls":[{"id":"1","function":{"name":"n","arguments":"{}"}}]},
			{"role":"tool","tool_call_id":"1","content":"r"}]}`, `"{}"`},
		wire.FormatOpenAIResponses: {`{"instructions":"me","input":[` + userMessage + `,{"call_id":"1","name":"n","input":"i"},
			{"type":"custom_tool_call_output","call_id":"1","output":[{"text":"r"}]}]}`, `"i"`},
	} {
		body := scanFormat(t, requestFormat, testCase.text)
		toolUse, _ := body.FindFirstToolUse()
		actual := bytes.Join([][]byte{body.ExtractSystemPromptPrefix(), body.FindFirstPrompt(), toolUse.ID, toolUse.Name, toolUse.Input, toolUse.Result}, []byte("|"))
		check.Equal(t, string(requestFormat), string(actual), "me|g\no|1|n|"+testCase.input+"|r")
	}
}

func TestAddContextEdit_AppendsAfterCallerEdits(t *testing.T) {
	const edit, callerEdit, key = `{"type":"clear_tool_uses_20250919"}`, `{"type":"clear_thinking_20251015"}`, `,"context_management":`
	for members, expected := range map[string]string{
		``:                                     key + `{"edits":[` + edit + `]}`,
		key + `null`:                           key + `{"edits":[` + edit + `]}`,
		key + `{}`:                             key + `{"edits":[` + edit + `]}`,
		key + `{"edits":null}`:                 key + `{"edits":[` + edit + `]}`,
		key + `{"edits":[ ]}`:                  key + `{"edits":[ ` + edit + `]}`,
		key + `{"edits":[` + callerEdit + `]}`: key + `{"edits":[` + callerEdit + `,` + edit + `]}`,
		`,"compaction":null`:                   `,"compaction":null` + key + `{"edits":[` + edit + `]}`,
		key + `{"edits":[` + edit + `]}`:       "",
		key + `{"edits":1}`:                    "",
		key + `[]`:                             "",
		`,"compaction":{}`:                     "",
	} {
		rewrite := scanAnthropic(t, `{"messages":[{}]`+members+`}`).NewRewrite()
		check.Equal(t, members, rewrite.AddContextEdit([]byte(edit)), expected != "")
		if expected != "" {
			expected = `{"messages":[{}]` + expected + `}`
		}
		check.Equal(t, members, string(slices.Concat(rewrite.BuildSegments()...)), expected)
	}
}

func TestAddContextEdit_SkippedWithCompaction(t *testing.T) {
	for members, expectsEdit := range map[string]bool{``: true, `,"compaction":{}`: false} {
		rewrite := scanAnthropic(t, `{"messages":[{}]`+members+`}`).NewRewrite()
		rewrite.AddContextEdit([]byte("{}"))
		check.Equal(t, members, rewrite.BuildSegments() != nil, expectsEdit)
	}
}

func TestDropMismatchedThinking_SetsDropBlockUnlessDisabled(t *testing.T) {
	const (
		thinkingHistory = `"messages":[{"content":[{"type":"thinking"}]}]`
		binding         = `"block_binding":{"prefix_mismatch_behavior":"drop_block"}`
	)
	for _, testCase := range []struct {
		members, expected string
		hasDropBlock      bool
	}{
		{`"messages":[{}]`, "", false},
		{thinkingHistory + `,"thinking":{"type":"disabled"}`, "", false},
		{thinkingHistory + `,"thinking":{"type":"between_tools"}`, "", false},
		{thinkingHistory + ` `, thinkingHistory + ` ,"thinking":{"type":"adaptive",` + binding + `}`, true},
		{`"thinking":null,` + thinkingHistory, `"thinking":{"type":"adaptive",` + binding + `},` + thinkingHistory, true},
		{`"thinking":{"type":"enabled"}`, `"thinking":{"type":"enabled",` + binding + `}`, true},
		{`"thinking":{"block_binding":{}}`, `"thinking":{` + binding + `}`, true},
		{`"thinking":{"block_binding":{"prefix_mismatch_behavior":"error"}}`, `"thinking":{` + binding + `}`, true},
		{`"thinking":{` + binding + `}`, "", true},
	} {
		rewrite := scanAnthropic(t, "{"+testCase.members+"}").NewRewrite()
		hasDropBlock := rewrite.DropMismatchedThinking()
		if testCase.expected != "" {
			testCase.expected = "{" + testCase.expected + "}"
		}
		if actual := string(slices.Concat(rewrite.BuildSegments()...)); actual != testCase.expected || hasDropBlock != testCase.hasDropBlock {
			t.Errorf("DropMismatchedThinking() on %s = %v with body %s, expected %v with body %s", testCase.members, hasDropBlock, actual, testCase.hasDropBlock, testCase.expected)
		}
	}
}

func TestScan_CachedResultEqualsUncached(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	generateMessage := func() string {
		kind := []string{"text", "thinking", "tool_result"}[random.IntN(3)]
		return fmt.Sprintf(`{"content":[{"type":%q,"text":"%s"}]}`, kind, strings.Repeat("x", random.IntN(3)))
	}
	history := []string{`{"content":"` + strings.Repeat("y", cacheKeyBytes) + `"}`}
	cachingScanner := NewScanner(1 << 20)
	for range 300 {
		index := 1 + random.IntN(len(history))
		history = slices.Replace(history, index, min(len(history), index+random.IntN(3)), generateMessage(), generateMessage())
		text := []byte(`{"messages":[` + strings.Join(history, ", ") + `]}`)
		if random.IntN(4) == 0 {
			text[len(text)-1-random.IntN(len(text)-cacheKeyBytes)] = '}'
		}
		uncachedScanner := NewScanner(0)
		uncachedScanner.seed = cachingScanner.seed
		expected, expectedErr := uncachedScanner.Scan(text, wire.FormatAnthropic)
		actual, err := cachingScanner.Scan(text, wire.FormatAnthropic)
		if !reflect.DeepEqual(actual, expected) || (err == nil) != (expectedErr == nil) || (err == nil) != json.Valid(text) {
			t.Fatalf("Scan(%s): cached scan (error %v) disagrees with the uncached scan (error %v) or with json.Valid", text[cacheKeyBytes:], err, expectedErr)
		}
	}
	if cachingScanner.summaryCache.Len() == 0 {
		t.Error("summaryCache.Len() = 0, expected at least 1")
	}
}

func FuzzScan(f *testing.F) {
	for _, text := range invalidBodies {
		f.Add([]byte(text))
	}
	f.Add([]byte(` {"thinking":{"type":"adaptive"},"tools":[{"name":"a"}],"messages":[{"role":"user","content":"\ud800"},
		{"content":[{"id":"1","input":{}}]}, {"content":[{"type":"tool_result","tool_use_id":"1","content":[{"text":"x"}]}]}]} `))
	f.Add([]byte(`{"messages":[{}],"context_management":{"edits":[{"type":"a"}]}}`))
	f.Add([]byte(`{"systemInstruction":{"parts":[{"text":"a"}]},"tools":[{"functionDeclarations":[{"name":"a"}]}],"contents":[{"role":"user","parts":[{"text":"go"}]},
		{"role":"model","parts":[{"functionCall":{"name":"a","args":{}}}]},{"role":"user","parts":[{"functionResponse":{"name":"a","response":{}}}]}]}`))
	f.Add([]byte(`{"toolConfig":{"tools":[{"toolSpec":{"name":"a"}}]},"additionalModelRequestFields":{"thinking":{"type":"adaptive"},"anthropic_beta":["b"]},
		"messages":[{"role":"user","content":[{"toolResult":{"toolUseId":"1","content":[{"text":"x"}]}},{"cachePoint":{"type":"default"}}]}]}`))
	for _, testCase := range toolCases {
		f.Add([]byte(testCase.text))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		for _, requestFormat := range []wire.Format{wire.FormatAnthropic, wire.FormatOpenAIChat, wire.FormatOpenAIResponses, wire.FormatGemini, wire.FormatBedrockConverse} {
			checkScan(t, text, requestFormat)
		}
	})
}

func checkScan(t *testing.T, text []byte, requestFormat wire.Format) {
	body, err := NewScanner(0).Scan(text, requestFormat)
	if err != nil {
		return
	}
	var members map[string]json.RawMessage
	if err := json.Unmarshal(text, &members); err != nil {
		t.Fatalf("Scan accepted invalid JSON: %v", err)
	}
	if !body.HasFullHistory() {
		return
	}
	var messages []json.RawMessage
	if err := json.Unmarshal(members[body.Spec.HistoryKey], &messages); err != nil ||
		!slices.EqualFunc(messages, body.Messages, func(expected json.RawMessage, actual []byte) bool { return bytes.Equal(expected, actual) }) {
		t.Fatalf("Messages = %q, expected %q (unmarshal error: %v)", body.Messages, messages, err)
	}
	_, _, _, _, _ = body.ListToolNames(), body.ResolveCacheTTL(), body.ParseCallerEdits(), body.FindFirstPrompt(), slices.Collect(body.IteratePreamble())
	body.FindFirstToolUse()
	rewrite := body.NewRewrite()
	rewrite.ReplaceMessage(len(messages)-1, []byte("{}"))
	rewrite.AddContextEdit([]byte(`{"type":"b"}`))
	rewrite.DropMismatchedThinking()
	if rewrittenBody := slices.Concat(rewrite.BuildSegments()...); !json.Valid(rewrittenBody) {
		t.Fatalf("rewritten body = %q, expected valid JSON", rewrittenBody)
	}
}
