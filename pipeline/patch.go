package pipeline

import (
	"bytes"
	"fmt"
	"slices"

	"github.com/secateur/secateur/internal/descriptor"
	"github.com/secateur/secateur/internal/wire"
)

// minPatchMessages is the minimum size of a change for which the session's stored histories are searched for the same
// messages.
const minPatchMessages = 16

// historyPatch is a historyChange that references stored messages instead of repeating their descriptors, so that a
// client that rewrites its first message on every request stores only the new messages.
type historyPatch struct {
	Format    wire.Format    `json:"format"`
	KeepCount int            `json:"keep"`
	Segments  []patchSegment `json:"pieces"`
}

// patchSegment is a range of a branch's history before the patch, followed by new messages.
type patchSegment struct {
	BranchID    uint64               `json:"branch,omitempty"`
	StartIndex  int                  `json:"from,omitempty"`
	EndIndex    int                  `json:"to,omitempty"`
	NewMessages []descriptor.Message `json:"new,omitempty"`
}

func (b *branch) applyPatch(patch *historyPatch, session *session) error {
	change := &historyChange{Format: patch.Format, KeepCount: uint32(patch.KeepCount)}
	for _, segment := range patch.Segments {
		sourceBranch := session.findBranch(segment.BranchID)
		if sourceBranch == nil || segment.StartIndex < 0 || segment.StartIndex > segment.EndIndex || segment.EndIndex > len(sourceBranch.Messages) {
			return fmt.Errorf("apply patch: message range [%d, %d) not found in branch %d", segment.StartIndex, segment.EndIndex, segment.BranchID)
		}
		change.Messages = append(append(change.Messages, sourceBranch.buildDescriptors(segment.StartIndex, segment.EndIndex)...), segment.NewMessages...)
	}
	return b.applyHistory(change)
}

// buildPatch returns the patch that sets a branch's history to the request's history. The branch already has the first
// identicalCount messages.
func (s *session) buildPatch(request *Request, identicalCount int) *historyPatch {
	patch := &historyPatch{Format: request.Wire.Format, KeepCount: identicalCount, Segments: []patchSegment{{BranchID: request.SourceBranchID, StartIndex: identicalCount, EndIndex: request.KeepCount}}}
	sourceBranch, indexByDigest := s.findPatchSource(request)
	var storedMessages []descriptor.Message
	if sourceBranch != nil {
		storedMessages = sourceBranch.buildDescriptors(0, len(sourceBranch.Messages))
	}
	previousRole := s.findBranch(request.SourceBranchID).lookupRole(request.KeepCount - 1)
	for i := range request.NewMessages {
		newMessage, lastSegment := &request.NewMessages[i], &patch.Segments[len(patch.Segments)-1]
		isMatch := func(j int) bool {
			return j < len(storedMessages) && isSameDescriptor(&storedMessages[j], newMessage, previousRole)
		}
		j, found := indexByDigest[newMessage.Digest]
		switch {
		case sourceBranch != nil && lastSegment.BranchID == sourceBranch.ID && lastSegment.NewMessages == nil && isMatch(lastSegment.EndIndex):
			lastSegment.EndIndex++
		case found && isMatch(j):
			patch.Segments = append(patch.Segments, patchSegment{BranchID: sourceBranch.ID, StartIndex: j, EndIndex: j + 1})
		default:
			lastSegment.NewMessages = append(lastSegment.NewMessages, *newMessage)
		}
		previousRole = resolveRole(previousRole, newMessage.Role)
	}
	return patch
}

// findPatchSource returns the branch that contains the most of the request's new messages, and the first index of each
// in that branch.
func (s *session) findPatchSource(request *Request) (sourceBranch *branch, indexByDigest map[wire.Digest]int) {
	if len(request.NewMessages) < minPatchMessages {
		return nil, nil
	}
	newDigests := make(map[wire.Digest]bool, len(request.NewMessages))
	for i := range request.NewMessages {
		newDigests[request.NewMessages[i].Digest] = true
	}
	for _, candidate := range s.branches {
		candidateIndexByDigest := map[wire.Digest]int{}
		for j, message := range slices.Backward(candidate.selectMessages(request.Wire.Format)) {
			if newDigests[message.Digest] {
				candidateIndexByDigest[message.Digest] = j
			}
		}
		if len(candidateIndexByDigest) > len(indexByDigest) {
			sourceBranch, indexByDigest = candidate, candidateIndexByDigest
		}
	}
	return sourceBranch, indexByDigest
}

// isSameDescriptor is false even for identical bytes if the settings or the parser changed after storedMessage was
// parsed.
func isSameDescriptor(storedMessage, newMessage *descriptor.Message, previousRole descriptor.Role) bool {
	hasSameContent := storedMessage.Digest == newMessage.Digest && storedMessage.Key == newMessage.Key && storedMessage.Weight == newMessage.Weight
	if !hasSameContent || resolveRole(previousRole, storedMessage.Role) != resolveRole(previousRole, newMessage.Role) {
		return false
	}
	return slices.EqualFunc(storedMessage.Calls, newMessage.Calls, hasSameTarget) && slices.EqualFunc(storedMessage.Slots, newMessage.Slots, hasSameForms)
}

func hasSameTarget(a, b descriptor.Call) bool { return a.Target == b.Target }

func hasSameForms(a, b descriptor.Slot) bool {
	return slices.EqualFunc(a.Forms, b.Forms, func(formA, formB descriptor.Form) bool {
		return formA.Kind == formB.Kind && formA.Sizes == formB.Sizes && formA.IsInherited == formB.IsInherited && bytes.Equal(formA.SpliceSpec, formB.SpliceSpec)
	})
}
