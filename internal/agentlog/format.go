package agentlog

import (
	"slices"

	"github.com/tidwall/gjson"
)

// detectMessageFormat returns the wire format to which the structure of message is unique, or "" if the structure is
// ambiguous.
func detectMessageFormat(message jsonObject) string {
	switch {
	case message["role"].Str == "toolResult" || message["stopReason"].Exists():
		return formatOpenClaw
	case hasGeminiParts(message):
		return formatGemini
	case isOneOf(message["role"], "tool", "function") || message["tool_calls"].IsArray():
		return formatChat
	case !message["role"].Exists():
		return formatResponses
	}
	for _, block := range listElements(message["content"]) {
		switch block.Get("type").Str {
		case "toolCall":
			return formatOpenClaw
		case "tool_use", "tool_result":
			return formatAnthropic
		case "input_text", "output_text", "input_image":
			return formatResponses
		case "":
			if block.Get("toolUse").Exists() || block.Get("toolResult").Exists() {
				return formatConverse
			}
		}
	}
	return ""
}

// hasGeminiParts reports whether message has Gemini parts. Chat UIs also use a "parts" array, but their parts have a
// "type".
func hasGeminiParts(message jsonObject) bool {
	return message["parts"].IsArray() && !message["parts"].Get("0.type").Exists()
}

// reconcileFormat sets Format from the first message whose format is unambiguous. Messages take precedence over the
// log's envelope, because other agents copy envelope formats.
func (b *sessionBuilder) reconcileFormat() {
	for _, request := range b.Requests {
		for _, message := range slices.Concat(request.NewMessages, request.Reply) {
			fields := gjson.ParseBytes(message).Map()
			messageFormat := detectMessageFormat(fields)
			if messageFormat == "" || !fields["role"].Exists() && b.Format != formatResponses {
				continue
			}
			if messageFormat != b.Format {
				b.addNote("another agent's log uses the envelope format of " + b.Source + ": messages were parsed as " + messageFormat)
			}
			b.Format = messageFormat
			return
		}
	}
}
