package simulate

import (
	"encoding/json/jsontext"
	"fmt"
	"slices"

	"github.com/secateur/secateur/internal/wire"
)

const (
	recallTool = "mcp__secateur__recall"
	// A recall call is model output of about recallCallTokens tokens. Output costs about outputPriceFactor times the
	// input price.
	recallCallTokens, outputPriceFactor = 100, 5
)

// recallTemplatesByFormat holds the format strings of a tool call message and its result message. The operands are the
// call ID, the tool name and the JSON-quoted result text.
var recallTemplatesByFormat = map[wire.Format][2]string{
	wire.FormatOpenClaw: {
		`{"role":"assistant","content":[{"type":"toolCall","id":%[1]q,"name":%[2]q,"arguments":{"id":%[1]q}}]}`,
		`{"role":"toolResult","toolCallId":%[1]q,"toolName":%[2]q,"content":[{"type":"text","text":%[3]s}]}`,
	},
	wire.FormatAnthropic: {
		`{"role":"assistant","content":[{"type":"tool_use","id":%[1]q,"name":%[2]q,"input":{"id":%[1]q}}]}`,
		`{"role":"user","content":[{"type":"tool_result","tool_use_id":%[1]q,"content":%[3]s}]}`,
	},
	wire.FormatOpenAIChat: {
		`{"role":"assistant","tool_calls":[{"type":"function","id":%[1]q,"function":{"name":%[2]q,"arguments":"{\"id\":\"%[1]s\"}"}}]}`,
		`{"role":"tool","tool_call_id":%[1]q,"content":%[3]s}`,
	},
	wire.FormatOpenAIResponses: {
		`{"type":"function_call","call_id":%[1]q,"name":%[2]q,"arguments":"{\"id\":\"%[1]s\"}"}`,
		`{"type":"function_call_output","call_id":%[1]q,"output":%[3]s}`,
	},
	wire.FormatBedrockConverse: {
		`{"role":"assistant","content":[{"toolUse":{"toolUseId":%[1]q,"name":%[2]q,"input":{"id":%[1]q}}}]}`,
		`{"role":"user","content":[{"toolResult":{"toolUseId":%[1]q,"content":[{"text":%[3]s}]}}]}`,
	},
	wire.FormatGemini: {
		`{"role":"model","parts":[{"functionCall":{"id":%[1]q,"name":%[2]q,"args":{"id":%[1]q}}}]}`,
		`{"role":"user","parts":[{"functionResponse":{"id":%[1]q,"name":%[2]q,"response":{"output":%[3]s}}}]}`,
	},
}

// findMissingResults returns the tool results that the agent must recall before it can produce the recorded reply.
func (r *replay) findMissingResults(requestPrompt *prompt) (missingResults []*toolResult) {
	for _, dependency := range requestPrompt.dependencies {
		// A dependency is satisfied if source is already being recalled, if the token is visible in source, or if the
		// token is visible in a recalled copy of source.
		isVisible := func(source *toolResult) bool {
			return slices.Contains(missingResults, source) || requestPrompt.view.isTokenVisible(r.historyByMessage[source.message].length-1, source.ordinal, dependency.token) ||
				slices.ContainsFunc(r.recallsByResult[source], func(prefix *history) bool {
					return requestPrompt.history.hasPrefix(prefix) && requestPrompt.view.isTokenVisible(prefix.length-1, 0, dependency.token)
				})
		}
		if !slices.ContainsFunc(dependency.sourceResults, isVisible) {
			missingResults = append(missingResults, dependency.sourceResults[len(dependency.sourceResults)-1])
		}
	}
	return missingResults
}

// appendRecall appends to prefix a recall tool call and a copy of originalResult. The pipeline treats both as ordinary
// messages.
func (r *replay) appendRecall(prefix *history, originalResult *toolResult) (*history, error) {
	text, _ := jsontext.AppendQuote(nil, originalResult.extractText()) // invalid UTF-8 is replaced with U+FFFD
	id := fmt.Sprintf("recall_%d", prefix.len())
	for _, template := range recallTemplatesByFormat[r.session.format] {
		recallMessage, err := r.session.parser.parseMessage(fmt.Appendf(nil, template, id, recallTool, text))
		if err != nil {
			return nil, err
		}
		if recallMessage.size = prefix.value.size; recallMessage.isFromModel() {
			recallMessage.weight = recallCallTokens * charsPerToken
		}
		prefix = appendHistory(prefix, recallMessage)
		prefix.value.recalledWeight += recallMessage.weight
	}
	r.recallsByResult[originalResult] = appendBounded(r.recallsByResult[originalResult], prefix)
	return prefix, nil
}
