package client

import (
	"fmt"
	"sort"

	"github.com/secateur/secateur/internal/align"
	"github.com/secateur/secateur/internal/wire"
)

// editedMessage is a message as the model receives it. Slices of editedMessage are sorted by index and immutable.
type editedMessage struct {
	index   int
	message []byte
}

// splitEdits splits edits into those before index and those at or after it.
func splitEdits(edits []editedMessage, index int) (earlierEdits, laterEdits []editedMessage) {
	splitIndex := sort.Search(len(edits), func(i int) bool { return edits[i].index >= index })
	return edits[:splitIndex:splitIndex], edits[splitIndex:]
}

// mergeEdits applies wireEdits to messages and merges the results into cachedEdits. A new edit replaces a cached edit
// of the same index.
func mergeEdits(cachedEdits []editedMessage, wireEdits []wire.Edit, messages [][]byte) ([]editedMessage, error) {
	if len(wireEdits) == 0 {
		return cachedEdits, nil
	}
	edits := make([]editedMessage, 0, len(cachedEdits)+len(wireEdits))
	previousIndex := -1
	for _, wireEdit := range wireEdits {
		if wireEdit.Index <= previousIndex || wireEdit.Index >= len(messages) {
			return nil, fmt.Errorf("edit of message %d is out of order or outside a history of %d messages", wireEdit.Index, len(messages))
		}
		previousIndex = wireEdit.Index
		message, err := wireEdit.Apply(messages[wireEdit.Index])
		if err != nil {
			return nil, err
		}
		for ; len(cachedEdits) > 0 && cachedEdits[0].index <= wireEdit.Index; cachedEdits = cachedEdits[1:] {
			if cachedEdits[0].index < wireEdit.Index {
				edits = append(edits, cachedEdits[0])
			}
		}
		edits = append(edits, editedMessage{wireEdit.Index, message})
	}
	return append(edits, cachedEdits...), nil
}

// remapEdits returns the previous edits of the messages that remain in the history, at their current indexes. A new
// duplicate of an edited message gets no edit.
func (h *historyDiff) remapEdits() []editedMessage {
	remappedEdits, displacedEdits := splitEdits(h.previousState.edits, h.commonCount)
	if len(displacedEdits) == 0 {
		return remappedEdits
	}
	isEditedByHash := make(map[uint64]bool, len(displacedEdits))
	for _, edit := range displacedEdits {
		isEditedByHash[h.previousState.identities[edit.index].hash] = true
	}
	buildItems := func(identities []messageIdentity) []align.Item {
		items := make([]align.Item, len(identities))
		for i, identity := range identities {
			items[i] = align.Item{Content: identity.hash, IsLandmark: !isEditedByHash[identity.hash]}
		}
		return items
	}
	for i, oldIndex := range align.MatchItems(buildItems(h.previousState.identities[h.commonCount:]), buildItems(h.addedIdentities)) {
		if _, laterEdits := splitEdits(displacedEdits, h.commonCount+oldIndex); len(laterEdits) > 0 && laterEdits[0].index == h.commonCount+oldIndex {
			remappedEdits = append(remappedEdits, editedMessage{h.commonCount + i, laterEdits[0].message})
		}
	}
	return remappedEdits
}

func countEditBytes(edits []editedMessage) int {
	totalBytes := 0
	for _, edit := range edits {
		totalBytes += cap(edit.message)
	}
	return totalBytes
}
