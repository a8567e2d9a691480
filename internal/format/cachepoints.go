package format

import (
	"slices"

	"github.com/secateur/secateur/internal/jsonspan"
)

func isCachePoint(block jsonspan.Value) bool {
	return block.Get(cachePointKey).Kind() == jsonspan.Object
}

// CachePointStyle is the breakpoint syntax of Converse.
var CachePointStyle = &BreakpointStyle{key: cachePointKey, value: `{"type":"default"}`, maxCount: 4, hasTTL: true}

// toolConfigKey is the key of the object that holds the tools in Converse.
const toolConfigKey = "toolConfig"

// findCachePointList returns the array that holds the cache points of a message or a toolConfig object.
func findCachePointList(object jsonspan.Value) jsonspan.Value {
	return getFirstPresent(object, "content", "tools")
}

// findCachePoints returns the cache points that follow another block. Each path holds the index of that block, not
// counting cache points.
func findCachePoints(object jsonspan.Value) (breakpoints []Breakpoint) {
	index, previousEnd := -1, 0
	for block := range findCachePointList(object).Elements() {
		if !isCachePoint(block) {
			index++
		} else if index >= 0 {
			breakpoints = append(breakpoints, Breakpoint{
				path: []int{index}, name: cachePointKey, value: block.Get(cachePointKey).Raw(),
				from: previousEnd, text: object.Raw()[previousEnd-object.From : block.To-object.From],
			})
		}
		previousEnd = block.To
	}
	return breakpoints
}

// insertCachePoint inserts breakpoint after its block. It relies on edits preserving the block count of a message.
func insertCachePoint(message []byte, breakpoint Breakpoint) []byte {
	index := -1
	for block := range findCachePointList(jsonspan.ParseRoot(message)).Elements() {
		if isCachePoint(block) {
			continue
		}
		if index++; index == breakpoint.path[0] {
			return slices.Concat(message[:block.To], breakpoint.text, message[block.To:])
		}
	}
	return message
}

// findConverseBreakpointTarget returns the index of the last block, or -1 if that block is thinking, which a cache
// point must not follow.
func findConverseBreakpointTarget(message []byte) ([]byte, int) {
	index, isThinking := -1, false
	for block := range findCachePointList(jsonspan.ParseRoot(message)).Elements() {
		if !isCachePoint(block) {
			index, isThinking = index+1, isSet(block.Get("reasoningContent"))
		}
	}
	if isThinking {
		return message, -1
	}
	return message, index
}
