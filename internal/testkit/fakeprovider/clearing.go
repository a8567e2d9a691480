package fakeprovider

import (
	"cmp"
	"slices"

	"github.com/tidwall/gjson"
)

const (
	contextBeta        = "context-management-2025-06-27"
	clearToolUsesEdit  = "clear_tool_uses_20250919"
	clearThinkingEdit  = "clear_thinking_20251015"
	autoCompactEdit    = "compact_20260112"
	clearedPlaceholder = "[cleared]"
)

// applyContextManagement applies context_management to the request, with no state from earlier requests. It accepts
// clear_thinking, clear_tool_inputs and compact, but does not implement them.
func (p *prompt) applyContextManagement(betas []string) *requestError {
	contextManagement := p.body.Get("context_management")
	if contextManagement.Type == gjson.Null {
		return nil
	}
	if !slices.Contains(betas, contextBeta) {
		return newBadRequestError("context_management: requires the beta %s", contextBeta)
	}
	if p.isCompactionRequest() {
		return newBadRequestError("compaction: cannot be combined with context_management")
	}
	p.hasContextManagement = true
	for i, edit := range contextManagement.Get("edits").Array() {
		switch editType := edit.Get("type").Str; {
		case editType == clearToolUsesEdit:
			if rejection := p.clearResults(edit); rejection != nil {
				return rejection
			}
		case editType == autoCompactEdit:
		case editType != clearThinkingEdit:
			return newBadRequestError("context_management.edits.%d: unknown type %q", i, editType)
		case i > 0:
			return newBadRequestError("context_management.edits.%d: %s must be listed first", i, editType)
		}
	}
	return nil
}

// clearResults applies one clear_tool_uses edit. If the trigger is exceeded and at least clear_at_least tokens are
// saved, it replaces each tool result with clearedPlaceholder, except for the last keep results and those of
// exclude_tools.
func (p *prompt) clearResults(edit gjson.Result) *requestError {
	triggerThreshold, triggerErr := parseQuantity(edit, "trigger", 100_000, "input_tokens", "tool_uses")
	keepCount, keepErr := parseQuantity(edit, "keep", 3, "tool_uses")
	minClearTokens, minClearErr := parseQuantity(edit, "clear_at_least", 0, "input_tokens")
	if rejection := cmp.Or(triggerErr, keepErr, minClearErr); rejection != nil {
		return rejection
	}
	var resultBlocks []*promptBlock
	for i, block := range p.blocks {
		if block.kind == "tool_result" {
			resultBlocks = append(resultBlocks, &p.blocks[i])
		}
	}
	triggerValue := p.countTokens()
	if edit.Get("trigger.type").Str == "tool_uses" {
		triggerValue = len(resultBlocks)
	}
	excludedTools := edit.Get("exclude_tools").Array()
	isExcluded := func(resultBlock *promptBlock) bool {
		return slices.ContainsFunc(excludedTools, func(name gjson.Result) bool { return name.Str == resultBlock.toolName })
	}
	if p.faults.KeepSkipsExcluded {
		resultBlocks = slices.DeleteFunc(resultBlocks, isExcluded)
	}
	keepCount = max(0, keepCount+p.faults.KeepOffset)
	blocksToClear := slices.DeleteFunc(resultBlocks[:max(0, len(resultBlocks)-keepCount)], isExcluded)
	savedTokens := 0
	for _, resultBlock := range blocksToClear {
		savedTokens += max(0, resultBlock.tokens-CountTextTokens(clearedPlaceholder))
	}
	if triggerValue <= triggerThreshold || savedTokens < minClearTokens {
		return nil
	}
	for _, resultBlock := range blocksToClear {
		resultBlock.digest = computeDigest(clearedPlaceholder, resultBlock.value.Get("tool_use_id").Str)
		resultBlock.tokens = min(resultBlock.tokens, CountTextTokens(clearedPlaceholder))
	}
	p.clearedUseCount += len(blocksToClear)
	p.clearedTokens += savedTokens
	return nil
}

// parseQuantity parses the optional field name of edit, which has the form {type, value}. The type must be one of
// units.
func parseQuantity(edit gjson.Result, name string, defaultValue int, units ...string) (int, *requestError) {
	field := edit.Get(name)
	if field.Type == gjson.Null {
		return defaultValue, nil
	}
	value := field.Get("value")
	if !slices.Contains(units, field.Get("type").Str) || value.Type != gjson.Number || value.Num < 0 {
		return 0, newBadRequestError("context_management.edits: %s needs a type from %v and a value of 0 or more", name, units)
	}
	return int(value.Int()), nil
}
