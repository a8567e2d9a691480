package pipeline

import (
	"iter"
	"strings"

	"github.com/secateur/secateur/internal/settings"
)

// iterateCandidates yields the results that may still be pruned, oldest first.
func (r pruneRange) iterateCandidates() iter.Seq2[int, *slot] {
	return func(yield func(int, *slot) bool) {
		isPrunableByTool, noticeByReferent := map[[2]string]bool{}, r.findNoticeReferents(r.settings, r.startIndex)
		for i := r.findFirstSlot(r.startIndex + 1); i < len(r.Slots) && int(r.Slots[i].MessageIndex) < r.endIndex; i++ {
			slot := &r.Slots[i]
			if _, isReferenced := noticeByReferent[i]; !slot.isResult() || slot.isCleared() || isReferenced {
				continue
			}
			tool, aliases := r.resolveToolName(slot), r.lookupCall(slot).ExtraNames
			key := [2]string{tool, strings.Join(aliases, "\x00")}
			isPrunable, found := isPrunableByTool[key]
			if !found {
				// OpenClaw's own format must reproduce OpenClaw's view, which protects no tool by default.
				isProtected := r.Format != formatWithResultToolNames && settings.IsAlwaysProtected(tool, aliases...)
				isPrunable = !isProtected && r.settings.Tools.IsPrunable(tool, aliases...)
				isPrunableByTool[key] = isPrunable
			}
			if isPrunable && !yield(i, slot) {
				return
			}
		}
	}
}
