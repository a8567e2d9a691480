package client

import (
	"bytes"
	"slices"

	"github.com/secateur/secateur/internal/align"
	"github.com/secateur/secateur/internal/wire"
)

// SteeringEdit returns the server-side clearing edit that implements v.Steering for this request, or nil if there is
// none. Append it to the caller's context_management.edits and send BetaContextManagement. Call it before
// [Client.Release].
func (v *View) SteeringEdit() *ClearToolUses {
	if v.Steering == nil || v.Steering.Through < 0 || v.Steering.Through >= len(v.history) {
		return nil
	}
	edit := &ClearToolUses{
		Type:         wire.EditClearToolUses,
		Trigger:      wire.Quantity{Type: "input_tokens", Value: 1},
		Keep:         wire.Quantity{Type: "tool_uses"},
		ExcludeTools: append([]string{}, v.Steering.ExcludeTools...),
	}
	for _, message := range v.history[v.Steering.Through+1:] {
		edit.Keep.Value += countToolUses(message)
	}
	return edit
}

// countToolUses counts the tool calls in an Anthropic message. Messages without the string "tool_use", such as the
// results that make up most of a history, are not parsed.
func countToolUses(message []byte) (toolUseCount int64) {
	occurrenceCount := bytes.Count(message, []byte(`"tool_use"`))
	var parsedMessage struct {
		Content []struct {
			Type string `json:"type"`
		} `json:"content"`
	}
	if occurrenceCount == 0 || wire.JSON.Unmarshal(message, &parsedMessage) != nil {
		return int64(occurrenceCount) // an overcount is safe: the provider then keeps more results
	}
	for _, block := range parsedMessage.Content {
		if block.Type == "tool_use" {
			toolUseCount++
		}
	}
	return toolUseCount
}

// applyCachedCapabilities copies the previous breakpoint plan and server-side clearing to a degraded view, with their
// message indexes remapped to the current history.
func (v *View) applyCachedCapabilities(capabilities []Lever, diff *historyDiff) {
	previousState, maxIndex := diff.previousState, len(diff.messages)-1
	if diff.isFork() {
		maxIndex -= protectedTailMessages
	}
	if previousState.serverClearing != nil && slices.Contains(capabilities, LeverSteering) {
		if throughIndex := min(diff.remapIndex(previousState.serverClearing.Through), maxIndex); throughIndex > 0 {
			v.Steering, v.roundVersion = &Steering{Through: throughIndex, ExcludeTools: previousState.serverClearing.ExcludeTools}, previousState.roundVersion
		}
	}
	if previousState.breakpoints == nil || !slices.Contains(capabilities, LeverMarks) {
		return
	}
	v.Marks = new(Marks)
	if slices.Contains(capabilities, LeverLifetimes) {
		v.Marks.Settled, v.Marks.Rest = previousState.breakpoints.Settled, previousState.breakpoints.Rest
	}
	for _, index := range previousState.breakpoints.At {
		if index = min(diff.remapIndex(index), maxIndex); index >= 0 && !slices.Contains(v.Marks.At, index) {
			v.Marks.At = append(v.Marks.At, index)
		}
	}
}

// remapIndex returns the current index of the message at index in the previous history. If that message was removed, it
// returns the index of the nearest earlier message that remains, or -1.
func (h *historyDiff) remapIndex(index int) int {
	if index < h.commonCount {
		return index
	}
	buildItems := func(identities []messageIdentity) []align.Item {
		items := make([]align.Item, len(identities))
		for i, identity := range identities {
			items[i] = align.Item{Content: identity.hash, IsLandmark: true}
		}
		return items
	}
	newIndex := h.commonCount - 1
	for i, oldIndex := range align.MatchItems(buildItems(h.previousState.identities[h.commonCount:]), buildItems(h.addedIdentities)) {
		if oldIndex >= 0 && h.commonCount+oldIndex <= index {
			newIndex = h.commonCount + i
		}
	}
	// The match may be a duplicate of the message, so a moved prune boundary must exclude the newest results.
	return max(-1, min(newIndex, len(h.messages)-1-protectedTailMessages))
}
