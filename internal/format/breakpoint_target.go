package format

import (
	"bytes"
	"slices"

	"github.com/secateur/secateur/internal/jsonspan"
)

// This file implements Spec.findBreakpointTarget for the Anthropic and OpenAI formats.

func findAnthropicBreakpointTarget(message []byte) ([]byte, int) {
	root := jsonspan.ParseRoot(message)
	if root.Get("clear_at").Is("next_user_message") { // a single-turn system message is never cached
		return message, -1
	}
	return message, findLastEligibleBlock(root.Get("content"), "text", "image", "document", "search_result", "tool_use", "tool_result")
}

func findChatBreakpointTarget(message []byte) ([]byte, int) {
	return findOpenAIBreakpointTarget(message, "content", "text", "image_url", "input_audio", "file")
}

func findResponsesBreakpointTarget(item []byte) ([]byte, int) {
	contentKey := "content"
	switch jsonspan.ParseRoot(item).Get("type").Text() {
	case "", "message":
	case "function_call_output", "custom_tool_call_output":
		contentKey = "output"
	default:
		return item, -1
	}
	return findOpenAIBreakpointTarget(item, contentKey, "input_text", "input_image", "input_file")
}

// findOpenAIBreakpointTarget converts string content to one part of type blockTypes[0], because only a part can carry a
// breakpoint.
func findOpenAIBreakpointTarget(message []byte, contentKey string, blockTypes ...string) ([]byte, int) {
	root := jsonspan.ParseRoot(message)
	switch content := root.Get(contentKey); {
	case root.Get("role").Is("assistant"), root.Get("role").Is("function"):
		return message, -1
	case content.Kind() == jsonspan.String && !isBlank(content):
		return slices.Concat(message[:content.From], []byte(`[{"type":"`+blockTypes[0]+`","text":`), content.Raw(), []byte("}]"), message[content.To:]), 0
	default:
		return message, findLastEligibleBlock(content, blockTypes...)
	}
}

func findLastEligibleBlock(blocks jsonspan.Value, blockTypes ...string) int {
	lastIndex, i := -1, 0
	for block := range blocks.Elements() {
		if text := block.Get("text"); slices.Contains(blockTypes, block.Get("type").Text()) && (text.Kind() == jsonspan.Absent || !isBlank(text)) {
			lastIndex = i
		}
		i++
	}
	return lastIndex
}

func isBlank(text jsonspan.Value) bool { return len(bytes.TrimSpace(text.Bytes())) == 0 }
