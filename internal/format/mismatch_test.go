package format

import (
	"fmt"
	"strings"
	"testing"

	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/wire"
)

// toolStepByFormat holds a tool call and its result in each format.
var toolStepByFormat = map[wire.Format][2]string{
	wire.FormatOpenClaw: {
		`{"role":"assistant","content":[{"type":"toolCall","id":"c","name":"read","arguments":{}}]}`,
		`{"role":"toolResult","toolCallId":"c","content":[{"type":"text","text":"x"},{"data":"AA==","type":"image"}]}`,
	},
	wire.FormatAnthropic: {
		`{"role":"assistant","content":[{"type":"text","text":"x"},{"type":"tool_use","id":"c","name":"read","input":{}}]}`,
		`{"role":"user","content":[{"tool_use_id":"c","type":"tool_result","content":"x"}]}`,
	},
	wire.FormatOpenAIChat: {
		`{"role":"assistant","content":null,"tool_calls":[{"id":"c","function":{"name":"read","arguments":"{}"}}]}`,
		`{"role":"tool","tool_call_id":"c","content":[{"type":"text","text":"x"}]}`,
	},
	wire.FormatOpenAIResponses: {
		`{"type":"function_call","call_id":"c","name":"read","arguments":"{}"}`,
		`{"type":"function_call_output","call_id":"c","output":"x"}`,
	},
	wire.FormatGemini: {
		`{"role":"model","parts":[{"functionCall":{"name":"read"}}]}`,
		`{"role":"tool","parts":[{"functionResponse":{"name":"read","response":{"output":"x"}}}]}`,
	},
	wire.FormatBedrockConverse: {
		`{"role":"assistant","content":[{"toolUse":{"toolUseId":"c","name":"read","input":{}}}]}`,
		`{"role":"user","content":[{"toolResult":{"toolUseId":"c","content":[{"text":"x"}]}}]}`,
	},
}

func TestDescribeMismatches_SuggestsMatchingFormat(t *testing.T) {
	for _, actualFormat := range ListNames() {
		for _, declaredFormat := range ListNames() {
			for _, message := range toolStepByFormat[actualFormat] {
				warnings := LookupSpec(declaredFormat).DescribeMismatches([][]byte{[]byte(`{"role":"user","content":"hi"}`), []byte(message)}, "")
				if declaredFormat == actualFormat {
					check.Equal(t, message, warnings, nil)
				} else if len(warnings) != 1 || !strings.HasSuffix(warnings[0], fmt.Sprintf("set format to %q", actualFormat)) {
					t.Errorf("%s read as %s: warnings are %q, expected one that names %s", message, declaredFormat, warnings, actualFormat)
				}
			}
		}
	}
}

func TestDescribeMismatches_UncountedOpenClawContent(t *testing.T) {
	for message, expected := range map[string][]string{
		`{"role":"toolResult","content":"x"}`:                                {uncountedResultWarning},
		`{"role":"toolResult","content":["x"]}`:                              {uncountedResultWarning},
		`{"role":"toolResult","content":{"text":"x"}}`:                       {uncountedResultWarning},
		`{"role":"toolResult","content":[{"type":"input_text","text":"x"}]}`: {uncountedResultWarning},
		`{"role":"assistant","content":"` + strings.Repeat("x", 2000) + `"}`: {uncountedReplyWarning},
		`{"role":"toolResult","content":""}`:                                 nil,
		`{"role":"toolResult","content":[]}`:                                 nil,
		`{"role":"assistant","content":[],"tool_calls":[]}`:                  nil,
		`{"role":"toolResult"}`:                                              nil,
		`{"role":"assistant","content":"ok"}`:                                nil,
		`{"role":"bashExecution","output":"x"}`:                              nil,
	} {
		check.Equal(t, message[:min(len(message), 80)], openclawSpec.DescribeMismatches([][]byte{[]byte(message), []byte(message)}, ""), expected)
	}
}

func TestDescribeMismatches_UnknownRole(t *testing.T) {
	for message, formats := range map[string][]wire.Format{
		`{"role":"human","content":"x"}`:                                  ListNames(),
		`{"role":"Assistant","content":[]}`:                               ListNames(),
		`{"type":"message","message":{"role":"user","content":"x"}}`:      {wire.FormatOpenClaw, wire.FormatAnthropic},
		`{"role":"tool","content":[{"type":"tool-result","output":"x"}]}`: {wire.FormatOpenClaw, wire.FormatAnthropic},
	} {
		for _, name := range formats {
			if warnings := LookupSpec(name).DescribeMismatches([][]byte{[]byte(message)}, ""); len(warnings) != 1 || !strings.Contains(warnings[0], "has no role") {
				t.Errorf("%s read as %s: warnings are %q, expected one about the role", message, name, warnings)
			}
		}
	}
}

func FuzzDescribeMismatches(f *testing.F) {
	for _, step := range toolStepByFormat {
		f.Add([]byte(step[0]))
		f.Add([]byte(step[1]))
	}
	f.Fuzz(func(t *testing.T, message []byte) {
		for _, spec := range specs {
			parser := Parser{Format: spec.name}
			if _, err := parser.Describe(message); err != nil {
				return
			}
			if warnings := spec.DescribeMismatches([][]byte{message}, ""); len(warnings) > 1 {
				t.Errorf("DescribeMismatches for one message in format %s returned %d warnings, expected at most 1: %q", spec.name, len(warnings), warnings)
			}
		}
	})
}
