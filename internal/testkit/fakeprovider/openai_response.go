package fakeprovider

import (
	"fmt"
	"net/http"
)

// formatOpenAIUsage returns a usage object. The key prefixes are "prompt" and "completion" for Chat, and "input" and
// "output" for Responses.
func (c completion) formatOpenAIUsage(inputPrefix, outputPrefix string) string {
	usage := c.usage
	return fmt.Sprintf(`{"%s_tokens":%d,"%s_tokens_details":{"cached_tokens":%d,"cache_write_tokens":%d},`+
		`"%s_tokens":%d,"%s_tokens_details":{"reasoning_tokens":%d},"total_tokens":%d}`,
		inputPrefix, usage.PromptTokens(), inputPrefix, usage.CacheReadTokens, usage.CacheWriteTokens(), outputPrefix, usage.OutputTokens, outputPrefix, CountTextTokens(c.Thinking), usage.PromptTokens()+usage.OutputTokens)
}

func (c completion) renderChat() chunkedResponse {
	commonMembers := fmt.Sprintf(`"id":"chatcmpl-%s","created":%d,"model":%s`, c.id, c.createdUnix, quoteJSON(c.request.Model))
	usage := c.formatOpenAIUsage("prompt", "completion")
	finishReason := `"stop"`
	if len(c.Calls) > 0 {
		finishReason = `"tool_calls"`
	}
	if !c.request.IsStreaming {
		return newJSONResponse(http.StatusOK, fmt.Sprintf(
			`{%s,"object":"chat.completion","choices":[{"index":0,"message":%s,"finish_reason":%s}],"usage":%s}`,
			commonMembers, c.formatChatMessage(), finishReason, usage))
	}
	eventStream := newSSEResponse()
	commonMembers += `,"object":"chat.completion.chunk"`
	emitChunk := func(finishReason, deltaFormat string, args ...any) {
		eventStream.appendChunk(`data: {%s,"choices":[{"index":0,"delta":{%s},"finish_reason":%s}]}`, commonMembers, fmt.Sprintf(deltaFormat, args...), finishReason)
	}
	emitChunk("null", `"role":"assistant","content":""`)
	eventStream.appendChunk(": ping")
	if thinking := c.formatChatThinking(); thinking != "" {
		emitChunk("null", "%s", thinking)
	}
	for _, fragment := range splitDeltas(c.Text) {
		emitChunk("null", `"content":%s`, fragment)
	}
	for i, call := range c.Calls {
		emitChunk("null", `"tool_calls":[{"index":%d,%s}]`, i, formatChatCall(call, ""))
		for _, fragment := range splitDeltas(call.Input) {
			emitChunk("null", `"tool_calls":[{"index":%d,"function":{"arguments":%s}}]`, i, fragment)
		}
	}
	emitChunk(finishReason, "")
	// As in OpenAI's API, a stream reports usage only if stream_options.include_usage is set.
	if c.prompt.body.Get("stream_options.include_usage").Bool() {
		eventStream.appendChunk(`data: {%s,"choices":[],"usage":%s}`, commonMembers, usage)
	}
	eventStream.appendChunk("data: [DONE]")
	return eventStream
}

func (c completion) formatChatMessage() string {
	content := "null"
	if c.Text != "" {
		content = quoteJSON(c.Text)
	}
	message := `{"role":"assistant","refusal":null,"content":` + content
	if thinking := c.formatChatThinking(); thinking != "" {
		message += "," + thinking
	}
	var calls []string
	for _, call := range c.Calls {
		calls = append(calls, "{"+formatChatCall(call, call.Input)+"}")
	}
	if len(calls) > 0 {
		message += `,"tool_calls":` + formatArray(calls)
	}
	return message + "}"
}

func formatChatCall(call Call, arguments string) string {
	return fmt.Sprintf(`"id":%s,"type":"function","function":{"name":%s,"arguments":%s}`,
		quoteJSON(call.ID), quoteJSON(call.Name), quoteJSON(arguments))
}

// An outputItem is one output item of the Responses API, both as complete JSON and as the start and subsequent events
// of a stream.
type outputItem struct {
	id           string
	completeJSON string
	startJSON    string
	events       []itemEvent
}

type itemEvent struct{ name, members string }

func (c completion) renderResponses() chunkedResponse {
	items := c.buildOutputItems()
	var output []string
	for _, item := range items {
		output = append(output, item.completeJSON)
	}
	commonMembers := fmt.Sprintf(`"id":"resp_%s","object":"response","created_at":%d,"model":%s,"error":null`,
		c.id, c.createdUnix, quoteJSON(c.request.Model))
	completedJSON := fmt.Sprintf(`{%s,"status":"completed","output":%s,"usage":%s}`, commonMembers, formatArray(output), c.formatOpenAIUsage("input", "output"))
	if !c.request.IsStreaming {
		return newJSONResponse(http.StatusOK, completedJSON)
	}
	eventStream, sequence := newSSEResponse(), 0
	emitEvent := func(eventName, membersFormat string, args ...any) {
		eventStream.appendEvent("response."+eventName, `,"sequence_number":%d,%s`, sequence, fmt.Sprintf(membersFormat, args...))
		sequence++
	}
	emitEvent("created", `"response":{%s,"status":"in_progress","output":[],"usage":null}`, commonMembers)
	eventStream.appendChunk(": ping")
	for i, item := range items {
		emitEvent("output_item.added", `"output_index":%d,"item":%s`, i, item.startJSON)
		for _, event := range item.events {
			emitEvent(event.name, `"output_index":%d,"item_id":%q,%s`, i, item.id, event.members)
		}
		emitEvent("output_item.done", `"output_index":%d,"item":%s`, i, item.completeJSON)
	}
	emitEvent("completed", `"response":%s`, completedJSON)
	return eventStream
}

func (c completion) buildOutputItems() []outputItem {
	var items []outputItem
	if c.Thinking != "" {
		const itemFormat = `{"type":"reasoning","id":%q,"summary":[%s],"encrypted_content":%q}`
		id, encryptedContent := "rs_"+c.id, computeDigest(c.Thinking)
		summary := `{"type":"summary_text","text":` + quoteJSON(c.Thinking) + "}"
		items = append(items, outputItem{id: id, completeJSON: fmt.Sprintf(itemFormat, id, summary, encryptedContent), startJSON: fmt.Sprintf(itemFormat, id, "", encryptedContent)})
	}
	if c.Text != "" {
		items = append(items, buildTextItem("msg_"+c.id, c.Text))
	}
	for i, call := range c.Calls {
		items = append(items, buildCallItem(fmt.Sprintf("fc_%sn%d", c.id, i), call))
	}
	return items
}

func buildTextItem(id, text string) outputItem {
	const itemFormat = `{"type":"message","id":%q,"role":"assistant","status":%q,"content":[%s]}`
	formatPart := func(text string) string {
		return `{"type":"output_text","annotations":[],"text":` + quoteJSON(text) + "}"
	}
	events := []itemEvent{{"content_part.added", `"content_index":0,"part":` + formatPart("")}}
	for _, fragment := range splitDeltas(text) {
		events = append(events, itemEvent{"output_text.delta", `"content_index":0,"delta":` + fragment})
	}
	events = append(events,
		itemEvent{"output_text.done", `"content_index":0,"text":` + quoteJSON(text)},
		itemEvent{"content_part.done", `"content_index":0,"part":` + formatPart(text)})
	return outputItem{id, fmt.Sprintf(itemFormat, id, "completed", formatPart(text)), fmt.Sprintf(itemFormat, id, "in_progress", ""), events}
}

func buildCallItem(id string, call Call) outputItem {
	itemType, inputKey, namespace := "function_call", "arguments", ""
	if call.IsCustom {
		itemType, inputKey = "custom_tool_call", "input"
	}
	if call.Namespace != "" {
		namespace = `,"namespace":` + quoteJSON(call.Namespace)
	}
	formatItem := func(status, input string) string {
		return fmt.Sprintf(`{"type":%q,"id":%q,"status":%q,"call_id":%s,"name":%s%s,%q:%s}`,
			itemType, id, status, quoteJSON(call.ID), quoteJSON(call.Name), namespace, inputKey, quoteJSON(input))
	}
	var events []itemEvent
	for _, fragment := range splitDeltas(call.Input) {
		events = append(events, itemEvent{itemType + "_" + inputKey + ".delta", `"delta":` + fragment})
	}
	events = append(events, itemEvent{itemType + "_" + inputKey + ".done", quoteJSON(inputKey) + ":" + quoteJSON(call.Input)})
	return outputItem{id, formatItem("completed", call.Input), formatItem("in_progress", ""), events}
}
