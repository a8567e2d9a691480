package simulate

import (
	"cmp"
	"slices"

	"github.com/secateur/secateur/internal/wire"
)

// placeholderWeight is the approximate weight of the placeholder that replaces a result in Anthropic's server-side
// clearing.
const placeholderWeight = 33

func (r *toolResult) computeClearableWeight() int64 { return max(r.weight-placeholderWeight, 0) }

// view is a history after pruning, represented as lists of changes to its messages.
type view struct {
	// edits holds the gateway's changes, and clearedResults holds the provider's changes.
	edits, clearedResults *changeList
	serverClearing        wire.ServerClearing
	breakpointPlan        wire.BreakpointPlan
	// branch and version identify edits within session.
	session         *poolSession
	branch, version uint64
}

// changeList is ordered by message index.
type changeList = chain[change]

type change struct {
	index     int
	ownEffect effect
	// rareTokensByOrdinal has one element per modified tool result, with the rare tokens that remain visible in the
	// result.
	rareTokensByOrdinal map[int][]rareToken
	// cumulativeEffect combines ownEffect with the effects of all preceding changes.
	cumulativeEffect effect
}

type effect struct {
	// digest identifies the modified content, and is part of the cache key.
	digest wire.Digest
	// removedWeight is in weighted characters.
	removedWeight      int64
	clearedResultCount int64
}

func (e effect) combine(nextEffect effect) effect {
	return effect{e.digest.Extend(nextEffect.digest), e.removedWeight + nextEffect.removedWeight, e.clearedResultCount + nextEffect.clearedResultCount}
}

func appendChange(list *changeList, newChange change) *changeList {
	newChange.cumulativeEffect = list.lastValue().cumulativeEffect.combine(newChange.ownEffect)
	return list.appendValue(newChange)
}

// takeChangePrefix returns the changes in list that apply to the first messageCount messages.
func takeChangePrefix(list *changeList, messageCount int) *changeList {
	return list.findLongestPrefix(func(prefix *changeList) bool { return prefix.value.index < messageCount })
}

func findChange(list *changeList, index int) *change {
	if prefix := takeChangePrefix(list, index+1); prefix != nil && prefix.value.index == index {
		return &prefix.value
	}
	return nil
}

// computePrefixEffect returns the effect of v on the first messageCount messages.
func (v *view) computePrefixEffect(messageCount int) effect {
	return takeChangePrefix(v.edits, messageCount).lastValue().cumulativeEffect.combine(takeChangePrefix(v.clearedResults, messageCount).lastValue().cumulativeEffect)
}

// truncate returns a copy of v that covers only the first messageCount messages.
func (v *view) truncate(messageCount int) *view {
	if v == nil {
		return &view{}
	}
	truncatedView := *v
	truncatedView.edits, truncatedView.clearedResults = takeChangePrefix(v.edits, messageCount), takeChangePrefix(v.clearedResults, messageCount)
	truncatedView.serverClearing.Through = min(v.serverClearing.Through, messageCount-1)
	return &truncatedView
}

// isTokenVisible reports whether token, which occurs in tool result ordinal of message index, is still visible to the
// model.
func (v *view) isTokenVisible(index, ordinal int, token rareToken) bool {
	for _, list := range [...]*changeList{v.clearedResults, v.edits} {
		if messageChange := findChange(list, index); messageChange != nil {
			if visibleTokens, isChanged := messageChange.rareTokensByOrdinal[ordinal]; isChanged {
				return slices.Contains(visibleTokens, token)
			}
		}
	}
	return true
}

// applyEdits updates v.edits from answer. An incremental answer contains only new edits, and any other answer contains
// all edits.
func (v *view) applyEdits(requestHistory *history, answer *wire.Answer, parser *messageParser) error {
	previousEdits, startIndex := v.edits, 0
	var mergedChanges []change
	for _, edit := range answer.Edits {
		messageChange, err := computeChange(edit, requestHistory.takePrefix(edit.Index+1).value.message, findChange(previousEdits, edit.Index), parser)
		if err != nil {
			return err
		}
		mergedChanges = append(mergedChanges, messageChange)
	}
	if answer.IsIncremental {
		if len(mergedChanges) == 0 {
			return nil
		}
		startIndex = mergedChanges[0].index
		for _, node := range previousEdits.listPrefixesAfter(takeChangePrefix(previousEdits, startIndex).len()) {
			mergedChanges = append(mergedChanges, node.value)
		}
	}
	slices.SortStableFunc(mergedChanges, func(a, b change) int { return cmp.Compare(a.index, b.index) })
	v.edits = takeChangePrefix(previousEdits, startIndex)
	for _, messageChange := range slices.CompactFunc(mergedChanges, func(a, b change) bool { return a.index == b.index }) {
		v.edits = appendChange(v.edits, messageChange)
	}
	return nil
}

// computeChange returns the change that edit makes to originalMessage. If the edited bytes match previousChange,
// previousChange is reused without parsing.
func computeChange(edit wire.Edit, originalMessage *message, previousChange *change, parser *messageParser) (change, error) {
	raw, err := edit.Apply(originalMessage.raw)
	if err != nil {
		return change{}, err
	}
	if previousChange != nil && previousChange.ownEffect.digest == wire.ComputeDigest(raw) {
		return *previousChange, nil
	}
	editedMessage, err := parser.parseMessage(raw)
	if err != nil {
		return change{}, err
	}
	messageChange := change{index: edit.Index, ownEffect: effect{digest: editedMessage.digest, removedWeight: originalMessage.weight - editedMessage.weight}, rareTokensByOrdinal: map[int][]rareToken{}}
	for i, editedResult := range editedMessage.results[:min(len(editedMessage.results), len(originalMessage.results))] {
		if editedResult.digest != originalMessage.results[i].digest {
			messageChange.rareTokensByOrdinal[i] = nil
			editedResult.scanTokens(func(token rareToken) {
				messageChange.rareTokensByOrdinal[i] = append(messageChange.rareTokensByOrdinal[i], token)
			})
		}
	}
	return messageChange, nil
}

// applyServerClearing simulates Anthropic's server-side clearing of the tool results up to the configured message
// index. A nil serverClearing removes all clearing.
func (v *view) applyServerClearing(requestHistory *history, serverClearing *wire.ServerClearing) {
	if serverClearing == nil {
		v.clearedResults, v.serverClearing = nil, wire.ServerClearing{}
		return
	}
	processedCount := min(v.serverClearing.Through, serverClearing.Through) + 1
	if v.clearedResults == nil || !slices.Equal(v.serverClearing.ExcludeTools, serverClearing.ExcludeTools) {
		processedCount = 0
	}
	v.clearedResults, v.serverClearing = takeChangePrefix(v.clearedResults, processedCount), *serverClearing
	for _, prefix := range requestHistory.takePrefix(serverClearing.Through + 1).listPrefixesAfter(processedCount) {
		messageChange, isEdited := change{index: prefix.length - 1, ownEffect: effect{digest: prefix.value.prefixDigest}}, findChange(v.edits, prefix.length-1) != nil
		for _, result := range prefix.value.results {
			if slices.Contains(serverClearing.ExcludeTools, result.tool) {
				continue
			}
			if messageChange.rareTokensByOrdinal == nil {
				messageChange.rareTokensByOrdinal = map[int][]rareToken{}
			}
			if messageChange.rareTokensByOrdinal[result.ordinal] = nil; !isEdited {
				messageChange.ownEffect.removedWeight += result.computeClearableWeight()
			}
			messageChange.ownEffect.clearedResultCount++
		}
		if messageChange.rareTokensByOrdinal != nil {
			v.clearedResults = appendChange(v.clearedResults, messageChange)
		}
	}
}
