package pipeline

import "github.com/zeebo/xxh3"

// computeEditChecksum hashes the edit that replacement makes to the slot. It returns 0 if there is no edit.
func (s *slot) computeEditChecksum(replacement *slotReplacement) uint32 {
	if !replacement.isEdit() {
		return 0
	}
	seed := uint64(replacement.Action)
	for _, part := range [...]uint64{uint64(s.MessageIndex), uint64(s.From), uint64(s.computeReplacedWeight(replacement))} {
		seed = seed*0x9e3779b97f4a7c15 + part
	}
	return uint32(xxh3.HashStringSeed(replacement.Text, seed))
}

// computeEditsChecksum returns the value of editsChecksum at version, which must not precede EditsResetRevision.
func (b *branch) computeEditsChecksum(version uint64) (checksum uint32) {
	if version == b.EditsVersion {
		return b.editsChecksum
	}
	for i := range b.Slots {
		replacement := b.Slots[i].Replacement
		for replacement != nil && replacement.Version > version {
			replacement = replacement.PreviousReplacement
		}
		checksum += b.Slots[i].computeEditChecksum(replacement)
	}
	return checksum
}
