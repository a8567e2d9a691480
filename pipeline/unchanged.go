package pipeline

import (
	"slices"
	"strings"

	"github.com/secateur/secateur/internal/descriptor"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/wire"
)

// isUnchangedNotice reports whether the result is a client's notice that the file is unchanged since the model last
// read it.
func (s *slot) isUnchangedNotice() bool {
	return s.FindForm(descriptor.FormUnchanged, descriptor.TrimSizes{}) != nil
}

// fileReadKey matches the call of an unchanged-file notice to the earlier call that the notice refers to.
type fileReadKey struct {
	tool, target string
	// argumentsHash is set if the target was truncated or not stored, and can therefore match several files.
	argumentsHash uint32
}

func (b *branch) buildFileReadKey(slot *slot) fileReadKey {
	call := b.lookupCall(slot)
	if call.Target == "" || strings.HasPrefix(call.Target, "...") || strings.HasSuffix(call.Target, "...") {
		return fileReadKey{call.Tool, call.Target, call.ArgumentsHash}
	}
	return fileReadKey{tool: call.Tool, target: call.Target}
}

func (s *slot) mayContainFile() bool {
	return s.isResult() && !s.isUnchangedNotice() && s.FindForm(descriptor.FormErrorTail, descriptor.TrimSizes{}) == nil
}

// findNoticeReferents maps each slot that a notice at or after message startIndex refers to, to the index of the last
// such notice. In modes other than auto it returns nil, unless the branch uses server-side clearing.
func (b *branch) findNoticeReferents(config *settings.Settings, startIndex int) map[int]int {
	noticeSlots := b.noticeSlots[countBelow(b.noticeSlots, b.findFirstSlot(startIndex)):]
	if config.Mode != settings.ModeAuto && b.serverClearedCount == 0 || len(noticeSlots) == 0 {
		return nil
	}
	firstNoticeIndex, lastNoticeIndex := int(noticeSlots[0]), int(noticeSlots[len(noticeSlots)-1])
	noticeByReferent, pendingNoticeByKey := map[int]int{}, map[fileReadKey]int{}
	for i := lastNoticeIndex; i >= 0 && (len(pendingNoticeByKey) > 0 || i >= firstNoticeIndex); i-- {
		slot := &b.Slots[i]
		readKey := b.buildFileReadKey(slot)
		switch noticeIndex, isPending := pendingNoticeByKey[readKey]; {
		case !isPending && i >= firstNoticeIndex && slot.isUnchangedNotice():
			pendingNoticeByKey[readKey] = i
		case isPending && slot.mayContainFile():
			noticeByReferent[i] = noticeIndex
			delete(pendingNoticeByKey, readKey)
		}
	}
	// If no call had the same arguments, any call with the same target may be the referent.
	ambiguousNoticeByKey := map[fileReadKey]int{}
	for readKey, noticeIndex := range pendingNoticeByKey {
		readKey.argumentsHash = 0
		ambiguousNoticeByKey[readKey] = max(ambiguousNoticeByKey[readKey], noticeIndex)
	}
	for i := 0; len(ambiguousNoticeByKey) > 0 && i < lastNoticeIndex; i++ {
		call := b.lookupCall(&b.Slots[i])
		if noticeIndex := ambiguousNoticeByKey[fileReadKey{tool: call.Tool, target: call.Target}]; noticeIndex > i && b.Slots[i].mayContainFile() {
			noticeByReferent[i] = max(noticeByReferent[i], noticeIndex)
		}
	}
	return noticeByReferent
}

// truncateBeforeReferents ends a server-side clearing round before it would clear a file but keep the notice that
// refers to that file.
func (r pruneRange) truncateBeforeReferents(slotIndexes []int) []int {
	noticeByReferent := r.findNoticeReferents(r.settings, r.startIndex)
	for i := len(slotIndexes) - 1; i >= 0 && len(noticeByReferent) > 0; i = min(i, len(slotIndexes)) - 1 {
		if noticeIndex, isReferenced := noticeByReferent[slotIndexes[i]]; isReferenced && noticeIndex > slotIndexes[len(slotIndexes)-1] {
			keptCount, _ := slices.BinarySearch(slotIndexes, r.findFirstSlot(int(r.Slots[slotIndexes[i]].MessageIndex)))
			slotIndexes = slotIndexes[:keptCount]
		}
	}
	return slotIndexes
}

// restoreReferencedFiles removes the replacements of the results that the newest notices refer to. This invalidates the
// cache, but the client will not send the file again. A stub with a usable handle is kept, because the agent can recall
// the file.
func (tx *transaction) restoreReferencedFiles(request *Request, timestampMs int64) {
	config := request.Settings
	noticeByReferent := tx.findNoticeReferents(config, tx.findProtectedStart(config.KeepLastAssistants))
	if len(noticeByReferent) == 0 {
		return
	}
	lastClearedSlot, firstSlotIndex := tx.findLastServerClearedSlot(), len(tx.Slots)
	canRecall := config.HandleGenerator != nil && !request.DiscardsBodies
	for i := range noticeByReferent {
		slot := &tx.Slots[i]
		isAfterServerClearing := lastClearedSlot == nil || lastClearedSlot.MessageIndex < slot.MessageIndex
		hasUsableHandle := canRecall && isAfterServerClearing && slot.Replacement.parseHandle() != ""
		if slot.Replacement == nil || hasUsableHandle {
			delete(noticeByReferent, i)
		} else {
			firstSlotIndex = min(firstSlotIndex, i)
		}
	}
	if len(noticeByReferent) == 0 {
		return
	}
	var changes []replacementChange
	for i := tx.findFirstSlot(int(tx.Slots[firstSlotIndex].MessageIndex)); i < len(tx.Slots); i++ {
		// The provider clears everything up to one message, so the clearing boundary must move back before the file.
		if _, isReferenced := noticeByReferent[i]; isReferenced || tx.Slots[i].Replacement.isServerCleared() {
			changes = append(changes, replacementChange{SlotIndex: uint32(i)})
		}
	}
	clientChanges := slices.DeleteFunc(slices.Clone(changes), func(change replacementChange) bool { return tx.Slots[change.SlotIndex].Replacement.isServerCleared() })
	event := tx.buildEvent(changes, tx.countViewChars(config.DropsThinking))
	event.RequestID, event.TimestampMs, event.IsRollback, event.Cause = request.Wire.ID, timestampMs, true, wire.CauseUnchangedFile
	event.Round = tx.findRoundNumber(tx.Slots[firstSlotIndex].Replacement.Version)
	tx.addAuditEvent(event)
	tx.currentMutation.AgingChanges = slices.Concat(tx.currentMutation.AgingChanges, changes)
	tx.applyMutation(mutation{AgingChanges: changes})
	tx.recordBrokenThinking(clientChanges, config)
}
