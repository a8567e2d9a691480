package agentlog

import (
	"cmp"

	"github.com/tidwall/gjson"
)

// qwenReader reads a Qwen Code log: a tree of lines like Claude Code's that contain messages in Gemini format.
type qwenReader struct {
	sessionBuilder
	stateByUUID map[string]qwenState
	lastState   qwenState
}

// qwenState is the state of the conversation after one line.
type qwenState struct {
	history     *history
	lastInputMs int64
	// isInReply is set if the history ends in a reply. followsCompaction is set from a compaction until the next
	// request.
	isInReply, followsCompaction bool
}

func isQwenLine(record jsonObject) bool {
	return record["message"].Get("parts").IsArray() && isOneOf(record["type"], "user", "assistant", "tool_result")
}

func newQwenReader(name string) *qwenReader {
	return &qwenReader{Name: name, Source: SourceQwenCode, Format: formatGemini, stateByUUID: map[string]qwenState{}}
}

func (q *qwenReader) finishBuilders() ([]*sessionBuilder, error) {
	return []*sessionBuilder{&q.sessionBuilder}, nil
}

func (q *qwenReader) addRecord(_ gjson.Result, line jsonObject) error {
	uuid, parent := cloneString(line["uuid"]), line["parentUuid"]
	state, found := q.stateByUUID[uuid] // one message can span several lines with the same uuid
	if !found {
		state, found = q.stateByUUID[parent.Str]
	}
	if !found && (parent.Type != gjson.Null || !parent.Exists()) {
		if state = q.lastState; parent.Str != "" && state.history != nil {
			q.addNote(noteBrokenChain)
		}
	}
	switch parts := parseGeminiParts(line["message"].Get("parts")); {
	case line["systemPayload"].Get("compressedHistory").IsArray():
		state = qwenState{lastInputMs: parseTimestampMs(line["timestamp"]), followsCompaction: true}
		for _, message := range line["systemPayload"].Get("compressedHistory").Array() {
			if message.IsObject() {
				state.history = state.history.appendMessage([]byte(message.Raw))
			}
		}
	case line["type"].Str == "assistant":
		state = q.addReply(state, line, parts)
	case isQwenLine(line):
		state.history, state.lastInputMs, state.isInReply = state.history.appendMessage(buildGeminiMessage("user", parts)), parseTimestampMs(line["timestamp"]), false
	}
	if q.lastState = state; uuid != "" {
		q.stateByUUID[uuid] = state
	}
	return nil
}

func (q *qwenReader) addReply(state qwenState, line jsonObject, parts []string) qwenState {
	usage := parseGeminiUsage(line["usageMetadata"].Map())
	continuesReply := state.isInReply && state.history == q.exchanges[len(q.exchanges)-1].replyHistory
	if continuesReply {
		recordedPromptTokens := q.Requests[len(q.Requests)-1].Usage.PromptTokens
		continuesReply = recordedPromptTokens == usage.PromptTokens || min(recordedPromptTokens, usage.PromptTokens) == 0
	}
	if !continuesReply {
		q.recordRequest(state.history, Request{
			StartedAtMs: cmp.Or(state.lastInputMs, parseTimestampMs(line["timestamp"])), FollowsCompaction: state.followsCompaction,
			Model: cloneString(line["model"]), ContextWindow: parseTokenCount(line["contextWindowSize"]),
		})
		q.exchanges[len(q.exchanges)-1].replyID = cloneString(line["timestamp"])
	}
	if usage.PromptTokens > 0 {
		q.Requests[len(q.Requests)-1].Usage = usage
	}
	if len(parts) > 0 {
		state.history = state.history.appendMessage(buildGeminiMessage("model", parts))
	}
	q.recordReply(state.history)
	return qwenState{history: state.history, isInReply: true}
}
