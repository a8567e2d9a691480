package usage

import (
	"math"

	"github.com/tidwall/gjson"

	"github.com/secateur/secateur/internal/wire"
)

// Report holds the data parsed from a 2xx response.
type Report struct {
	// Usage and ServerCleared are nil if the provider did not report them.
	Usage         *wire.Usage
	ServerCleared *wire.ServerCleared
	// IsRejected is set if an error preceded all output, so that nothing was cached.
	IsRejected bool
	// IsComplete is set if the response ended normally, so that its counts are final.
	IsComplete bool

	hasStarted bool
	// isCacheUnreported is set if Usage is valid only with IsComplete. In an incomplete response, cache reads would be
	// priced as uncached input.
	isCacheUnreported bool
}

// addDocument parses a non-streaming response or the data of one event, and reports whether it ends the stream.
func (r *Report) addDocument(document []byte) (isLast bool) {
	if string(document) == "[DONE]" {
		r.IsComplete = true
		return true
	}
	root := gjson.ParseBytes(document)
	switch root.Get("type").Str {
	case "ping", "response.created", "response.queued", "response.in_progress":
		return false
	case "error", "response.failed":
		r.IsRejected = !r.hasStarted
		return true
	case "message_stop":
		r.IsComplete = true
		return true
	case "message_start":
		r.addUsage(root.Get("message.usage"))
	case "message", "message_delta":
		r.addUsage(root.Get("usage"))
		r.addServerCleared(root.Get("context_management.applied_edits"))
	case "response.completed", "response.incomplete":
		r.addUsage(root.Get("response.usage"))
		r.IsComplete = true
		return true
	case "":
		if root.Get("error").IsObject() {
			r.IsRejected = !r.hasStarted
			return true
		}
		r.addUsage(root.Get("usage"))
		r.addConverseUsage(root.Get("usage"))
		r.addGeminiUsage(root)
	}
	r.hasStarted = true
	return false
}

// addUsage keeps the first prompt token count, because Anthropic's later counts sum the iterations of its server-side
// tools. If counts lists the iterations, the last message iteration supplies the prompt size.
func (r *Report) addUsage(counts gjson.Result) {
	if r.Usage == nil {
		r.setUsage(counts)
	}
	for _, iteration := range counts.Get("iterations").Array() {
		// Entries of other types count the separate request of a compaction or an advisor.
		if iteration.Get("type").Str == "message" {
			r.setUsage(iteration)
		}
	}
	// The output token count is cumulative.
	for _, name := range [...]string{"output_tokens", "completion_tokens"} {
		if outputTokens, found := parseCount(counts.Get(name)); found && r.Usage != nil {
			r.Usage.OutputTokens = outputTokens
		}
	}
}

func (r *Report) setUsage(counts gjson.Result) {
	if !counts.IsObject() {
		return
	}
	// Anthropic's input_tokens excludes cached tokens, and OpenAI's prompt_tokens and input_tokens include them.
	usage := wire.Usage{
		PromptTokens: max(sumCounts(counts, "prompt_tokens"),
			sumCounts(counts, "input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")),
		CacheReadTokens: max(sumCounts(counts, "cache_read_input_tokens"),
			sumCounts(counts, "prompt_tokens_details.cached_tokens"), sumCounts(counts, "input_tokens_details.cached_tokens")),
		CacheWriteTokens: max(sumCounts(counts, "cache_creation_input_tokens"),
			sumCounts(counts, "prompt_tokens_details.cache_write_tokens"), sumCounts(counts, "input_tokens_details.cache_write_tokens")),
	}
	// LiteLLM relays Anthropic's breakdown by TTL under the second path.
	for _, breakdownPath := range [...]string{"cache_creation", "prompt_tokens_details.cache_creation_token_details"} {
		if longWriteTokens, found := parseCount(counts.Get(breakdownPath + ".ephemeral_1h_input_tokens")); found {
			usage.LongWriteTokens = &longWriteTokens
		}
	}
	if usage.PromptTokens > 0 {
		r.Usage = &usage
	}
}

func (r *Report) addServerCleared(edits gjson.Result) {
	if !edits.IsArray() {
		return
	}
	var total wire.ServerCleared
	for _, edit := range edits.Array() {
		toolUseCount, hasUses := parseCount(edit.Get("cleared_tool_uses"))
		tokenCount, hasTokens := parseCount(edit.Get("cleared_input_tokens"))
		if hasUses && hasTokens && edit.Get("type").Str == wire.EditClearToolUses {
			total.ToolUses = min(total.ToolUses+toolUseCount, wire.MaxSafeInteger)
			total.InputTokens = min(total.InputTokens+tokenCount, wire.MaxSafeInteger)
		}
	}
	if total != (wire.ServerCleared{}) {
		r.ServerCleared = &total
	}
}

// parseCount returns value if it is an integer between 0 and the wire format's maximum.
func parseCount(value gjson.Result) (int64, bool) {
	if number := value.Num; value.Type == gjson.Number && number >= 0 && number <= wire.MaxSafeInteger && number == math.Trunc(number) {
		return int64(number), true
	}
	return 0, false
}

// sumCounts sums the valid counts at paths, and caps the total at the wire format's maximum.
func sumCounts(counts gjson.Result, paths ...string) (total int64) {
	for _, path := range paths {
		number, _ := parseCount(counts.Get(path))
		total += number
	}
	return min(total, wire.MaxSafeInteger)
}
