package wire

import (
	"slices"
	"strconv"
	"strings"
)

const (
	// HeaderMemberListTag requests the pool's member list. Its value is the Tag of the caller's MemberList, or
	// EmptyMemberListTag.
	HeaderMemberListTag = "Secateur-Roster"
	// HeaderWorkers carries MemberList.Names in the reply to a caller whose tag differs.
	HeaderWorkers = "Secateur-Workers"
	// EmptyMemberListTag is the tag of a caller that has no member list.
	EmptyMemberListTag = "0"
)

// A worker's announcement consists of one of these keywords, a space and the worker's name.
const (
	AnnouncementAlive   = "here"
	AnnouncementLeaving = "leaving"
)

// MemberList is an immutable, sorted set of workers. Names is their space-separated wire form, and Tag is the digest of
// Names.
type MemberList struct {
	Workers    []Digest
	Names, Tag string
}

// NewMemberList sorts workers in place and takes ownership of the slice.
func NewMemberList(workers []Digest) MemberList {
	slices.Sort(workers)
	names := make([]string, len(workers))
	for i, worker := range workers {
		names[i] = worker.String()
	}
	joinedNames := strings.Join(names, " ")
	return MemberList{Workers: workers, Names: joinedNames, Tag: ComputeDigest([]byte(joinedNames)).String()}
}

// ParseMemberList parses the format of MemberList.Names and skips invalid worker names.
func ParseMemberList(names string) MemberList {
	var workers []Digest
	for name := range strings.FieldsSeq(names) {
		if worker, ok := ParseDigest(name); ok {
			workers = append(workers, worker)
		}
	}
	return NewMemberList(workers)
}

// ParseDigest parses text, which must be in the canonical form that Digest.String returns.
func ParseDigest(text string) (Digest, bool) {
	value, err := strconv.ParseUint(text, 16, 64)
	return Digest(value), err == nil && Digest(value).String() == text
}

// FindPreferredWorker returns the index of the eligible worker with the highest rendezvous hash for a session's token,
// or -1. A worker's score is independent of the other workers, so a worker that joins or leaves changes the assignment
// of only its own sessions.
func (m *MemberList) FindPreferredWorker(token string, isEligible func(index int) bool) int {
	preferredIndex, highestScore, sessionDigest := -1, Digest(0), ComputeDigest([]byte(token))
	for i, worker := range m.Workers {
		if score := sessionDigest.Extend(worker); score >= highestScore && isEligible(i) {
			preferredIndex, highestScore = i, score
		}
	}
	return preferredIndex
}
