package body

import (
	"bytes"
	"strings"
	"testing"

	"github.com/secateur/secateur/internal/format"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/wire"
)

func TestSetBreakpoints_SplicesPlanIntoBody(t *testing.T) {
	breakpointReplacer := strings.NewReplacer("~s", `,"cache_control":{"type":"ephemeral"}`, "~5", `,"cache_control":{"type":"ephemeral","ttl":"5m"}`,
		"~h", `,"cache_control":{"type":"ephemeral","ttl":"1h"}`, "~b", `,"prompt_cache_breakpoint":{"mode":"explicit"}`, "~-", "")
	// A layout has one letter for each "?" in bodyTemplate, which selects the breakpoint at that position.
	const bodyTemplate = `{"system":[{"type":"text","text":"a"~?},{"type":"text","text":"b"~?}],"messages":[{"content":[{"type":"text","text":"c"~?}]},` +
		`{"content":[{"type":"tool_result"~?},{"type":"text","text":""}]},{"content":[{"type":"thinking"}]},` +
		`{"content":[{"type":"text","text":"d"~?}]},{"content":[{"type":"text","text":"e"~?}]}]~?}`
	buildBody := func(layout string) string {
		text := bodyTemplate
		for _, letter := range layout {
			text = strings.Replace(text, "?", string(letter), 1)
		}
		return breakpointReplacer.Replace(text)
	}
	applyPlan := func(text string, requestFormat wire.Format, style *format.BreakpointStyle, plan wire.BreakpointPlan) string {
		rewrite := check.Must(NewScanner(1<<20).Scan([]byte(text), requestFormat)).NewRewrite()
		rewrite.SetBreakpoints(style, plan)
		if segments := rewrite.BuildSegments(); segments != nil {
			return string(bytes.Join(segments, nil))
		}
		return text
	}
	for _, testCase := range []struct {
		inputLayout, expectedLayout string
		plan                        wire.BreakpointPlan
	}{
		{"ss---s-", "ss-s-s-", wire.BreakpointPlan{At: []int{2}}},
		{"ss---s-", "-sss-s-", wire.BreakpointPlan{At: []int{0, 1}}},
		{"ss--ss-", "hh-h-s-", wire.BreakpointPlan{At: []int{1}, Settled: "1h"}},
		{"hh---h-", "hh---5-", wire.BreakpointPlan{Settled: "1h", Rest: "5m"}},
		{"-h----h", "-h-h--h", wire.BreakpointPlan{At: []int{1}}},
		{"ss--s-s", "-hhh--s", wire.BreakpointPlan{At: []int{0, 1}, Settled: "1h"}},
		{"-s----s", "-h-h--h", wire.BreakpointPlan{At: []int{1}, Settled: "5m", Rest: "1h"}},
		{"-s----s", "-h----h", wire.BreakpointPlan{At: []int{4}, Settled: "1h"}},
		{"-s---s-", "-s---s-", wire.BreakpointPlan{At: []int{-1, 9}, Settled: "2d"}},
		{"sss-ss-", "sss-ss-", wire.BreakpointPlan{At: []int{1}, Settled: "1h"}},
	} {
		check.Equal(t, testCase.inputLayout+" to "+testCase.expectedLayout, applyPlan(buildBody(testCase.inputLayout), wire.FormatAnthropic, format.CacheControlStyle, testCase.plan), buildBody(testCase.expectedLayout))
	}
	const ineligibleBody = `{"messages":[{"role":"user","content":[{"type":"text","text":"a"~?},{"type":"text","text":"\n\n"}]},` +
		`{"role":"system","clear_at":"next_user_message","content":[{"type":"text","text":"b"}]}]}`
	check.Equal(t, "whitespace block and single-turn message",
		applyPlan(strings.Replace(ineligibleBody, "~?", "", 1), wire.FormatAnthropic, format.CacheControlStyle, wire.BreakpointPlan{At: []int{1}}),
		breakpointReplacer.Replace(strings.Replace(ineligibleBody, "?", "s", 1)))
	check.Equal(t, "Responses",
		applyPlan(`{"input":[{"type":"function_call_output","output":"x"},{"type":"reasoning"}]}`, wire.FormatOpenAIResponses, format.OpenAIBreakpointStyle, wire.BreakpointPlan{At: []int{1}}),
		breakpointReplacer.Replace(`{"input":[{"type":"function_call_output","output":[{"type":"input_text","text":"x"~b}]},{"type":"reasoning"}]}`))
	check.Equal(t, "Claude in the Chat format",
		applyPlan(breakpointReplacer.Replace(`{"messages":[{"role":"tool","content":"x"},{"role":"tool","content":"y"~h}]}`), wire.FormatOpenAIChat, format.CacheControlStyle, wire.BreakpointPlan{At: []int{0}}),
		breakpointReplacer.Replace(`{"messages":[{"role":"tool","content":[{"type":"text","text":"x"~h}]},{"role":"tool","content":"y"~h}]}`))
}

func TestExtractHistory_HashIgnoresBreakpoints(t *testing.T) {
	scanner := NewScanner(1 << 20)
	computeHashes := func(firstSuffix, secondSuffix string) []uint64 {
		text := `{"messages":[{"content":[{"type":"text","text":"a"` + firstSuffix + `}]},{"content":[{"type":"text","text":"b"` + secondSuffix + `}]}]}`
		_, hashes := check.Must(scanner.Scan([]byte(text), wire.FormatAnthropic)).ExtractHistory()
		return hashes
	}
	const breakpoint = `,"cache_control":{"type":"ephemeral"}`
	originalHashes := computeHashes(breakpoint, "")
	check.Equal(t, "hashes after moving the breakpoint", computeHashes("", breakpoint), originalHashes)
	check.Equal(t, "different messages have equal hashes", originalHashes[0] == originalHashes[1], false)
}
