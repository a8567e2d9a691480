package store

import (
	"cmp"
	"slices"

	"github.com/secateur/secateur/internal/wire"
)

// maxBodyLocations bounds a session's locationSet. Above the limit the set is cleared, so a body may be stored twice.
const maxBodyLocations = 2 * wire.MaxHistoryMessages

// BodyLocation identifies the record that stores a message body.
type BodyLocation struct {
	_msgpack struct{} `msgpack:",as_array"` //nolint:unused // read by the encoder
	Digest   wire.Digest
	// Sequence is a lower bound: the body is in the session's first record at or after it. It is 0, for unknown, if
	// loaded from a snapshot without sequences.
	Sequence uint64
}

// locationSet is a slice sorted by digest, which is several times smaller than a map.
type locationSet []BodyLocation

func compareDigests(a, b BodyLocation) int { return cmp.Compare(a.Digest, b.Digest) }

func (set locationSet) findLocation(digest wire.Digest) (BodyLocation, bool) {
	if index, found := slices.BinarySearchFunc(set, BodyLocation{Digest: digest}, compareDigests); found {
		return set[index], true
	}
	return BodyLocation{}, false
}

func (set locationSet) containsDigest(digest wire.Digest) bool {
	_, found := set.findLocation(digest)
	return found
}

// addBodies inserts the bodies that the set lacks. It merges in place from the end, so each existing element moves
// once.
func (set *locationSet) addBodies(bodies []bodyEntry, sequence uint64) {
	if len(*set)+len(bodies) > maxBodyLocations {
		*set = nil
	}
	// A constant capacity lets the common case of few bodies avoid a heap allocation.
	newLocations := make([]BodyLocation, 0, 8)
	for _, body := range bodies {
		if !set.containsDigest(body.Digest) {
			newLocations = append(newLocations, BodyLocation{Digest: body.Digest, Sequence: sequence})
		}
	}
	slices.SortFunc(newLocations, compareDigests)
	newLocations = slices.Compact(newLocations)
	unmergedEnd := len(*set)
	mergedSet := append(*set, newLocations...)
	for i, location := range slices.Backward(newLocations) {
		index, _ := slices.BinarySearchFunc(mergedSet[:unmergedEnd], location, compareDigests)
		copy(mergedSet[index+i+1:], mergedSet[index:unmergedEnd])
		mergedSet[index+i], unmergedEnd = location, index
	}
	*set = mergedSet
}

// fillSequences copies from source each Sequence that is 0 in set.
func (set locationSet) fillSequences(source locationSet) {
	for i := range set {
		if sourceLocation, found := source.findLocation(set[i].Digest); found && set[i].Sequence == 0 {
			set[i] = sourceLocation
		}
	}
}
