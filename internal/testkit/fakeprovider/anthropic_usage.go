package fakeprovider

import (
	"fmt"
	"slices"
)

// formatAnthropicMembers returns the JSON members of an Anthropic usage object, without braces.
func (u Usage) formatAnthropicMembers() string {
	return fmt.Sprintf(`"input_tokens":%d,"cache_creation_input_tokens":%d,"cache_read_input_tokens":%d,`+
		`"cache_creation":{"ephemeral_5m_input_tokens":%d,"ephemeral_1h_input_tokens":%d},"output_tokens":%d`,
		u.UncachedTokens, u.CacheWriteTokens(), u.CacheReadTokens, u.ShortWriteTokens, u.LongWriteTokens, u.OutputTokens)
}

// listServerStepUsages returns the usage of each iteration after the first. Each iteration has the same prompt, and
// reads from the cache all tokens that the first iteration read or wrote.
func (c completion) listServerStepUsages() []Usage {
	if c.prompt.api != Messages {
		return nil
	}
	return slices.Repeat([]Usage{{UncachedTokens: c.usage.UncachedTokens, CacheReadTokens: c.usage.CacheReadTokens + c.usage.CacheWriteTokens()}}, c.ServerStepCount)
}

func (c completion) computeServerStepsCost() (cost float64) {
	for _, stepUsage := range c.listServerStepUsages() {
		cost += stepUsage.computeCost(write1hPrice)
	}
	return cost
}

// formatTotalUsage returns the JSON members of the usage, summed over all iterations.
func (c completion) formatTotalUsage() string {
	if c.ServerStepCount == 0 {
		return c.usage.formatAnthropicMembers()
	}
	formatIteration := func(usage Usage) string {
		return fmt.Sprintf(`{"type":"message","model":%s,%s}`, quoteJSON(c.request.Model), usage.formatAnthropicMembers())
	}
	totalUsage, iterations := c.usage, []string{formatIteration(c.usage)}
	for _, stepUsage := range c.listServerStepUsages() {
		totalUsage.UncachedTokens += stepUsage.UncachedTokens
		totalUsage.CacheReadTokens += stepUsage.CacheReadTokens
		iterations = append(iterations, formatIteration(stepUsage))
	}
	return totalUsage.formatAnthropicMembers() + `,"iterations":` + formatArray(iterations)
}
