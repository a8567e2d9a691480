package fakeprovider

import (
	"fmt"
	"net/http"
)

// A contentBlock is one content block of an Anthropic message, both as complete JSON and as the start event and deltas
// of a stream.
type contentBlock struct {
	completeJSON string
	startJSON    string
	deltas       []string
}

func (c completion) renderMessages() chunkedResponse {
	blocks := c.buildContentBlocks()
	stopReason := `"end_turn"`
	if len(c.Calls) > 0 {
		stopReason = `"tool_use"`
	}
	if c.prompt.isCompactionRequest() {
		blocks, stopReason = []contentBlock{buildCompactionBlock(c.Text)}, `"compaction"`
	}
	if !c.request.IsStreaming {
		var content []string
		for _, block := range blocks {
			content = append(content, block.completeJSON)
		}
		return newJSONResponse(http.StatusOK, c.formatMessage(content, stopReason, "{"+c.formatTotalUsage()+"}", c.prompt.formatAppliedEdits()))
	}
	eventStream := newSSEResponse()
	startUsage, endUsageJSON := c.usage, fmt.Sprintf(`"output_tokens":%d`, c.usage.OutputTokens)
	startUsage.OutputTokens = 1
	if c.ServerStepCount > 0 {
		endUsageJSON = c.formatTotalUsage()
	}
	eventStream.appendEvent("message_start", `,"message":%s`, c.formatMessage(nil, "null", "{"+startUsage.formatAnthropicMembers()+"}", ""))
	eventStream.appendEvent("ping", "")
	for i, block := range blocks {
		eventStream.appendEvent("content_block_start", `,"index":%d,"content_block":%s`, i, block.startJSON)
		for _, delta := range block.deltas {
			eventStream.appendEvent("content_block_delta", `,"index":%d,"delta":%s`, i, delta)
		}
		eventStream.appendEvent("content_block_stop", `,"index":%d`, i)
	}
	eventStream.appendEvent("ping", "")
	eventStream.appendEvent("message_delta", `,"delta":{"stop_reason":%s,"stop_sequence":null},"usage":{%s}%s`,
		stopReason, endUsageJSON, c.prompt.formatAppliedEdits())
	eventStream.appendEvent("message_stop", "")
	return eventStream
}

func (c completion) buildContentBlocks() []contentBlock {
	buildDeltas := func(deltaType, fieldName, text string) (deltas []string) {
		for _, fragment := range splitDeltas(text) {
			deltas = append(deltas, fmt.Sprintf(`{"type":%q,%q:%s}`, deltaType, fieldName, fragment))
		}
		return deltas
	}
	var blocks []contentBlock
	if c.Thinking != "" {
		signature := c.prompt.signer.sign(c.Thinking)
		blocks = append(blocks, contentBlock{
			fmt.Sprintf(thinkingBlockFormat, quoteJSON(c.Thinking), signature), fmt.Sprintf(thinkingBlockFormat, `""`, ""),
			append(buildDeltas("thinking_delta", "thinking", c.Thinking), fmt.Sprintf(`{"type":"signature_delta","signature":%q}`, signature)),
		})
	}
	if c.Text != "" {
		const textBlockFormat = `{"type":"text","text":%s}`
		blocks = append(blocks, contentBlock{
			fmt.Sprintf(textBlockFormat, quoteJSON(c.Text)), fmt.Sprintf(textBlockFormat, `""`), buildDeltas("text_delta", "text", c.Text),
		})
	}
	for _, call := range c.Calls {
		blockPrefix := fmt.Sprintf(`{"type":"tool_use","id":%s,"name":%s,"input":`, quoteJSON(call.ID), quoteJSON(call.Name))
		blocks = append(blocks, contentBlock{
			blockPrefix + call.Input + "}", blockPrefix + "{}}", buildDeltas("input_json_delta", "partial_json", call.Input),
		})
	}
	return blocks
}

func (c completion) formatMessage(content []string, stopReason, usage, appliedEdits string) string {
	return fmt.Sprintf(`{"id":"msg_%s","type":"message","role":"assistant","model":%s,"content":%s,`+
		`"stop_reason":%s,"stop_sequence":null,"usage":%s%s%s}`,
		c.id, quoteJSON(c.request.Model), formatArray(content), stopReason, usage, c.prompt.formatTransformations(), appliedEdits)
}

func (p *prompt) formatTransformations() string {
	if !p.hasBindingBeta {
		return ""
	}
	var entries []string
	for _, path := range p.droppedPaths {
		entries = append(entries, fmt.Sprintf(`{"type":"thinking_dropped","path":%q,"reason":"prefix_binding_mismatch"}`, path))
	}
	return `,"input_transformations":` + formatArray(entries)
}

func (p *prompt) formatAppliedEdits() string {
	if !p.hasContextManagement {
		return ""
	}
	edit := ""
	if p.clearedUseCount > 0 {
		edit = fmt.Sprintf(`{"type":%q,"cleared_tool_uses":%d,"cleared_input_tokens":%d}`, clearToolUsesEdit, p.clearedUseCount, p.clearedTokens)
	}
	return `,"context_management":{"applied_edits":[` + edit + `]}`
}

func formatTokenCount(parsedPrompt *prompt) string {
	if !parsedPrompt.hasContextManagement {
		return fmt.Sprintf(`{"input_tokens":%d}`, parsedPrompt.countTokens())
	}
	return fmt.Sprintf(`{"input_tokens":%d,"context_management":{"original_input_tokens":%d}}`, parsedPrompt.countTokens(), parsedPrompt.countTokens()+parsedPrompt.clearedTokens)
}
