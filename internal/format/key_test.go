package format_test

import (
	"regexp"
	"strings"
	"testing"

	"github.com/secateur/secateur/internal/descriptor"
	"github.com/secateur/secateur/internal/format"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/wire"
)

func mustDescribe(formatName wire.Format, message string) descriptor.Message {
	parser := format.Parser{Format: formatName, TrimSizes: []descriptor.TrimSizes{{Max: 40, Head: 10, Tail: 10}}}
	return check.Must(parser.Describe([]byte(message)))
}

func TestKey_DependsOnlyOnSemanticContent(t *testing.T) {
	replacer := strings.NewReplacer("MARK", `"cache_control":{"type":"ephemeral"}`, "LONG", strings.Repeat(`line\n`, 100), "ESCAPED", strings.Repeat(`lin\u0065\u000a`, 100))
	// Messages in the same group must have equal keys, and messages in different groups must have different keys.
	for formatName, groups := range map[wire.Format][][]string{
		wire.FormatAnthropic: {
			{`{"role":"user","content":"LONG"}`, ` { "c\u006fntent" : [ {MARK, "text":"ESCAPED","type":"text"} ] , "role":"user" } `},
			{`{"role":"system","content":"LONG"}`, `{"role":"system","content":[{"type":"text","text":"ESCAPED",MARK}]}`},
			{`{"role":"user","content":"LONG."}`},
			{`{"role":"user","content":[{"type":"text","text":"a"},{"type":"text","text":"b"}]}`},
			{`{"role":"user","content":[{"type":"text","text":"b"},{"type":"text","text":"a"}]}`},
			{`{"role":"user","content":"ab"}`},
			{`{"role":"user","content":[{"type":"image","source":{"data":"a"}}]}`, `{"role":"user","content":[{"type":"image","source":{"data":"a"},MARK}]}`},
			{`{"role":"user","content":[{"type":"image","source":{"data":"b"}}]}`},
			{`{"role":"user","content":[{"type":"tool_result","tool_use_id":"a","content":"LONG",MARK}]}`,
				`{"role":"user","content":[{"type":"tool_result","tool_use_id":"b","is_error":false,"content":[{"type":"text","text":"LONG",MARK}]}]}`},
			{`{"role":"user","content":[{"type":"tool_result","is_error":true,"content":"LONG"}]}`},
			{`{"role":"assistant","content":[{"type":"tool_use","id":"a","name":"n","input":{"id":1}}]}`,
				`{"role":"assistant","content":[{"type":"tool_use","id":"b","name":"n","input":{"id":1},MARK}]}`},
			{`{"role":"assistant","content":[{"type":"tool_use","id":"a","name":"n","input":{"id":2}}]}`},
			{`{"role":"assistant","content":[{"type":"tool_use","id":"a","name":"n","input":{"id":2,MARK}}]}`},
			{`{"role":"assistant","content":[{"type":"tool_use","id":"a","name":"m","input":{"id":2}}]}`},
			{`{"role":"assistant","content":[{"type":"thinking","thinking":"","signature":"a"}]}`},
			{`{"role":"assistant","content":[{"type":"thinking","thinking":"","signature":"b"}]}`},
		},
		wire.FormatOpenAIChat: {
			{`{"role":"tool","tool_call_id":"call_0","content":"x"}`, `{"role":"tool","tool_call_id":"call0","content":[{"type":"text","text":"x","prompt_cache_breakpoint":{}}]}`},
			{`{"role":"assistant","content":null,"tool_calls":[{"id":"call_0","function":{"name":"n","arguments":"{}"}}]}`,
				`{"role":"assistant","tool_calls":[{"id":"call0","function":{"name":"n","arguments":"{}"}}]}`},
			{`{"role":"assistant","tool_calls":[{"id":"call0","function":{"name":"n","arguments":"[]"}}]}`},
		},
		wire.FormatOpenAIResponses: {
			{`{"role":"assistant","content":"x"}`, `{"type":"message","id":"m","role":"assistant","content":[{"type":"output_text","text":"x","annotations":[]}]}`},
			{`{"type":"function_call_output","id":"i","call_id":"a","output":"x"}`, `{"type":"function_call_output","call_id":"b","output":[{"type":"input_text","text":"x"}]}`},
			{`{"type":"item_reference","id":"a"}`},
			{`{"type":"item_reference","id":"b"}`},
			{`{"type":"unheard_of","what":1}`},
			{`{"type":"unheard_of","what":"1"}`},
			{`{}`},
		},
		wire.FormatOpenClaw: {
			{`{"role":"toolResult","toolCallId":"a","toolName":"n","content":"x","timestamp":1}`, `{"role":"toolResult","toolCallId":"b","toolName":"n","content":[{"type":"text","text":"x"}],"details":{}}`},
			{`{"role":"toolResult","toolName":"m","content":"x"}`},
			{`{"role":"compactionSummary","summary":"a"}`},
			{`{"role":"compactionSummary","summary":"b"}`},
		},
	} {
		messageByKey := map[wire.Digest]string{0: "no key"}
		for _, group := range groups {
			key := mustDescribe(formatName, replacer.Replace(group[0])).Key
			if otherMessage, found := messageByKey[key]; found {
				t.Errorf("Key of %s equals Key of %s, expected different keys", group[0], otherMessage)
			}
			messageByKey[key] = group[0]
			for _, message := range group[1:] {
				check.Equal(t, message, mustDescribe(formatName, replacer.Replace(message)).Key, key)
			}
		}
	}
}

func TestDescribe_OnlyStandaloneRuntimeContextIsTransient(t *testing.T) {
	const runtimeContext = `<<<BEGIN_OPENCLAW_INTERNAL_CONTEXT>>>\nnone\n<<<END_OPENCLAW_INTERNAL_CONTEXT>>>`
	for _, formatName := range allFormats {
		for message, expected := range map[string]bool{
			`{"role":"user","content":"` + runtimeContext + `\n"}`:                                                    true,
			`{"role":"user","content":[{"type":"text","text":"` + runtimeContext + `"}]}`:                             true,
			`{"r\u006fle":"user","content":"` + runtimeContext + `"}`:                                                 true,
			`{"role":"user","content":"` + runtimeContext + ` and stop"}`:                                             false,
			`{"role":"user","content":[{"type":"text","text":"go"},{"type":"text","text":"` + runtimeContext + `"}]}`: false,
			`{"role":"assistant","content":"` + runtimeContext + `"}`:                                                 false,
			userMessage: false,
		} {
			if formatName == wire.FormatGemini {
				message = regexp.MustCompile(`"content":(".*")}`).ReplaceAllString(message, `"content":[{"text":$1}]}`)
				message = strings.Replace(message, `"content"`, `"parts"`, 1)
			}
			check.Equal(t, string(formatName)+" "+message, mustDescribe(formatName, message).IsTransient, expected)
		}
	}
}

func TestDescribe_CompactionResetsWeight(t *testing.T) {
	const messagePrefix = `{"role":"assistant","content":[{"type":"thinking","thinking":"abc"},{"type":"text","text":"before"},`
	for _, testCase := range []struct {
		format         wire.Format
		message        string
		isCompaction   bool
		expectedWeight uint32
	}{
		{wire.FormatAnthropic, messagePrefix + `{"type":"compaction","content":"summary"},{"type":"text","text":"go"}]}`, true, 9},
		{wire.FormatAnthropic, messagePrefix + `{"type":"compaction","content":null}]}`, false, 9},
		{wire.FormatOpenAIResponses, `{"type":"compaction","encrypted_content":"12345"}`, true, 5},
		{wire.FormatOpenAIResponses, `{"type":"compaction_trigger"}`, false, 256},
	} {
		actual := mustDescribe(testCase.format, testCase.message)
		check.Equal(t, testCase.message, actual.IsCompaction, testCase.isCompaction)
		check.Equal(t, testCase.message, actual.Weight, testCase.expectedWeight)
	}
}
