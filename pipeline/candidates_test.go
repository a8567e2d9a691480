package pipeline_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/wire"
)

var largeText = strings.Repeat("line ", 12_000)

// newSingleCallSession returns a session with call at index 1 and result at index 2, both outside the protected tail.
func newSingleCallSession(t *testing.T, format wire.Format, config wire.Config, call, result string) *testSession {
	const userMessage, assistantMessage = `{"role":"user","content":"go"}`, `{"role":"assistant","content":[{"type":"text","text":"ok"}]}`
	session := newTestSession(t, []byte(userMessage), []byte(call), []byte(result), []byte(assistantMessage), []byte(userMessage))
	config.KeepLastAssistants = new(1)
	session.requestTemplate.Format, session.requestTemplate.Config = format, &config
	return session
}

func newAnthropicCallSession(t *testing.T, config wire.Config, tool, content string) *testSession {
	return newSingleCallSession(t, wire.FormatAnthropic, config,
		`{"role":"assistant","content":[{"type":"tool_use","id":"a","name":"`+tool+`","input":{}}]}`, buildAnthropicResult(content))
}

func buildAnthropicResult(content string) string {
	return `{"role":"user","content":[{"type":"tool_result","tool_use_id":"a","content":` + content + `}]}`
}

func newResponsesCallSession(t *testing.T, config wire.Config, callFields string) *testSession {
	return newSingleCallSession(t, wire.FormatOpenAIResponses, config,
		`{"call_id":"a",`+callFields+`}`, `{"type":"function_call_output","call_id":"a","output":"`+largeText+`"}`)
}

func buildScriptCall(code string) string {
	return fmt.Sprintf(`"type":"custom_tool_call","name":"exec","input":%q`, code)
}

func (s *testSession) isResultPruned() bool { return len(s.sendAfterCacheExpiry().Edits) > 0 }

func TestToolPolicy_MatchesEveryNameOfCall(t *testing.T) {
	const namespacedCall = `"type":"function_call","namespace":"mcp__notes","name":"search","arguments":"{}"`
	twoToolScript := buildScriptCall(`await tools.exec_command({cmd: "ls"}); await tools.mcp__notes__search({})`)
	for _, testCase := range []struct {
		call        string
		policy      wire.ToolPolicy
		shouldPrune bool
	}{
		{namespacedCall, wire.ToolPolicy{}, true},
		{namespacedCall, wire.ToolPolicy{Deny: []string{"mcp__notes*"}}, false},
		{namespacedCall, wire.ToolPolicy{Deny: []string{"search"}}, false},
		{namespacedCall, wire.ToolPolicy{Deny: []string{"mcp__mail*"}}, true},
		{namespacedCall, wire.ToolPolicy{Allow: []string{"mcp__notes__search"}}, true},
		{namespacedCall, wire.ToolPolicy{Allow: []string{"search"}}, true},
		{namespacedCall, wire.ToolPolicy{Allow: []string{"read"}}, false},
		{twoToolScript, wire.ToolPolicy{Deny: []string{"mcp__notes*"}}, false},
		{twoToolScript, wire.ToolPolicy{Allow: []string{"exec_command"}}, false},
		{twoToolScript, wire.ToolPolicy{Allow: []string{"exec_command", "mcp__*"}}, true},
		{twoToolScript, wire.ToolPolicy{Allow: []string{"exec"}}, true},
		{`"type":"local_shell_call","action":{"command":["ls"]}`, wire.ToolPolicy{Deny: []string{"local_shell"}}, false},
	} {
		session := newResponsesCallSession(t, wire.Config{Mode: "cache-ttl", Tools: &testCase.policy}, testCase.call)
		check.Equal(t, fmt.Sprint(testCase.call, testCase.policy), session.isResultPruned(), testCase.shouldPrune)
	}
}

func TestScriptCall_IsClassifiedByInvokedTools(t *testing.T) {
	paybackConfig := wire.Config{Mode: "payback"}
	for _, code := range []string{
		`text(await tools.skills__read({package: "p"}))`,
		`text(await tools.exec_command({cmd: "ls"})); // ` + strings.Repeat("x", 2000) + "\n" + `text(await tools.exec_command({cmd: "cat a/SKILL.md"}))`,
		`text(await tools.request_user_input({questions: []}))`,
	} {
		check.Equal(t, code, newResponsesCallSession(t, paybackConfig, buildScriptCall(code)).isResultPruned(), false)
	}
	view := newResponsesCallSession(t, paybackConfig, buildScriptCall(`text((await tools.exec_command({cmd: "cat log.txt"})).output)`)).sendAfterCacheExpiry().Messages
	check.Equal(t, "stub", string(view[2]),
		`{"type":"function_call_output","call_id":"a","output":"[Removed 60000 chars of old output from exec (cat log.txt)]"}`)
}

func TestUserText_IsNeverRemoved(t *testing.T) {
	const reminder = `\n\n<system-reminder>\n`
	for _, mode := range []string{"cache-ttl", "payback"} {
		for _, testCase := range []struct {
			tool, prefix, suffix string
			shouldPrune          bool
		}{
			{"Read", "", "", true},
			{"AskUserQuestion", "", "", false},
			{"ExitPlanMode", "", "", false},
			{"request_user_input", "", "", false},
			{"question", "", "", false},
			{"mcp__chat__ask_user", "", "", false},
			{"list_task_users", "", "", true},
			{"renamed", `User has answered your questions: `, "", false},
			{"renamed", `Your questions have been answered: `, "", false},
			{"wait", `{\"answers\":{\"q\":`, "", false},
			{"Edit", `The tool use was rejected. To tell you how to proceed, the user said:\n`, "", false},
			{"edit", `The user rejected permission to use this specific tool call with the following feedback: `, "", false},
			{"Bash", "", reminder + `The user sent a new message while you were working:\nstop`, false},
			{"Bash", "", reminder + `A peer session sent a message while you were working:\nstop`, true},
			{"Bash", "", reminder + `The user sent 12 files, and 9000 tokens are left.`, true},
			{"Read", "", `the user said: this is deep in a file`, true},
		} {
			session := newAnthropicCallSession(t, wire.Config{Mode: mode}, testCase.tool, `"`+testCase.prefix+largeText+testCase.suffix+`"`)
			check.Equal(t, fmt.Sprint(mode, testCase), session.isResultPruned(), testCase.shouldPrune)
		}
	}
	session := newSingleCallSession(t, wire.FormatOpenClaw, wire.Config{Mode: "cache-ttl"}, `{"role":"assistant","content":[]}`,
		`{"role":"toolResult","toolName":"question","content":[{"type":"text","text":"The user answered: `+largeText+`"}]}`)
	check.Equal(t, "OpenClaw result is pruned", session.isResultPruned(), true)
}

func TestProviderValidatedResults_AreNotPruned(t *testing.T) {
	text := `{"type":"text","text":"` + largeText + `"}`
	for _, mode := range []string{"cache-ttl", "payback"} {
		for content, shouldPrune := range map[string]bool{
			`[{"type":"browser_state","tabs":[{"title":"` + largeText + `"}]}]`:                 false,
			`[{"type":"browser_state","tabs":[]},` + text + `]`:                                 false,
			`[{"type":"search_result","citations":{"enabled":true},"content":[` + text + `]}]`:  false,
			`[{"type":"search_result","citations":{"enabled":false},"content":[` + text + `]}]`: true,
		} {
			check.Equal(t, mode+content[:60], newAnthropicCallSession(t, wire.Config{Mode: mode}, "t", content).isResultPruned(), shouldPrune)
		}
	}
}

// A text-only result gets the replacement that format version 1 also gave to a result with other blocks, so it stands
// in for such stored data.
func TestVersion1Replacement_KeepsBytesWhereSafe(t *testing.T) {
	text := `{"type":"text","text":"` + largeText + `"}`
	for block, shouldPersist := range map[string]bool{
		`{"type":"document","source":{"type":"text","data":"abc"}}`: true,
		`{"type":"search_result","citations":{"enabled":true}}`:     true,
		`{"type":"browser_state","tabs":[]}`:                        false,
	} {
		session := newAnthropicCallSession(t, wire.Config{Mode: "cache-ttl"}, "t", "["+text+"]")
		expected := session.sendAfterCacheExpiry().Messages[2]
		session.reportSuccess(wire.Outcome{})
		if session.history[2] = []byte(buildAnthropicResult("[" + block + "," + text + "]")); !shouldPersist {
			expected = session.history[2]
		}
		check.Equal(t, block, string(session.sendHistory().Messages[2]), string(expected))
	}
}

func TestTrim_WithAttachmentNotePersistsUnderNewSizes(t *testing.T) {
	content := `[{"type":"document","source":{"type":"text","data":"` + largeText + `"}}]`
	session := newAnthropicCallSession(t, wire.Config{Mode: "cache-ttl"}, "t", content)
	trimmedMessage := string(session.sendAfterCacheExpiry().Messages[2])
	check.Equal(t, "trim note lists the attachment", strings.Contains(trimmedMessage, "any text above: document]"), true)
	session.reportSuccess(wire.Outcome{})
	for _, maxChars := range []int{4000, 9000} {
		session.requestTemplate.Config.SoftTrim = &wire.SoftTrim{MaxChars: &maxChars}
		session.history[2] = append([]byte(" "), session.history[2]...) // different bytes force the message to be parsed again
		session.reloadState()
		check.Equal(t, fmt.Sprint(maxChars), strings.TrimSpace(string(session.sendHistory().Messages[2])), trimmedMessage)
	}
}
