package main

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/secateur/secateur/internal/testkit/fakeprovider"
	"github.com/secateur/secateur/internal/testkit/verifier"
)

// These are all the texts of the user, the model and the log files in the scenario.
const (
	taskPrompt     = "Check the logs."
	followUpPrompt = "Check some more logs."
	subAgentPrompt = "Check two logs for me."
	summaryText    = "The logs so far were fine."
	finalReplyText = "Finished reading."
	logLineText    = "this batch was checked and nobody needs to read about it twice; "
)

const (
	logCount = 10
	// compactionLimitTokens is a limit that the history exceeds even when pruned, and that a summary does not exceed.
	compactionLimitTokens = 20_000
)

// turn is one invocation of an agent, with the model's scripted replies for the main conversation.
type turn struct {
	prompt                                     string
	replies                                    []fakeprovider.Reply
	isResume, isAfterCacheExpiry, isCompaction bool
}

func formatLogPath(projectDir string, logIndex int) string {
	return fmt.Sprintf("%s/%d.log", projectDir, logIndex)
}

func buildLogText(logIndex int) string {
	return strings.Repeat(fmt.Sprintf("log %d: %s\n", logIndex, strings.Repeat(logLineText, 6)), 30)
}

// buildScenario returns the turns of a session and the sub-agent's replies. The round comes first, so that the
// sub-agent and the compaction start from an edited history.
func (d agentDriver) buildScenario(projectDir string) (turns []turn, subAgentReplies []fakeprovider.Reply) {
	buildReadCalls := func(logIndexes ...int) (calls []fakeprovider.Call) {
		for _, logIndex := range logIndexes {
			calls = append(calls, d.newReadCall(formatLogPath(projectDir, logIndex)))
		}
		return calls
	}
	turns = []turn{
		{prompt: taskPrompt, replies: buildSequentialReplies(buildReadCalls(0, 1, 2, 3, 4))},
		{prompt: followUpPrompt, replies: buildSequentialReplies(slices.Concat(buildReadCalls(5), d.subAgentCalls, buildReadCalls(8))), isResume: true, isAfterCacheExpiry: true},
	}
	if d.subAgentCalls == nil {
		return turns, nil
	}
	compaction := d.compactionTurn
	compaction.isResume, compaction.isCompaction = true, true
	return append(turns, compaction, turn{prompt: followUpPrompt, replies: buildSequentialReplies(buildReadCalls(9)), isResume: true}), buildSequentialReplies(buildReadCalls(6, 7))
}

func buildSequentialReplies(calls []fakeprovider.Call) (replies []fakeprovider.Reply) {
	for _, call := range calls {
		replies = append(replies, fakeprovider.Reply{Calls: []fakeprovider.Call{call}})
	}
	return append(replies, fakeprovider.Reply{Text: finalReplyText})
}

// buildModelChoiceReply returns the reply to the request with which Gemini CLI selects its model, and whether request
// is that request.
func buildModelChoiceReply(request fakeprovider.Request) (reply fakeprovider.Reply, isModelChoice bool) {
	return fakeprovider.Reply{Text: `{"complexity_reasoning":"x","complexity_score":90}`}, bytes.Contains(request.Body, []byte(`"complexity_score"`))
}

// scriptedModel returns queued replies in order, from one queue for the main conversation and one for the sub-agent.
type scriptedModel struct {
	mu                           sync.Mutex
	mainConversationID           *string // nil until the first request with tools
	mainReplies, subAgentReplies []fakeprovider.Reply
}

func (m *scriptedModel) buildReply(request fakeprovider.Request) fakeprovider.Reply {
	if reply, isModelChoice := buildModelChoiceReply(request); isModelChoice {
		return reply
	}
	if !request.HasTools {
		return fakeprovider.Reply{Text: summaryText}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	conversationID := verifier.ExtractConversationID(request.Header)
	if m.mainConversationID == nil {
		m.mainConversationID = &conversationID
	}
	queue := &m.mainReplies
	if conversationID != *m.mainConversationID {
		queue = &m.subAgentReplies
	}
	reply := fakeprovider.Reply{Text: finalReplyText}
	if len(*queue) > 0 {
		reply, *queue = (*queue)[0], (*queue)[1:]
	}
	// Only a reply with a tool call has a thinking block. Claude Code keeps the last reply across a compaction, after
	// which the provider rejects its thinking with or without a proxy.
	if len(reply.Calls) > 0 {
		reply.Thinking = verifier.ThinkingText
	}
	return reply
}

// swapReplies replaces the main conversation's queue, and returns the number of replies that were still queued.
func (m *scriptedModel) swapReplies(replies []fakeprovider.Reply) (unusedCount int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	unusedCount, m.mainReplies = len(m.mainReplies), replies
	return unusedCount
}
