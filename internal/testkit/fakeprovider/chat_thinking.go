package fakeprovider

import (
	"fmt"
	"strings"

	"github.com/tidwall/gjson"
)

// Gateways embed Claude's thinking in a Chat message: LiteLLM as Anthropic content blocks, and OpenRouter as reasoning
// details with a format field.
const (
	thinkingBlocksKey     = "thinking_blocks"
	reasoningDetailsKey   = "reasoning_details"
	claudeReasoningFormat = "anthropic-claude-v1"
)

// extractThinking appends the thinking of message as separate blocks, as a gateway does, and returns message without
// the thinking fields. If both fields are present they contain the same thinking, and only thinking_blocks is used.
func (p *prompt) extractThinking(path string, message gjson.Result) gjson.Result {
	blocks := message.Get(thinkingBlocksKey).Array()
	for i, block := range blocks {
		p.appendBlock(fmt.Sprintf("%s.%s[%d]", path, thinkingBlocksKey, i), "assistant", block)
	}
	for i, detail := range message.Get(reasoningDetailsKey).Array() {
		if signature := detail.Get("signature").Str; len(blocks) == 0 && signature != "" {
			blockJSON := fmt.Sprintf(thinkingBlockFormat, quoteJSON(detail.Get("text").Str), signature)
			p.appendBlock(fmt.Sprintf("%s.%s[%d]", path, reasoningDetailsKey, i), "assistant", gjson.Parse(blockJSON))
		}
	}
	var remainingMembers []string
	message.ForEach(func(key, member gjson.Result) bool {
		if key.Str != thinkingBlocksKey && key.Str != reasoningDetailsKey {
			remainingMembers = append(remainingMembers, key.Raw+":"+member.Raw)
		}
		return true
	})
	return gjson.Parse("{" + strings.Join(remainingMembers, ",") + "}")
}

// formatChatThinking returns the JSON members that contain Claude's thinking, in both LiteLLM's and OpenRouter's
// format.
func (c completion) formatChatThinking() string {
	if c.Thinking == "" || !c.prompt.bindsThinking && !strings.Contains(c.request.Model, "claude") {
		return ""
	}
	text, signature := quoteJSON(c.Thinking), c.prompt.signer.sign(c.Thinking)
	return fmt.Sprintf(`%q:[`+thinkingBlockFormat+`],%q:[{"type":"reasoning.text","text":%s,"signature":%q,"format":%q,"index":0}]`,
		thinkingBlocksKey, text, signature, reasoningDetailsKey, text, signature, claudeReasoningFormat)
}
