// Package align matches the items of a rewritten history to those of its previous version; see MatchItems and Item.
// Indexes and IDs alone are insufficient, because real clients shift indexes, rewrite and reuse call IDs, and repeat
// results.
package align

import (
	"slices"
	"sort"
)

// Item is a tool result or another message, represented by hashes of its content and its call IDs.
type Item struct {
	Content, IDs uint64
	// IsLandmark is true for an item that serves only as a positional reference for other items.
	IsLandmark bool
}

// NoMatch is the result of MatchItems for a new item.
const NoMatch = -1

// matchRule pairs equal items that lie in the same segment, that is, between the same two anchors.
type matchRule struct{ requiresUnique, comparesIDs bool }

var (
	uniqueByID          = matchRule{requiresUnique: true, comparesIDs: true}
	uniqueByContent     = matchRule{requiresUnique: true}
	duplicatesByID      = matchRule{comparesIDs: true}
	duplicatesByContent = matchRule{}
)

// passes lists the rules of each pass. Unique items are matched first, so that duplicates are distinguished by their
// segments.
var passes = [...][]matchRule{{uniqueByID, uniqueByContent}, {uniqueByContent}, {duplicatesByID}, {duplicatesByContent}}

type sequence struct {
	items        []Item
	matchIndexes []int
	isAnchor     []bool
}

func newSequence(items []Item) *sequence {
	return &sequence{items, slices.Repeat([]int{NoMatch}, len(items)), make([]bool, len(items))}
}

// MatchItems returns, for each element of currentItems, the index of the matching element of oldItems, or NoMatch.
//
// The algorithm is an anchor-based diff. Each pass pairs the unmatched items of each segment by its rules. The longest
// subsequence of pairs that is in order in both lists becomes anchors, which divide the lists into smaller segments for
// the next pass. A pair outside that subsequence matches only if its items are identical and follow the same number of
// anchored landmarks.
func MatchItems(oldItems, currentItems []Item) []int {
	oldSequence, currentSequence := newSequence(oldItems), newSequence(currentItems)
	for _, rules := range passes {
		var pairs []indexPair
		for _, rule := range rules {
			pairs = rule.appendCandidatePairs(pairs, oldSequence, currentSequence)
		}
		slices.SortFunc(pairs, func(a, b indexPair) int { return a.currentIndex - b.currentIndex })
		pairs = slices.Compact(pairs)
		for _, i := range findLongestOrderedSubsequence(pairs) {
			oldSequence.isAnchor[pairs[i].oldIndex], currentSequence.isAnchor[pairs[i].currentIndex] = true, true
		}
		// Parallel results may be reordered. An item that has moved past a landmark is a new duplicate, not a match.
		oldSegments, currentSegments := oldSequence.computeSegments(true), currentSequence.computeSegments(true)
		for _, pair := range pairs {
			if currentSequence.isAnchor[pair.currentIndex] || oldItems[pair.oldIndex] == currentItems[pair.currentIndex] && oldSegments[pair.oldIndex] == currentSegments[pair.currentIndex] {
				oldSequence.matchIndexes[pair.oldIndex], currentSequence.matchIndexes[pair.currentIndex] = pair.currentIndex, pair.oldIndex
			}
		}
	}
	return currentSequence.matchIndexes
}

// computeSegments returns the number of anchors before each item. If landmarksOnly is true, only landmark anchors
// count.
func (s *sequence) computeSegments(landmarksOnly bool) []int {
	segments, anchorCount := make([]int, len(s.items)), 0
	for i, item := range s.items {
		if segments[i] = anchorCount; s.isAnchor[i] && (item.IsLandmark || !landmarksOnly) {
			anchorCount++
		}
	}
	return segments
}

type groupKey struct {
	Item
	segment int
}

func (r matchRule) groupUnmatched(itemSequence *sequence) map[groupKey][]int {
	indexesByKey := map[groupKey][]int{}
	for i, segment := range itemSequence.computeSegments(false) {
		item := itemSequence.items[i]
		if !r.comparesIDs {
			item.IDs = 0
		}
		if itemSequence.matchIndexes[i] == NoMatch && (r.requiresUnique || !item.IsLandmark) {
			indexesByKey[groupKey{item, segment}] = append(indexesByKey[groupKey{item, segment}], i)
		}
	}
	return indexesByKey
}

type indexPair struct{ oldIndex, currentIndex int }

func (r matchRule) appendCandidatePairs(pairs []indexPair, oldSequence, currentSequence *sequence) []indexPair {
	oldIndexesByKey := r.groupUnmatched(oldSequence)
	for key, currentIndexes := range r.groupUnmatched(currentSequence) {
		oldIndexes := oldIndexesByKey[key]
		if r.requiresUnique && (len(oldIndexes) != 1 || len(currentIndexes) != 1) {
			continue
		}
		// If there are more old duplicates, the first ones were removed; if there are more current duplicates, the last
		// ones are new.
		for i, oldIndex := range oldIndexes[max(0, len(oldIndexes)-len(currentIndexes)):] {
			pairs = append(pairs, indexPair{oldIndex, currentIndexes[i]})
		}
	}
	return pairs
}

// findLongestOrderedSubsequence returns the indexes of the longest subsequence of pairs whose oldIndex does not
// decrease. The pairs must be sorted by currentIndex.
func findLongestOrderedSubsequence(pairs []indexPair) []int {
	var tailIndexes []int // index of the last pair of the best subsequence of each length
	predecessors := make([]int, len(pairs))
	for i, pair := range pairs {
		length := sort.Search(len(tailIndexes), func(j int) bool { return pairs[tailIndexes[j]].oldIndex > pair.oldIndex })
		if length > 0 {
			predecessors[i] = tailIndexes[length-1]
		}
		if length == len(tailIndexes) {
			tailIndexes = append(tailIndexes, i)
		}
		tailIndexes[length] = i
	}
	for j := len(tailIndexes) - 1; j > 0; j-- {
		tailIndexes[j-1] = predecessors[tailIndexes[j]]
	}
	return tailIndexes
}
