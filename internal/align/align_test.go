package align_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/secateur/secateur/internal/align"
)

// parseItems parses space-separated words such as A1, a result with content A and ID 1, and m, a landmark.
func parseItems(spec string) (items []align.Item) {
	for word := range strings.FieldsSeq(spec) {
		items = append(items, align.Item{Content: uint64(word[0]), IDs: uint64(word[len(word)-1]), IsLandmark: word[0] >= 'a'})
	}
	return items
}

func TestMatchItems_PairsUniqueItemsAndDuplicates(t *testing.T) {
	for _, testCase := range []struct {
		name, oldSpec, currentSpec string
		expected                   []int
	}{
		{"an insertion", "A1 m B2", "n A1 m B2", []int{-1, 0, 1, 2}},
		{"reordered parallel results", "m A1 B2 n", "m B2 A1 n", []int{0, 2, 1, 3}},
		{"all items share one ID", "A1 B1 A1", "C1 A1 B1 A1 A1", []int{-1, 0, 1, 2, -1}},
		{"new IDs, last duplicate removed", "X1 A2 B3 X4", "X5 A6 B7", []int{0, 1, 2}},
		{"new IDs, first duplicate compacted", "X1 A2 X3 C4", "A5 X6 C7 X8", []int{1, 2, 3, -1}},
		{"a compacted result recurs", "X1 m A1 n B1", "m A1 n B1 X1", []int{1, 2, 3, 4, -1}},
		{"a compacted result recurs with new IDs", "X1 A2 B3", "A4 B5 X6", []int{1, 2, -1}},
		{"a landmark moves while ids change", "m n A1 o B2 p", "n A3 o B4 p m", []int{1, 2, 3, 4, 5, -1}},
		{"only a landmark moves while all IDs change", "m A1 B2 C3", "A4 B5 C6 m", []int{1, 2, 3, 0}},
		{"only duplicates", "A1 A1 A1", "A1 A1", []int{1, 2}},
	} {
		if actual := align.MatchItems(parseItems(testCase.oldSpec), parseItems(testCase.currentSpec)); !slices.Equal(actual, testCase.expected) {
			t.Errorf("%s: MatchItems() = %v, expected %v", testCase.name, actual, testCase.expected)
		}
	}
}
