package agentlog

import (
	"cmp"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
)

// codexReader reads a Codex log. The log does not delimit requests, so codexReader infers them: a reply is a sequence
// of model items, and its token count event follows the reply or, in older Codex releases, precedes it.
type codexReader struct {
	sessionBuilder
	history *history
	// turnHistories has the history before each user message, for rollbacks.
	turnHistories     []*history
	provider, model   string
	contextWindow     int
	lastInputMs       int64
	followsCompaction bool
	// isInReply is set if the latest item is a model item.
	isInReply bool
	// firstUncountedIndex is the index of the first request in this turn without usage, or len(Requests) if every
	// request has usage.
	firstUncountedIndex int
	// pendingUsage is a token count that precedes its reply. hadPendingUsage is set if the latest reply's count
	// preceded that reply.
	pendingUsage    Usage
	hadPendingUsage bool
	// lastUsageKey is the raw JSON of the last token count, used to detect duplicate events.
	lastUsageKey string
}

func isCodexLine(record jsonObject) bool {
	return record["payload"].IsObject() && isOneOf(record["type"], "session_meta", "response_item", "event_msg", "turn_context", "compacted")
}

func newCodexReader(name string) *codexReader {
	return &codexReader{
		Name: name, Source: SourceCodex, Format: formatResponses,
		provider: "openai",
	}
}

func (c *codexReader) finishBuilders() ([]*sessionBuilder, error) {
	return []*sessionBuilder{&c.sessionBuilder}, nil
}

func (c *codexReader) addRecord(_ gjson.Result, line jsonObject) error {
	if !line["payload"].IsObject() {
		return nil
	}
	payload, timestampMs := line["payload"].Map(), parseTimestampMs(line["timestamp"])
	switch line["type"].Str {
	case "session_meta":
		if provider := cloneString(payload["model_provider"]); provider != "" {
			c.provider = provider
		}
		if payload["source"].Get("subagent").Exists() {
			c.addNote("sub-agent session: the log does not identify the parent session's file")
		}
	case "turn_context":
		if model := cloneString(payload["model"]); model != "" {
			c.model = model
		}
	case "response_item":
		c.addItem(line["payload"], payload, timestampMs)
	case "compacted":
		c.lastInputMs = timestampMs
		return c.applyCompaction(payload)
	case "event_msg":
		switch payload["type"].Str {
		case "task_started":
			c.contextWindow = cmp.Or(parseTokenCount(payload["model_context_window"]), c.contextWindow)
		case "token_count":
			c.contextWindow = cmp.Or(parseTokenCount(payload["info"].Get("model_context_window")), c.contextWindow)
			c.addTokenCount(payload["info"].Map())
		case "thread_rolled_back":
			if keptTurnCount := max(len(c.turnHistories)-parseTokenCount(payload["num_turns"]), 0); keptTurnCount < len(c.turnHistories) {
				c.history, c.turnHistories = c.turnHistories[keptTurnCount], c.turnHistories[:keptTurnCount]
			}
		}
	}
	return nil
}

func (c *codexReader) addItem(item gjson.Result, fields jsonObject, timestampMs int64) {
	switch {
	case fields["type"].Str == "ghost_snapshot": // A local record for undo, which is not sent to the model.
		return
	case isModelItem(fields):
		c.beginReply(timestampMs)
	default:
		c.isInReply, c.lastInputMs = false, timestampMs
		if fields["role"].Str == "user" {
			c.turnHistories = append(c.turnHistories, c.history)
			c.endTurn()
		}
	}
	if c.history = c.history.appendMessage([]byte(item.Raw)); c.isInReply {
		c.recordReply(c.history)
	}
}

func (c *codexReader) endTurn() {
	c.firstUncountedIndex, c.pendingUsage, c.hadPendingUsage, c.isInReply = len(c.Requests), Usage{}, false, false
}

func (c *codexReader) beginReply(timestampMs int64) {
	// If token counts precede replies, a reply extends to the next count, even across tool results.
	continuesReply := c.isInReply || c.hadPendingUsage
	if c.isInReply = true; continuesReply && c.pendingUsage.PromptTokens == 0 {
		return
	}
	if c.lastInputMs != 0 {
		timestampMs = c.lastInputMs
	}
	c.recordRequest(c.history, Request{StartedAtMs: timestampMs, FollowsCompaction: c.followsCompaction, Provider: c.provider, Model: c.model, ContextWindow: c.contextWindow, Usage: c.pendingUsage})
	if c.hadPendingUsage = c.pendingUsage.PromptTokens > 0; c.hadPendingUsage {
		c.firstUncountedIndex = len(c.Requests)
	}
	c.pendingUsage, c.followsCompaction = Usage{}, false
}

func (c *codexReader) addTokenCount(info jsonObject) {
	usage := parseOpenAIUsage(info["last_token_usage"].Map())
	usageKey := info["total_token_usage"].Raw + info["last_token_usage"].Raw
	if usage.PromptTokens == 0 || usageKey == c.lastUsageKey {
		return
	}
	c.lastUsageKey = strings.Clone(usageKey)
	if c.firstUncountedIndex == len(c.Requests) {
		c.pendingUsage = usage
		return
	}
	// Tool results logged between the calls of one reply split that reply into several requests. Merge those requests.
	c.Requests[c.firstUncountedIndex].Usage, c.Requests[c.firstUncountedIndex].ContextWindow = usage, c.contextWindow
	c.exchanges[c.firstUncountedIndex].replyHistory = c.exchanges[len(c.exchanges)-1].replyHistory
	c.firstUncountedIndex++
	c.Requests, c.exchanges, c.isInReply = c.Requests[:c.firstUncountedIndex], c.exchanges[:c.firstUncountedIndex], false
}

// applyCompaction replaces the history with replacement_history from payload or, if that is absent, with the user
// messages and the summary.
func (c *codexReader) applyCompaction(payload jsonObject) error {
	var keptMessages [][]byte
	if replacement := payload["replacement_history"]; replacement.IsArray() {
		for _, item := range replacement.Array() {
			if item.IsObject() && item.Get("type").Str != "ghost_snapshot" {
				keptMessages = append(keptMessages, []byte(item.Raw))
			}
		}
	} else {
		for node := c.history; node != nil; node = node.previous {
			if err := c.countRescan(); err != nil {
				return err
			}
			if gjson.GetBytes(node.message, "role").Str == "user" {
				keptMessages = append(keptMessages, node.message)
			}
		}
		slices.Reverse(keptMessages)
		if summary := payload["message"]; summary.Type == gjson.String {
			keptMessages = append(keptMessages, []byte(`{"type":"message","role":"user","content":[{"type":"input_text","text":`+summary.Raw+`}]}`))
		}
		c.addNote("a compaction has no replacement_history: assumed to keep the user messages and the summary")
	}
	c.history, c.turnHistories, c.followsCompaction = nil, nil, true
	for _, message := range keptMessages {
		c.history = c.history.appendMessage(message)
	}
	c.endTurn()
	return nil
}
