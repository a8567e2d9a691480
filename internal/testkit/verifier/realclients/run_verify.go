package main

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/secateur/secateur/internal/testkit/fakeprovider"
)

// breakpointPattern matches a cache breakpoint, which pi sets on its last tool. Secateur may choose the breakpoint's
// TTL, which is not part of the cached or bound content.
var breakpointPattern = regexp.MustCompile(`,"cache_control":\{[^{}]*\}`)

func (s *runSession) verifyExchanges(exchanges []fakeprovider.Exchange) (summary string, problems []string) {
	requireCondition := func(condition bool, problem string) {
		if !condition {
			problems = append(problems, problem)
		}
	}
	var requestCount, rejectedCount, droppedThinkingCount, prunedCount int
	var toolSets, results []string
	var firstLog string
	var mentionsRecall bool
	for _, exchange := range exchanges {
		if !exchange.HasTools {
			continue
		}
		if requestCount++; exchange.Rejection != "" {
			rejectedCount++
			continue
		}
		body := gjson.ParseBytes(exchange.Body)
		toolSets = append(toolSets, breakpointPattern.ReplaceAllString(body.Get("tools").Raw, "")+body.Get(`input.#(type=="additional_tools")#.tools`).Raw)
		if results = extractToolResults(body); len(results) > 0 {
			if firstLog = cmp.Or(firstLog, results[0]); exchange.ClearedResultCount > 0 || len(results[0]) < len(firstLog)/2 {
				prunedCount++
			}
		}
		mentionsRecall = strings.Contains(body.Get("messages").Raw, "mcp__secateur__recall")
		droppedThinkingCount += min(exchange.DroppedThinkingCount, 1)
	}
	toolSets = slices.Compact(toolSets)
	requireCondition(strings.Count(firstLog, "log 0: ") == strings.Count(buildLogText(0), "log 0: "), "the first tool result does not contain the entire first log")
	requireCondition(len(results) > 6, fmt.Sprintf("the last request has %d tool results, expected more than the first turn's 6", len(results)))
	if s.newMCPCall != nil {
		requireCondition(slices.ContainsFunc(results, func(result string) bool { return strings.Contains(result, userMCPGreeting) }), "no tool result contains the greeting of the user's MCP server")
	}
	if s.startsWithoutProxy {
		requireCondition(rejectedCount <= 1, fmt.Sprintf("rejected request count = %d, expected at most the first request under secateur run", rejectedCount))
		// On the cloud providers, Claude Code keeps the session's tool list and announces a new tool in a message.
		requireCondition(len(toolSets) == 2 || len(toolSets) == 1 && mentionsRecall, fmt.Sprintf("tool set count = %d, expected 2, or 1 with recall announced in a message", len(toolSets)))
	} else {
		requireCondition(rejectedCount == 0, fmt.Sprintf("rejected request count = %d, expected 0", rejectedCount))
		requireCondition(droppedThinkingCount == 0, fmt.Sprintf("dropped thinking count = %d, expected 0", droppedThinkingCount))
		requireCondition(len(toolSets) == 1, fmt.Sprintf("tool set count = %d, expected 1", len(toolSets)))
		requireCondition(prunedCount > 0, "pruned request count = 0, expected at least 1")
		if s.newMCPCall != nil && len(results) > 0 {
			lastResult := results[len(results)-1]
			requireCondition(strings.Contains(lastResult, firstLog), fmt.Sprintf("recall returned %.300q, expected the first log", lastResult))
		}
	}
	return fmt.Sprintf("%d requests, %d pruned, %d rejected, %d dropped thinking, %d sets of tools", requestCount, prunedCount, rejectedCount, droppedThinkingCount, len(toolSets)), problems
}

// extractToolResults returns the text of each tool result in a Messages, Responses or Gemini request.
func extractToolResults(body gjson.Result) (texts []string) {
	contents := body.Get("input.#.output").Array()
	for _, message := range body.Get("messages").Array() {
		contents = append(contents, message.Get(`content.#(type=="tool_result")#.content`).Array()...)
	}
	for _, content := range body.Get("contents").Array() {
		contents = append(contents, content.Get("parts.#.functionResponse.response.output").Array()...)
	}
	for _, content := range contents {
		// Array wraps a string in a one-element list.
		var parts []string
		for _, part := range content.Array() {
			parts = append(parts, cmp.Or(part.Str, part.Get("text").Str))
		}
		texts = append(texts, strings.Join(parts, "\n"))
	}
	return texts
}
