// Package pipeline makes the pruning decisions. It is pure: given a State and a Request, which includes the time, it
// returns a Step with a Record, an answer and audit events. A worker commits the Record before it answers, and
// replaying the records with State.Apply reproduces the state.
//
// A round is one committed pruning pass. It sets a replacement on each slot that it prunes, and the view is the history
// with those replacements applied.
//
// The package reads descriptors, never message bodies, so it supports every format. Gateways import package client
// instead.
package pipeline

import (
	"slices"

	"github.com/secateur/secateur/internal/descriptor"
	"github.com/secateur/secateur/internal/ledger"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/wire"
)

// State is the complete state of one session. The zero value is a new session.
//
// A decision never modifies a State, so concurrent reads are safe. However, a successor appends to the arrays of its
// predecessor, so only one successor of a State may be in use at a time.
type State struct{ session session }

// Request is a validated pre-request with descriptors for its new messages.
type Request struct {
	Wire     *wire.Request
	Settings *settings.Settings
	// SourceBranchID and KeepCount come from the Location that Locate returned. NewMessages describes the messages
	// after that prefix.
	SourceBranchID uint64
	KeepCount      int
	NewMessages    []descriptor.Message
	// RequestHash is a hash of the request as it was sent, or 0.
	RequestHash uint64
	// NowMs is the worker's current time, in Unix milliseconds.
	NowMs int64
	// FormerState is the session named by the request's `formerly` field. The caller sets it after a Step with
	// NeedsFormerSession.
	FormerState *State
	// DiscardsBodies is true if bodies are not stored, so that a handle cannot be recalled.
	DiscardsBodies bool
	// SessionID identifies the session. ParentState is the parent that a new session names, or nil if the parent could
	// not be loaded.
	SessionID   string
	ParentState *State
}

// Step is the result of a decision.
type Step struct {
	// NextState is the state after Record is committed.
	NextState *State
	// Record is nil if there is nothing to commit.
	Record *Record
	Answer wire.Answer
	// Events must be committed together with Record. Their session ID is not set.
	Events []wire.Event
	// Handles lists the handles in the stubs that Record sets.
	Handles []Handle
	// Usage is the outcome's usage, or nil if it was already counted.
	Usage *wire.Usage
	// BaselineUsage accompanies Usage and estimates the usage of the unmodified request.
	BaselineUsage *wire.Usage
	// PredictedUsage accompanies Usage in an observed session and estimates the usage with pruning applied.
	PredictedUsage *wire.Usage
	// Entries are ledger entries and must be committed together with Record. Their session ID is not set.
	Entries []ledger.Entry
	// NeedsFormerSession is true if nothing was decided because the request may belong to the session named by
	// `formerly`. If Request.FormerState was set, the request does belong to that session.
	NeedsFormerSession bool
	// Rejection is the *wire.Error that explains why nothing was decided for a request that allows branches.
	Rejection error
}

// Locate compares a request with the session, given the digests of its messages.
func (s *State) Locate(request *wire.Request, digests []wire.Digest) (Location, error) {
	return s.session.locateHistory(request, digests)
}

// Match is Locate for a request that allows no branches.
func (s *State) Match(request *wire.Request, digests []wire.Digest) (keepCount, knownCount int, err error) {
	location, err := s.Locate(request, digests)
	return location.KeepCount, location.KnownCount, err
}

// HasToolContent is descriptor.Message.HasToolContent for the stored message at messageIndex in branch branchID, which
// must exist.
func (s *State) HasToolContent(branchID uint64, messageIndex int) bool {
	branch := s.session.findBranch(branchID)
	return branch.findFirstCall(messageIndex) < branch.findFirstCall(messageIndex+1) ||
		slices.ContainsFunc(branch.Slots[branch.findFirstSlot(messageIndex):branch.findFirstSlot(messageIndex+1)], func(storedSlot slot) bool { return storedSlot.IsCountedResult() })
}

// ListTrimSizes returns currentSizes, followed by the other trim sizes of replacements that new messages may inherit.
func (s *State) ListTrimSizes(_ int, currentSizes descriptor.TrimSizes) []descriptor.TrimSizes {
	return s.session.listTrimSizes(currentSizes)
}

// Decide answers a request.
func (s *State) Decide(request *Request) Step {
	return s.completeStep(s.session.decideRequest(request))
}

// RecordOutcome records the result of a model request. It is idempotent.
func (s *State) RecordOutcome(outcome *wire.Outcome, nowMs int64) Step {
	return s.completeStep(s.session.decideOutcome(outcome, nowMs))
}

// Reset starts a new conversation without history, replacements, settings or cache state.
func (s *State) Reset(nowMs int64) Step { return s.session.reset(nowMs) }

// Restore removes all replacements and disables further pruning of the session.
func (s *State) Restore(nowMs int64) Step { return s.completeStep(s.session.restore(nowMs)) }

func (s *State) completeStep(step Step) Step {
	if step.Record == nil {
		step.NextState = s
	}
	return step
}

// Fork returns a copy that Apply can modify without affecting s. It takes constant time.
func (s *State) Fork() *State { return &State{*s.session.fork()} }

// Apply replays the session's next record onto s. After an error, s must be discarded.
func (s *State) Apply(record *Record) error { return s.session.applyRecord(record) }

// MarshalBinary encodes a snapshot. Equal states produce equal bytes. The caller adds the format version.
func (s *State) MarshalBinary() ([]byte, error) { return s.session.marshal() }

// UnmarshalBinary replaces s with the decoded snapshot.
func (s *State) UnmarshalBinary(data []byte) error { return s.session.unmarshal(data) }

// Revision counts the records that were applied.
func (s *State) Revision() uint64 { return s.session.Revision }

// Epoch identifies the conversation. A reset advances it.
func (s *State) Epoch() int64 { return s.session.Epoch }

// Config returns the settings that a request last supplied, or nil.
func (s *State) Config() *wire.Config { return s.session.Settings }

// Len returns the number of messages in the current branch.
func (s *State) Len() int { return len(s.session.findCurrentBranch().Messages) }

// TotalMessageCount returns the number of messages in all branches.
func (s *State) TotalMessageCount() int { return s.session.countMessages() }

// ListDigests returns the digest of each message in the current branch.
func (s *State) ListDigests() []wire.Digest { return s.session.findCurrentBranch().listDigests() }

// ListBranchDigests is ListDigests for branch branchID, if that branch exists.
func (s *State) ListBranchDigests(branchID uint64) (digests []wire.Digest, found bool) {
	if branch := s.session.findBranch(branchID); branch != nil {
		return branch.listDigests(), true
	}
	return nil, false
}

// EstimateMemoryBytes estimates the memory size of the state, in constant time.
func (s *State) EstimateMemoryBytes() int { return s.session.estimateMemoryBytes() }

// Summarize describes the state, with its latest decisions oldest first.
func (s *State) Summarize() Summary { return s.session.buildSummary(s.session.findCurrentBranch()) }

// SummarizeBranch is Summarize for branch branchID, if that branch exists.
func (s *State) SummarizeBranch(branchID uint64) (summary Summary, found bool) {
	if branch := s.session.findBranch(branchID); branch != nil {
		return s.session.buildSummary(branch), true
	}
	return Summary{}, false
}
