package agentlog

import "bytes"

// mutableHistory derives an immutable history from a list of entries that the agent modifies in place. It caches the
// history after each entry; a modification invalidates the cache from that entry on, and buildHistory recomputes the
// invalid suffix.
type mutableHistory struct {
	// historyByEntry has the history after each entry. Only the first validCount elements are current.
	historyByEntry []*history
	validCount     int
}

func (h *mutableHistory) invalidateFrom(entryIndex int) {
	h.validCount = max(min(h.validCount, entryIndex), 0)
}

// buildHistory returns the history of the first entryCount entries. An unchanged prefix reuses its cached nodes, so it
// stays shared with earlier requests.
func (h *mutableHistory) buildHistory(builder *sessionBuilder, entryCount int, listMessages func(entryIndex int) [][]byte) (*history, error) {
	h.invalidateFrom(entryCount)
	var tail, cachedTail *history
	if h.validCount > 0 {
		tail, cachedTail = h.historyByEntry[h.validCount-1], h.historyByEntry[h.validCount-1]
	}
	for ; h.validCount < entryCount; h.validCount++ {
		messages := listMessages(h.validCount)
		if h.validCount == len(h.historyByEntry) {
			h.historyByEntry = append(h.historyByEntry, nil)
		} else if err := builder.countRescan(); err != nil {
			return nil, err
		}
		cachedHistory := h.historyByEntry[h.validCount]
		hasSamePrefix := cachedHistory != nil && tail == cachedTail
		if hasSamePrefix && bytes.Equal(bytes.Join(cachedHistory.listMessagesAfter(tail.len()), nil), bytes.Join(messages, nil)) {
			tail = cachedHistory
		} else {
			for _, message := range messages {
				tail = tail.appendMessage(message)
			}
		}
		h.historyByEntry[h.validCount], cachedTail = tail, cachedHistory
	}
	h.historyByEntry = h.historyByEntry[:entryCount]
	return tail, nil
}
