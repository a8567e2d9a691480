package pipeline

import (
	"unsafe"

	"github.com/secateur/secateur/internal/descriptor"
	"github.com/secateur/secateur/internal/wire"
)

// branch is one history of a session, with its replacements and its cache state.
type branch struct {
	branchState
	historyIndex
	// revision is the revision of the record being applied.
	revision   uint64
	ownerToken *byte
	// A copy of a branch shares arrays with the original, and may only append to an array until it owns that array.
	ownsHistory, ownsSlots bool
}

// branchState is the part of a branch that a snapshot stores.
type branchState struct {
	ID     uint64      `json:"id,omitempty"`
	Format wire.Format `json:"format"`
	// ParentID identifies the branch that this branch was forked from.
	ParentID *uint64 `json:"parent,omitempty"`
	// CacheKey is a hash of the inputs to the provider's cache other than the history, or 0 if unknown.
	CacheKey uint64 `json:"cache,omitempty"`
	// IsStaging is true if the branch buffers the pages of a history, whose target branch is unknown until the last
	// page.
	IsStaging bool `json:"staging,omitempty"`
	// IsSlidingWindow is true if the branch's requests have dropped results that had replacements.
	IsSlidingWindow bool `json:"slides,omitempty"`
	// InitialEnd is the history length at the first request. PreviousEnd is the length before the history last grew.
	InitialEnd  int `json:"firstEnd,omitempty"`
	PreviousEnd int `json:"previousEnd,omitempty"`

	Messages messageTable `json:"messages,omitempty"`
	Slots    []slot       `json:"slots,omitempty"`
	Calls    []call       `json:"calls,omitempty"`
	// HistoryRevision is the revision at which Messages last changed.
	HistoryRevision uint64 `json:"historyChanged"`
	// PendingRewrite is set between the pages of a history that replaces messages.
	PendingRewrite *pendingRewrite `json:"rewrite,omitempty"`

	// LastCacheAccessMs is the start time of the last request known to have accessed the cache, or 0.
	LastCacheAccessMs int64 `json:"clock"`
	// CacheTTLMs is the requested TTL of the cache, measured from LastCacheAccessMs, or 0.
	CacheTTLMs int64 `json:"cacheTtl"`

	// EditsVersion is the revision at which the edits last changed. The wire protocol calls it `version`.
	EditsVersion uint64 `json:"version"`
	// EditsResetRevision is the revision at which an edit last moved or was removed, which an incremental answer cannot
	// express.
	EditsResetRevision uint64 `json:"rebuilt"`
	// UnsentRounds holds the rounds that no caller has yet reported as sent to a model.
	UnsentRounds []unsentRound `json:"unsent,omitempty"`
	// Checkpoints describes the latest active rounds, oldest first. Format version 1 stores no checkpoints.
	Checkpoints []roundCheckpoint `json:"rounds,omitempty"`
	// CountedRequestHashes identifies the latest requests whose usage was counted.
	CountedRequestHashes []uint64 `json:"counted,omitempty"`

	DropBlock      bool               `json:"dropBlock"`
	ServerCleared  wire.ServerCleared `json:"serverCleared"`
	UsageTotals    usageTotals        `json:"meter"`
	TokenEstimator tokenEstimator     `json:"books,omitempty"`
	// BreakpointPlan is the plan of the latest request.
	BreakpointPlan breakpointPlan `json:"marking,omitempty"`
	// HasSkewWarning is true if the next answer must warn about an ignored timestamp.
	HasSkewWarning bool `json:"skewed,omitempty"`
	// ReportedConflicts holds the settings conflicts of the last request, so that each produces one warning.
	ReportedConflicts []string `json:"warned,omitempty"`
	// Decisions holds the latest decisions, oldest first.
	Decisions []*requestDecision `json:"decisions,omitempty"`
}

type message struct {
	Digest wire.Digest
	// PrefixDigest is the digest of the history up to and including this message.
	PrefixDigest                           wire.Digest
	Key                                    wire.Digest
	SizeBytes, Weight                      uint32
	ThinkingWeight                         int32
	HasThinking, IsTransient, IsCompaction bool
	// Role is never RoleImages, and RoleAssistantItem only where it continues a reply.
	Role descriptor.Role
}

type slot struct {
	descriptor.Slot
	MessageIndex uint32
	// CallIndex is the index of the call that produced the result, or -1.
	CallIndex   int32
	Replacement *slotReplacement
}

type call struct {
	descriptor.Call
	MessageIndex uint32
}

// findHistoryEnd returns the history length without trailing transient messages, which the next request omits.
func (b *branch) findHistoryEnd() int {
	endIndex := len(b.Messages)
	for endIndex > 0 && b.Messages[endIndex-1].IsTransient {
		endIndex--
	}
	return endIndex
}

var emptyDecision requestDecision

func (b *branch) lastDecision() *requestDecision {
	if len(b.Decisions) == 0 {
		return &emptyDecision
	}
	return b.Decisions[len(b.Decisions)-1]
}

func (b *branch) listDigests() []wire.Digest {
	digests := make([]wire.Digest, len(b.Messages))
	for i := range b.Messages {
		digests[i] = b.Messages[i].Digest
	}
	return digests
}

func (b *branch) estimateMemoryBytes() int {
	const decisionBytes = int(unsafe.Sizeof(requestDecision{})+unsafe.Sizeof(wire.Payback{})) + 64
	totalBytes := int(unsafe.Sizeof(*b)) + computeArrayBytes(b.Checkpoints) + computeArrayBytes(b.CountedRequestHashes) + b.heapBytes + len(b.Decisions)*decisionBytes +
		computeArrayBytes(b.Messages) + computeArrayBytes(b.Slots) + computeArrayBytes(b.Calls) +
		computeArrayBytes(b.replyStarts) + computeArrayBytes(b.turnStarts) + computeArrayBytes(b.mediaSlots)
	if b.PendingRewrite != nil {
		totalBytes += computeArrayBytes(b.PendingRewrite.DisplacedItems)
	}
	return totalBytes
}

func computeArrayBytes[T any](array []T) int {
	var element T
	return cap(array) * int(unsafe.Sizeof(element))
}
