package agentlog

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/secateur/secateur/internal/testkit/check"
)

const piHeader = `{"type":"session","version":3,"id":"s"}`

func buildPiLine(kind, id, parent, extraMembers string) string {
	return fmt.Sprintf(`{"type":%q,"id":%q,"parentId":%s,"timestamp":%q,%s}`, kind, id, formatParentID(parent), formatTimestamp(9), extraMembers)
}

func buildPiUser(id, parent string) string {
	return buildPiLine("message", id, parent, `"message":{"role":"user","content":"`+id+`"}`)
}

func buildPiReply(id, parent string) string {
	return buildPiLine("message", id, parent, `"message":{"role":"assistant","content":[{"type":"toolCall","id":"`+id+`"}],"usage":{"input":10}}`)
}

func buildPiResult(id, callID string) string {
	return buildPiLine("message", id, callID, `"message":{"role":"toolResult","toolCallId":"`+callID+`","details":{"diff":1},"content":"`+id+`"}`)
}

var piSample = joinLines(piHeader, buildPiUser("u", ""), buildPiReply("a", "u"), buildPiResult("r", "a"), buildPiReply("b", "r"))

func TestPi_ParsesRequestFields(t *testing.T) {
	session := decodeSingleSession(t, joinLines(piHeader, buildPiUser("u", ""), buildPiLine("message", "a", "u",
		`"message":{"role":"assistant","content":[],"provider":"anthropic","model":"m","timestamp":1800000001000,"stopReason":"aborted",`+
			`"usage":{"input":1,"output":2,"cacheRead":30,"cacheWrite":400,"cacheWrite1h":100,`+
			`"cost":{"input":0.5,"output":9,"cacheRead":0.25,"cacheWrite":1}}}`)))
	check.Equal(t, "replies", len(session.Requests[0].Reply), 1)
	session.Requests[0].Reply, session.Requests[0].DeduplicationKey = nil, 0
	check.Equal(t, "session", session, Session{Name: "log", Source: "pi", Format: "openclaw", Requests: []Request{{
		StartedAtMs: baseTimeMs + 1000, NewMessages: [][]byte{[]byte(`{"role":"user","content":"u"}`)}, Provider: "anthropic", Model: "m",
		Usage: Usage{PromptTokens: 431, CacheReadTokens: 30, CacheWriteTokens: 400, CacheWrite1hTokens: 100, OutputTokens: 2, InputCost: 1.75},
	}}})
}

func TestPi_StripsResultDetails(t *testing.T) {
	secondRequest := decodeSingleSession(t, piSample).Requests[1]
	check.Equal(t, "prefix length", secondRequest.PrefixLength, 1)
	check.Equal(t, "result", string(secondRequest.NewMessages[1]), `{"role":"toolResult","toolCallId":"a","content":"r"}`)
}

func TestPi_ReconstructsHistories(t *testing.T) {
	for name, test := range map[string]struct{ extraLines, expected []string }{
		"abandoned branch": {
			[]string{buildPiUser("v", "r"), buildPiReply("c", "v"), buildPiUser("w", "b"), buildPiReply("d", "w")},
			[]string{"u a r v", "u a r b w"},
		},
		"second root": {[]string{buildPiUser("v", ""), buildPiReply("c", "v")}, []string{"v"}},
		"compaction, then a branch from an earlier entry": {
			[]string{buildPiLine("compaction", "k", "b", `"summary":"S","firstKeptEntryId":"r"`), buildPiReply("c", "k"), buildPiReply("d", "c"), buildPiReply("e", "b")},
			[]string{"*S r b", "S r b c", "u a r b"},
		},
		"compaction that keeps messages from before the previous one": {
			[]string{buildPiLine("compaction", "k", "b", `"summary":"S","firstKeptEntryId":"b"`), buildPiUser("v", "k"),
				buildPiLine("compaction", "l", "v", `"summary":"T","firstKeptEntryId":"b"`), buildPiReply("c", "l")},
			[]string{"*T b v"},
		},
		"first kept entry on another branch": {
			[]string{buildPiUser("v", "u"), buildPiLine("compaction", "k", "b", `"summary":"S","firstKeptEntryId":"v"`), buildPiReply("c", "k")},
			[]string{"*S"},
		},
		"reset": {[]string{buildPiLine("reset", "k", "b", `"reason":"new"`), buildPiUser("v", "k"), buildPiReply("c", "v")}, []string{"*v"}},
		"reset keeps paired results only": {
			[]string{buildPiResult("q", "b"), buildPiLine("reset", "k", "q", `"firstKeptEntryId":"r"`), buildPiReply("c", "k")},
			[]string{"*b q"},
		},
		"leaf": {[]string{buildPiLine("leaf", "l", "b", `"targetId":"u"`), buildPiReply("c", "l")}, []string{"u"}},
		"entries that are not messages": {
			[]string{buildPiLine("custom", "x", "b", `"data":{}`), buildPiLine("custom_message", "y", "x", `"content":"Y"`),
				buildPiLine("branch_summary", "z", "y", `"summary":"Z"`), buildPiReply("c", "z")},
			[]string{"u a r b Y Z"},
		},
		"messages that are not sent": {
			[]string{buildPiLine("message", "x", "b", `"message":{"role":"bashExecution","excludeFromContext":true}`),
				buildPiLine("message", "y", "x", `"message":{"role":"assistant","provider":"openclaw","model":"delivery-mirror"}`), buildPiReply("c", "y")},
			[]string{"u a r b"},
		},
		"failure": {
			[]string{buildPiLine("message", "x", "b", `"message":{"role":"assistant","content":[],"stopReason":"error"}`)},
			[]string{"!u a r b"},
		},
		"missing parent": {[]string{buildPiReply("c", "gone")}, []string{"u a r b"}},
		"repeated entry": {[]string{buildPiReply("b", "r")}, nil},
	} {
		t.Run(name, func(t *testing.T) {
			checkHistories(t, decodeSingleSession(t, piSample+joinLines(test.extraLines...)), append([]string{"u", "u a r"}, test.expected...)...)
		})
	}
}

func TestPi_OldLayoutIndexesEntriesFromHeader(t *testing.T) {
	log := piSample + joinLines(buildPiLine("compaction", "k", "b", `"summary":"S","firstKeptEntryIndex":3`), buildPiReply("c", "k"))
	log = regexp.MustCompile(`"id":"\w","parentId":[^,]+,`).ReplaceAllString(log, "")
	session := decodeSingleSession(t, log)
	checkHistories(t, session, "u", "u a r", "*S r b")
	check.Equal(t, "summary", string(session.Requests[2].NewMessages[0]), `{"role":"compactionSummary","summary":"S","timestamp":1800000009000}`)
}

func TestPi_Version4IsDetectedAsOpenClaw(t *testing.T) {
	check.Equal(t, "source", decodeSingleSession(t, strings.Replace(piSample, `"version":3`, `"version":4`, 1)).Source, "openclaw")
}

func TestPi_AlternatingBranchesRepeatNoMessage(t *testing.T) {
	log := []string{piHeader}
	const depth = 2500
	for i := range depth {
		for _, branch := range []string{"x", "y"} {
			parent := ""
			if i > 0 {
				parent = fmt.Sprint(branch, i-1)
			}
			log = append(log, buildPiReply(fmt.Sprint(branch, i), parent))
		}
	}
	for i, request := range decodeSingleSession(t, joinLines(log...)).Requests[4:] {
		if request.PrefixLength != i/2+1 || request.SkippedRequestCount != 1 || len(request.NewMessages) != 1 {
			t.Fatalf("request %d: PrefixLength = %d, SkippedRequestCount = %d, len(NewMessages) = %d; expected a delta of 1 message against the same branch", i+4, request.PrefixLength, request.SkippedRequestCount, len(request.NewMessages))
		}
	}
}

func buildExportEvent(source, kind string, sequence int, id, data string) string {
	return fmt.Sprintf(`{"traceSchema":"openclaw-trajectory","source":%q,"type":%q,"ts":%q,"sourceSeq":%d,"entryId":%q,"data":%s}`,
		source, kind, formatTimestamp(sequence), sequence, id, data)
}

var exportSample = joinLines(
	buildExportEvent("runtime", "session.started", 1, "", `{}`),
	buildExportEvent("transcript", "assistant.message", 2, "a", `{"message":{"role":"assistant","content":"a"}}`),
	buildExportEvent("transcript", "user.message", 1, "u", `{"message":{"role":"user","content":"u"}}`),
	buildExportEvent("transcript", "tool.call", 3, "a", `{"name":"read"}`),
	buildExportEvent("runtime", "tool.result", 2, "", `{"message":{"role":"toolResult","content":"copy"}}`),
	buildExportEvent("transcript", "tool.result", 4, "r", `{"message":{"role":"toolResult","content":"r"}}`),
	buildExportEvent("transcript", "session.compaction", 5, "k", `{"summary":"S","firstKeptEntryId":"a"}`),
	buildExportEvent("transcript", "assistant.message", 6, "b", `{"message":{"role":"assistant","content":"b"}}`),
)

func TestOpenClawExport_UsesTranscriptOrder(t *testing.T) {
	session := decodeSingleSession(t, exportSample)
	checkHistories(t, session, "u", "*S a r")
	check.Equal(t, "source", session.Source, "openclaw-export")
	check.Equal(t, "times", listStartSeconds(session), []int{2, 6})
	checkNoteContains(t, session, "redacted")
}
