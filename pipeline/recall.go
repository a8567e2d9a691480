package pipeline

import (
	"iter"
	"strings"

	"github.com/secateur/secateur/internal/recallid"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/wire"
)

// handlePrefix and handleSuffix delimit the handle in a replacement's Text.
const handlePrefix, handleSuffix = `; recall("`, `")`

// Handle maps a stub's handle to the result in slot Ordinal of a message.
type Handle struct {
	ID            string
	MessageDigest wire.Digest
	Ordinal       int
}

// Result describes a tool result for a search.
type Result struct {
	MessageDigest wire.Digest
	// MessageIndex is the index of the message in its history.
	MessageIndex, Ordinal int
	// CallMessageDigest identifies the message that contains the call, and CallID is the hash of the call's ID.
	CallMessageDigest wire.Digest
	CallID            uint64
	Tool, Target      string
	Chars             int
	// IsRemoved is true if the view omits part or all of the result.
	IsRemoved bool
}

// ListResults yields the results in a branch that have a call, newest first. It skips recall results and unchanged-file
// notices, which only repeat or reference another result.
func (s *State) ListResults(branchID uint64) iter.Seq[Result] {
	return func(yield func(Result) bool) {
		branch := s.session.findBranch(branchID)
		if branch == nil {
			return
		}
		for i := len(branch.Slots) - 1; i >= 0; i-- {
			slot := &branch.Slots[i]
			if slot.CallIndex < 0 || slot.isUnchangedNotice() || branch.isRecallResult(slot) {
				continue
			}
			call := &branch.Calls[slot.CallIndex]
			if !yield(Result{
				MessageDigest: branch.Messages[slot.MessageIndex].Digest, MessageIndex: int(slot.MessageIndex), Ordinal: i - branch.findFirstSlot(int(slot.MessageIndex)),
				CallMessageDigest: branch.Messages[call.MessageIndex].Digest, CallID: call.ID, Tool: call.Tool, Target: call.Target,
				Chars: int(slot.Weight), IsRemoved: slot.Replacement != nil || int(slot.MessageIndex) < branch.compactionIndex,
			}) {
				return
			}
		}
	}
}

// LastRequestMs returns the time of a branch's latest request, or 0.
func (s *State) LastRequestMs(branchID uint64) int64 {
	if branch := s.session.findBranch(branchID); branch != nil {
		return branch.lastDecision().TimestampMs
	}
	return 0
}

// buildRecallHint returns the part of a stub that contains the handle, or "" if the request does not offer recall.
func buildRecallHint(config *settings.Settings, slotIndex int) string {
	if config.HandleGenerator == nil {
		return ""
	}
	return handlePrefix + config.HandleGenerator.GenerateHandle(slotIndex) + handleSuffix
}

func computeRecallHintWeight(config *settings.Settings) int {
	if config.HandleGenerator == nil {
		return 0
	}
	return len(handlePrefix) + recallid.Length + len(handleSuffix)
}

// parseHandle returns the handle in the replacement's Text, or "" if there is none.
func (sr *slotReplacement) parseHandle() string {
	if sr == nil || sr.Action != actionStub {
		return ""
	}
	text, hasSuffix := strings.CutSuffix(strings.TrimSuffix(sr.Text, errorTailPrefix), handleSuffix+"]")
	if handleOffset := len(text) - recallid.Length; hasSuffix && handleOffset > 0 && strings.HasSuffix(text[:handleOffset], handlePrefix) {
		return text[handleOffset:]
	}
	return ""
}

func (b *branch) collectHandles(changes []replacementChange) (handles []Handle) {
	for _, change := range changes {
		if id, messageIndex := change.Replacement.parseHandle(), int(b.Slots[change.SlotIndex].MessageIndex); id != "" {
			handles = append(handles, Handle{ID: id, MessageDigest: b.Messages[messageIndex].Digest, Ordinal: int(change.SlotIndex) - b.findFirstSlot(messageIndex)})
		}
	}
	return handles
}

func (b *branch) isRecallResult(slot *slot) bool {
	call := b.lookupCall(slot)
	return settings.IsRecall(call.Tool, call.ExtraNames...)
}

// excludeRecentRecalls ends the range before recent recall results, which are protected twice as long as other results.
// A round that skipped such a result would leave it before the prune boundary, where it would never be pruned.
func (r pruneRange) excludeRecentRecalls() pruneRange {
	const recallProtectionFactor = 2
	protectedStart := r.findProtectedStart(min(recallProtectionFactor*r.settings.KeepLastAssistants, len(r.replyStarts)))
	for i := r.findFirstSlot(protectedStart); i < len(r.Slots) && int(r.Slots[i].MessageIndex) < r.endIndex; i++ {
		if r.isRecallResult(&r.Slots[i]) {
			r.endIndex = int(r.Slots[i].MessageIndex)
		}
	}
	return r
}
