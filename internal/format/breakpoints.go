package format

import (
	"slices"

	"github.com/secateur/secateur/internal/jsonspan"
)

// maxBreakpointDepth is the nesting depth of a block inside a result inside a message.
const maxBreakpointDepth = 2

// A Breakpoint is a cache breakpoint that was extracted from a message, with its original location.
type Breakpoint struct {
	// path holds the index in each nested block list. ordinal is the number of members that precede the breakpoint in
	// its object.
	path    []int
	ordinal int
	name    string
	value   []byte
	// text is the member including its comma, and from is the offset of text in the original message.
	text []byte
	from int
}

// HasBreakpoint reports whether the message has a cache breakpoint.
func (t Traits) HasBreakpoint() bool { return t.lastBreakpoint != noBreakpoint }

// ExtractBreakpoints removes the cache breakpoints from message, which must be valid JSON. strippedMessage equals the
// message that the client sends after it has moved the breakpoints to later messages.
func ExtractBreakpoints(message []byte) (strippedMessage []byte, breakpoints []Breakpoint) {
	if breakpoints = findBreakpoints(jsonspan.ParseRoot(message), nil, nil); len(breakpoints) == 0 {
		breakpoints = findCachePoints(jsonspan.ParseRoot(message))
	}
	if len(breakpoints) == 0 {
		return message, nil
	}
	strippedMessage, copiedOffset := make([]byte, 0, len(message)), 0
	for _, breakpoint := range breakpoints {
		strippedMessage, copiedOffset = append(strippedMessage, message[copiedOffset:breakpoint.from]...), breakpoint.from+len(breakpoint.text)
	}
	return append(strippedMessage, message[copiedOffset:]...), breakpoints
}

// findBreakpoints appends the breakpoints of object and its nested blocks. It takes at most one per object, and skips a
// breakpoint that is the object's only member.
func findBreakpoints(object jsonspan.Value, path []int, breakpoints []Breakpoint) []Breakpoint {
	ordinal, previousEnd, hasExtracted := 0, 0, false
	var leadingBreakpoint *Breakpoint
	addBreakpoint := func(breakpoint Breakpoint, endOffset int) {
		breakpoint.text = object.Raw()[breakpoint.from-object.From : endOffset-object.From]
		breakpoints = append(breakpoints, breakpoint)
	}
	for key, value := range object.Members() {
		if leadingBreakpoint != nil {
			addBreakpoint(*leadingBreakpoint, key.From)
			leadingBreakpoint = nil
		}
		switch name := key.Text(); {
		case !hasExtracted && value.Kind() == jsonspan.Object && isBreakpointKey(name):
			breakpoint := Breakpoint{path: slices.Clone(path), ordinal: ordinal, name: name, value: value.Raw(), from: previousEnd}
			if hasExtracted = true; ordinal > 0 {
				addBreakpoint(breakpoint, value.To)
			} else {
				breakpoint.from, leadingBreakpoint = key.From, &breakpoint
			}
		case len(path) < maxBreakpointDepth && isBlockList(object, name, value):
			i := 0
			for block := range value.Elements() {
				breakpoints, i = findBreakpoints(block, append(path, i), breakpoints), i+1
			}
		}
		ordinal, previousEnd = ordinal+1, value.To
	}
	return breakpoints
}

// RestoreBreakpoints reverses ExtractBreakpoints, even if the message was edited in between. If an edit merged blocks,
// only the last of their breakpoints is restored.
func RestoreBreakpoints(message []byte, breakpoints []Breakpoint) []byte {
	for _, breakpoint := range slices.Backward(breakpoints) {
		if breakpoint.name == cachePointKey {
			message = insertCachePoint(message, breakpoint)
			continue
		}
		object := jsonspan.ParseRoot(message)
		for _, index := range breakpoint.path {
			i := 0
			for block := range findBlockList(object).Elements() {
				if object = block; i == index {
					break
				}
				i++
			}
		}
		insertOffset, ordinal := -1, 0
		for key, value := range object.Members() {
			if breakpoint.ordinal == 0 {
				insertOffset = key.From
				break
			}
			if insertOffset, ordinal = value.To, ordinal+1; ordinal == breakpoint.ordinal {
				break
			}
		}
		switch existingValue := object.Get(breakpoint.name); {
		case insertOffset >= 0 && existingValue.Kind() == jsonspan.Absent:
			message = slices.Concat(message[:insertOffset], breakpoint.text, message[insertOffset:])
		case existingValue.Kind() == jsonspan.Null:
			message = slices.Concat(message[:existingValue.From], breakpoint.value, message[existingValue.To:])
		}
	}
	return message
}

// findBlockList returns the object's "content" or "output" array, or an absent value.
func findBlockList(object jsonspan.Value) (list jsonspan.Value) {
	for key, value := range object.Members() {
		if value.Kind() == jsonspan.Array && (key.Is("content") || key.Is("output")) {
			return value
		}
	}
	return list
}

func isBreakpointKey(name string) bool {
	return name == "cache_control" || name == "prompt_cache_breakpoint"
}

// isBlockList reports whether value, the member name of object, is the array that findBlockList returns.
func isBlockList(object jsonspan.Value, name string, value jsonspan.Value) bool {
	isBlockListKey := name == "content" || name == "output"
	return value.Kind() == jsonspan.Array && isBlockListKey && value.From == findBlockList(object).From
}
