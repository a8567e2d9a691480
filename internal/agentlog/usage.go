package agentlog

import "github.com/tidwall/gjson"

// buildExclusiveUsage builds a Usage from counts whose input excludes cached tokens.
func buildExclusiveUsage(uncachedTokens, cacheReadTokens, cacheWriteTokens, outputTokens int) Usage {
	return Usage{PromptTokens: uncachedTokens + cacheReadTokens + cacheWriteTokens, CacheReadTokens: cacheReadTokens, CacheWriteTokens: cacheWriteTokens, OutputTokens: outputTokens}
}

// buildInclusiveUsage builds a Usage from counts whose prompt includes cached tokens.
func buildInclusiveUsage(promptTokens, cacheReadTokens, cacheWriteTokens, outputTokens int) Usage {
	cacheReadTokens = min(cacheReadTokens, promptTokens)
	return Usage{PromptTokens: promptTokens, CacheReadTokens: cacheReadTokens, CacheWriteTokens: min(cacheWriteTokens, promptTokens-cacheReadTokens), OutputTokens: outputTokens}
}

func parseAnthropicUsage(counts jsonObject) Usage {
	// With server-side tools, the top-level counts are sums over all iterations. The last message iteration has the
	// prompt size.
	outputTokens := parseTokenCount(counts["output_tokens"])
	for _, iteration := range listElements(counts["iterations"]) {
		if kind := iteration.Get("type"); iteration.Get("input_tokens").Exists() && (kind.Str == "message" || !kind.Exists()) {
			counts = iteration.Map()
		}
	}
	usage := buildExclusiveUsage(parseTokenCount(counts["input_tokens"]), parseTokenCount(counts["cache_read_input_tokens"]), parseTokenCount(counts["cache_creation_input_tokens"]), outputTokens)
	usage.CacheWrite1hTokens = min(parseTokenCount(counts["cache_creation"].Get("ephemeral_1h_input_tokens")), usage.CacheWriteTokens)
	return usage
}

// parseOpenAIUsage parses a usage object of Chat Completions, the Responses API or Codex.
func parseOpenAIUsage(counts jsonObject) Usage {
	parseDetailCount := func(name string, codexValue gjson.Result) int {
		return max(parseTokenCount(counts["prompt_tokens_details"].Get(name)), parseTokenCount(counts["input_tokens_details"].Get(name)), parseTokenCount(codexValue))
	}
	return buildInclusiveUsage(max(parseTokenCount(counts["prompt_tokens"]), parseTokenCount(counts["input_tokens"])),
		parseDetailCount("cached_tokens", counts["cached_input_tokens"]), parseDetailCount("cache_write_tokens", counts["cache_write_input_tokens"]),
		max(parseTokenCount(counts["completion_tokens"]), parseTokenCount(counts["output_tokens"])))
}

func parseGeminiUsage(counts jsonObject) Usage {
	return buildInclusiveUsage(parseTokenCount(counts["promptTokenCount"]), parseTokenCount(counts["cachedContentTokenCount"]), 0, parseTokenCount(counts["candidatesTokenCount"]))
}

func parseConverseUsage(counts jsonObject) Usage {
	return buildExclusiveUsage(parseTokenCount(counts["inputTokens"]), parseTokenCount(counts["cacheReadInputTokens"]), parseTokenCount(counts["cacheWriteInputTokens"]), parseTokenCount(counts["outputTokens"]))
}
