package agentlog

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/secateur/secateur/internal/testkit/check"
)

func buildClaudeLine(kind, uuid, parent, extraMembers string) string {
	return fmt.Sprintf(`{"type":%q,"uuid":%q,"parentUuid":%s,"sessionId":"main","timestamp":%q,%s}`, kind, uuid, formatParentID(parent), formatTimestamp(0), extraMembers)
}

func buildClaudeUser(uuid, parent string) string {
	return buildClaudeLine("user", uuid, parent, `"message":{"role":"user","content":"`+uuid+`"}`)
}

// buildClaudeCall returns one line of a reply. The reply id is the first letter of uuid.
func buildClaudeCall(uuid, parent string) string {
	return buildClaudeLine("assistant", uuid, parent, `"message":{"id":"`+uuid[:1]+`","model":"m","role":"assistant",`+
		`"content":[{"type":"tool_use","id":"`+uuid+`"}],"usage":{"input_tokens":10}}`)
}

func buildClaudeResult(uuid, callID string) string {
	return buildClaudeLine("user", uuid, callID, `"toolUseResult":{"stdout":"copy"},`+
		`"message":{"role":"user","content":[{"type":"tool_result","tool_use_id":"`+callID+`","content":"`+uuid+`"}]}`)
}

func prependMembers(members, line string) string { return "{" + members + "," + line[1:] }

func setTimestamp(second int, line string) string {
	return strings.Replace(line, formatTimestamp(0), formatTimestamp(second), 1)
}

var claudeSample = joinLines(`{"type":"queue-operation"}`, buildClaudeUser("u", ""), buildClaudeCall("a1", "u"), buildClaudeCall("a2", "a1"),
	buildClaudeResult("r1", "a1"), buildClaudeResult("r2", "a2"), buildClaudeCall("b1", "r2"))

func TestClaude_MergesSplitMessages(t *testing.T) {
	session := decodeSingleSession(t, claudeSample)
	check.Equal(t, "source and format", []string{session.Source, session.Format}, []string{"claude-code", "anthropic"})
	check.Equal(t, "second request", fmt.Sprintf("%d %s", session.Requests[1].PrefixLength, session.Requests[1].NewMessages), `1 [`+
		`{"role":"assistant","content":[{"type":"tool_use","id":"a1"},{"type":"tool_use","id":"a2"}]} `+
		`{"role":"user","content":[{"type":"tool_result","tool_use_id":"a1","content":"r1"},`+
		`{"type":"tool_result","tool_use_id":"a2","content":"r2"}]}]`)
}

func TestClaude_UsageComesFromLastLineOfReply(t *testing.T) {
	setUsage := func(line string, outputTokens int) string {
		return strings.Replace(line, `"input_tokens":10`, fmt.Sprintf(`"input_tokens":1,"cache_read_input_tokens":20,`+
			`"cache_creation_input_tokens":300,"cache_creation":{"ephemeral_1h_input_tokens":200},"output_tokens":%d`, outputTokens), 1)
	}
	session := decodeSingleSession(t, joinLines(buildClaudeUser("u", ""), setUsage(buildClaudeCall("a1", "u"), 1), setUsage(buildClaudeCall("a2", "a1"), 70)))
	check.Equal(t, "prompt tokens", listPromptTokens(session), []int{321})
	check.Equal(t, "usage", session.Requests[0].Usage, Usage{PromptTokens: 321, CacheReadTokens: 20, CacheWriteTokens: 300, CacheWrite1hTokens: 200, OutputTokens: 70})
}

func TestClaude_ReconstructsHistories(t *testing.T) {
	const historyPrefix = "u a1+a2 r1+r2"
	boundary := buildClaudeLine("system", "k", "", `"subtype":"compact_boundary"`)
	preservingBoundary := prependMembers(`"compactMetadata":{"preservedSegment":{"headUuid":"b1","tailUuid":"q","anchorUuid":"S"}}`, boundary)
	for name, test := range map[string]struct{ extraLines, expected []string }{
		"chain through other lines": {
			[]string{buildClaudeLine("progress", "p", "b1", `"data":{}`), buildClaudeResult("q", "b1"), buildClaudeCall("c1", "p")},
			[]string{historyPrefix + " b1 q"},
		},
		"result before the reply ends": {
			[]string{buildClaudeResult("q1", "b1"), buildClaudeCall("b2", "q1"), buildClaudeResult("q2", "b2"), buildClaudeCall("c1", "q2")},
			[]string{historyPrefix + " b1+b2 q1+q2"},
		},
		"text after each parallel result": {
			[]string{buildClaudeCall("b2", "b1"), buildClaudeResult("q1", "b1"), buildClaudeUser("v", "q1"), buildClaudeResult("q2", "b2"),
				buildClaudeUser("w", "q2"), buildClaudeCall("c1", "w")},
			[]string{historyPrefix + " b1+b2 q1+q2 v w"},
		},
		"text typed before the result": {
			[]string{buildClaudeUser("v", "b1"), buildClaudeCall("b2", "v"), buildClaudeResult("q", "b2"), buildClaudeCall("c1", "q")},
			[]string{historyPrefix + " b1+b2 q v"},
		},
		"two replies, then their results": {
			[]string{buildClaudeCall("c1", "b1"), buildClaudeResult("q1", "c1"),
				strings.Replace(buildClaudeResult("q2", "b1"), `"parentUuid":"b1"`, `"parentUuid":"q1"`, 1), buildClaudeCall("d1", "q2")},
			[]string{historyPrefix + " b1", historyPrefix + " b1 c1 q1+q2"},
		},
		"rewind": {
			[]string{buildClaudeUser("v", "b1"), buildClaudeCall("c1", "v"), buildClaudeUser("w", "b1"), buildClaudeCall("d1", "w")},
			[]string{historyPrefix + " b1 v", historyPrefix + " b1 w"},
		},
		"second result for a call": {
			[]string{buildClaudeResult("q1", "b1"), buildClaudeCall("c1", "q1"), buildClaudeResult("q2", "b1"), buildClaudeCall("d1", "q2")},
			[]string{historyPrefix + " b1 q1", historyPrefix + " b1 q2"},
		},
		"broken chain": {[]string{buildClaudeUser("v", "gone"), buildClaudeCall("c1", "v")}, []string{historyPrefix + " b1 v"}},
		"hook without a parent": {
			[]string{buildClaudeLine("progress", "p", "", `"data":{}`), buildClaudeUser("v", "p"), buildClaudeCall("c1", "v")},
			[]string{historyPrefix + " b1 v"},
		},
		"parent in a sub-agent": {
			[]string{prependMembers(`"isSidechain":true`, buildClaudeUser("x", "")), buildClaudeUser("v", "x"), buildClaudeCall("c1", "v")},
			[]string{historyPrefix + " b1 v"},
		},
		"new root": {[]string{buildClaudeUser("v", ""), buildClaudeCall("c1", "v")}, []string{"*v"}},
		"compaction": {
			[]string{boundary, buildClaudeUser("S", "k"), buildClaudeCall("c1", "S"), buildClaudeResult("q", "c1"), buildClaudeCall("d1", "q")},
			[]string{"*S", "S c1 q"},
		},
		"compaction that keeps messages": {
			[]string{buildClaudeResult("q", "b1"), preservingBoundary, buildClaudeUser("S", "k"), buildClaudeUser("v", "S"), buildClaudeCall("c1", "v")},
			[]string{"*S b1 q v"},
		},
		"resumed": {[]string{claudeSample, buildClaudeUser("v", "b1"), buildClaudeCall("c1", "v")}, []string{historyPrefix + " b1 v"}},
		"reply copied under a new uuid": {
			[]string{buildClaudeUser("v", ""), buildClaudeCall("a9", "v"), buildClaudeUser("w", "a9"), buildClaudeCall("c1", "w")},
			[]string{"*v a9 w"},
		},
		"one id for every reply": {
			[]string{buildClaudeResult("q", "b1"), strings.Replace(buildClaudeCall("b2", "q"), ":10", ":20", 1)},
			[]string{historyPrefix + " b1 q"},
		},
		"API error": {
			[]string{buildClaudeUser("v", "b1"), prependMembers(`"isApiErrorMessage":true`, buildClaudeCall("e1", "v")), buildClaudeCall("c1", "e1")},
			[]string{"!" + historyPrefix + " b1 v", historyPrefix + " b1 v"},
		},
		"synthetic reply": {
			[]string{buildClaudeUser("v", "b1"), strings.Replace(buildClaudeCall("s1", "v"), `"m"`, `"<synthetic>"`, 1), buildClaudeUser("w", "s1"), buildClaudeCall("c1", "w")},
			[]string{historyPrefix + " b1 v s1 w"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			checkHistories(t, decodeSingleSession(t, claudeSample+joinLines(test.extraLines...)), append([]string{"u", historyPrefix}, test.expected...)...)
		})
	}
}

func TestClaude_StartTimeIsLastInputAndMonotonic(t *testing.T) {
	session := decodeSingleSession(t, joinLines(setTimestamp(10, buildClaudeUser("u", "")), setTimestamp(15, buildClaudeCall("a1", "u")), setTimestamp(2, buildClaudeUser("v", "a1")),
		setTimestamp(16, buildClaudeCall("b1", "v")), setTimestamp(20, buildClaudeResult("r", "b1")), setTimestamp(25, buildClaudeCall("c1", "r"))))
	check.Equal(t, "times", listStartSeconds(session), []int{10, 10, 20})
	checkNoteContains(t, session, "backwards")
}

func TestClaude_SeparatesInterleavedSubAgents(t *testing.T) {
	for name, ids := range map[string][2]string{"by chain": {}, "by id": {"agent-1", "agent-2"}} {
		t.Run(name, func(t *testing.T) {
			markSidechain := func(agentIndex int, line string) string {
				return prependMembers(`"isSidechain":true,"agentId":"`+ids[agentIndex]+`"`, line)
			}
			sessions := mustDecode(t, claudeSample+joinLines(markSidechain(0, buildClaudeUser("x", "")), markSidechain(1, buildClaudeUser("y", "")),
				markSidechain(0, buildClaudeCall("m1", "x")), markSidechain(1, buildClaudeCall("n1", "y")), markSidechain(0, buildClaudeResult("q", "m1")),
				markSidechain(0, buildClaudeCall("o1", "q")), buildClaudeResult("done", "b1"), buildClaudeCall("c1", "done")))
			if len(sessions) != 3 {
				t.Fatalf("Decode returned %d sessions, expected 3", len(sessions))
			}
			checkHistories(t, sessions[0], "u", "u a1+a2 r1+r2", "u a1+a2 r1+r2 b1 done")
			checkHistories(t, sessions[1], "x", "x m1 q")
			checkHistories(t, sessions[2], "y")
			check.Equal(t, "names", []string{sessions[0].Parent, sessions[2].Name, sessions[2].Parent}, []string{"", "log#agent-2", "log"})
		})
	}
}

func TestClaude_SubAgentFileReferencesMainLog(t *testing.T) {
	const sidechainMembers = `"isSidechain":true,"agentId":"x"`
	dir := t.TempDir()
	for _, name := range []string{"main/subagents/agent-x.jsonl", "agent-x.jsonl"} {
		path := writeFile(t, filepath.Join(dir, name), joinLines(prependMembers(sidechainMembers, buildClaudeUser("u", "")), prependMembers(sidechainMembers, buildClaudeCall("a1", "u"))))
		session := mustRead(t, path)[0]
		check.Equal(t, name, []string{session.Name, session.Parent}, []string{path, filepath.Join(dir, "main.jsonl")})
	}
}
