package fakeprovider

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
)

var converseRequestKeys = []string{
	"messages", "system", "inferenceConfig", "toolConfig", "guardrailConfig", "additionalModelRequestFields",
	"additionalModelResponseFieldPaths", "promptVariables", "requestMetadata", "performanceConfig", "serviceTier", "outputConfig",
}

// blockTypesByListKind lists the block types that each kind of Converse list allows.
var blockTypesByListKind = map[string][]string{
	"system":  {"text", "cachePoint"},
	"tools":   {"toolSpec", "cachePoint"},
	"message": {"text", "image", "document", "toolUse", "toolResult", "reasoningContent", "cachePoint"},
	"result":  {"text", "json", "image", "document", "video", "searchResult"},
}

// A converseConverter converts Converse blocks to Messages blocks, and records the first validation error.
type converseConverter struct{ rejection *requestError }

// convertConverseBody returns the JSON members of the Messages request that is equivalent to body.
func convertConverseBody(body gjson.Result) ([]string, *requestError) {
	if unknownMembers := listMembersExcept(body, converseRequestKeys...); unknownMembers != nil {
		return nil, newBadRequestError("Malformed input request: extraneous key %.40s", unknownMembers[0])
	}
	var converter converseConverter
	var messages []string
	for i, message := range body.Get("messages").Array() {
		content := converter.convertBlocks(fmt.Sprintf("messages.%d.content", i), "message", message.Get("content"))
		messages = append(messages, fmt.Sprintf(`{"role":%s,"content":%s}`, quoteJSON(message.Get("role").Str), content))
	}
	members := append(listMembersExcept(body.Get("additionalModelRequestFields"), "anthropic_beta"), `"messages":`+formatArray(messages),
		`"system":`+converter.convertBlocks("system", "system", body.Get("system")), `"tools":`+converter.convertBlocks("toolConfig.tools", "tools", body.Get("toolConfig.tools")))
	return members, converter.rejection
}

func (c *converseConverter) convertBlocks(path, listKind string, values gjson.Result) string {
	if values.Exists() && !values.IsArray() {
		c.rejection = cmp.Or(c.rejection, newBadRequestError("%s: must be a list of blocks", path))
	}
	var blocks []string
	for i, value := range values.Array() {
		blockPath, keys := fmt.Sprintf("%s.%d", path, i), value.Get("@keys").Array()
		if len(keys) != 1 || !slices.Contains(blockTypesByListKind[listKind], keys[0].Str) {
			c.rejection = cmp.Or(c.rejection, newBadRequestError("%s: must set exactly one of %v", blockPath, blockTypesByListKind[listKind]))
			continue
		}
		blockType, lastIndex := keys[0].Str, len(blocks)-1
		switch blockValue := value.Get(blockType); {
		case blockType != "cachePoint":
			blocks = append(blocks, c.convertBlock(blockPath, blockType, blockValue))
		case lastIndex < 0, blockValue.Get("type").Str != "default", gjson.Get(blocks[lastIndex], "cache_control").Exists():
			c.rejection = cmp.Or(c.rejection, newBadRequestError("%s: a cachePoint has the type default, and follows a block", blockPath))
		default:
			breakpoint := formatObject(append(listMembersExcept(blockValue, "type"), `"type":"ephemeral"`))
			blocks[lastIndex] = strings.TrimSuffix(blocks[lastIndex], "}") + `,"cache_control":` + breakpoint + "}"
		}
	}
	return formatArray(blocks)
}

func (c *converseConverter) convertBlock(path, blockType string, value gjson.Result) string {
	quoteMember := func(memberPath string) string { return quoteJSON(value.Get(memberPath).Str) }
	switch blockType {
	case "text":
		return `{"type":"text","text":` + quoteJSON(value.Str) + "}"
	case "json":
		return `{"type":"text","text":` + quoteJSON(canonicalizeJSON(value, false)) + "}"
	case "toolSpec":
		return value.Raw
	case "toolUse":
		return fmt.Sprintf(`{"type":"tool_use","id":%s,"name":%s,"input":%s}`, quoteMember("toolUseId"), quoteMember("name"), cmp.Or(value.Get("input").Raw, "{}"))
	case "toolResult":
		return fmt.Sprintf(`{"type":"tool_result","tool_use_id":%s,"is_error":%t,"content":%s}`,
			quoteMember("toolUseId"), value.Get("status").Str == "error", c.convertBlocks(path+".toolResult.content", "result", value.Get("content")))
	case "reasoningContent":
		return fmt.Sprintf(thinkingBlockFormat, quoteMember("reasoningText.text"), value.Get("reasoningText.signature").Str)
	}
	return fmt.Sprintf(`{"type":%q,"source":%s}`, blockType, value.Raw)
}

func (c completion) renderConverse() chunkedResponse {
	eventStream, stopReason := newAWSEventStream(), "end_turn"
	eventStream.appendAWSFrame("messageStart", `{"role":"assistant"}`)
	var content []string
	emitDeltas := func(format string, fragments ...string) {
		for _, fragment := range fragments {
			eventStream.appendAWSFrame("contentBlockDelta", `{"contentBlockIndex":%d,"delta":`+format+`}`, len(content), fragment)
		}
	}
	finishBlock := func(format string, args ...any) {
		eventStream.appendAWSFrame("contentBlockStop", `{"contentBlockIndex":%d}`, len(content))
		content = append(content, fmt.Sprintf(format, args...))
	}
	if c.Thinking != "" {
		signature := quoteJSON(c.prompt.signer.sign(c.Thinking))
		emitDeltas(`{"reasoningContent":{"text":%s}}`, splitDeltas(c.Thinking)...)
		emitDeltas(`{"reasoningContent":{"signature":%s}}`, signature)
		finishBlock(`{"reasoningContent":{"reasoningText":{"text":%s,"signature":%s}}}`, quoteJSON(c.Thinking), signature)
	}
	if c.Text != "" {
		emitDeltas(`{"text":%s}`, splitDeltas(c.Text)...)
		finishBlock(`{"text":%s}`, quoteJSON(c.Text))
	}
	for _, call := range c.Calls {
		toolUseMembers := fmt.Sprintf(`"toolUseId":%s,"name":%s`, quoteJSON(call.ID), quoteJSON(call.Name))
		eventStream.appendAWSFrame("contentBlockStart", `{"contentBlockIndex":%d,"start":{"toolUse":{%s}}}`, len(content), toolUseMembers)
		emitDeltas(`{"toolUse":{"input":%s}}`, splitDeltas(call.Input)...)
		finishBlock(`{"toolUse":{%s,"input":%s}}`, toolUseMembers, call.Input)
		stopReason = "tool_use"
	}
	usage := c.usage
	metadata := fmt.Sprintf(`"usage":{"inputTokens":%d,"outputTokens":%d,"totalTokens":%d,"cacheReadInputTokens":%d,"cacheWriteInputTokens":%d,`+
		`"cacheDetails":[{"ttl":"1h","inputTokens":%d},{"ttl":"5m","inputTokens":%d}]},"metrics":{"latencyMs":1}`,
		usage.UncachedTokens, usage.OutputTokens, usage.PromptTokens()+usage.OutputTokens, usage.CacheReadTokens, usage.CacheWriteTokens(), usage.LongWriteTokens, usage.ShortWriteTokens)
	if !c.request.IsStreaming {
		return newJSONResponse(http.StatusOK, fmt.Sprintf(`{"output":{"message":{"role":"assistant","content":%s}},"stopReason":%q,%s}`, formatArray(content), stopReason, metadata))
	}
	eventStream.appendAWSFrame("messageStop", `{"stopReason":%q}`, stopReason)
	eventStream.appendAWSFrame("metadata", "{%s}", metadata)
	return eventStream
}
