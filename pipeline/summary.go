package pipeline

import "github.com/secateur/secateur/internal/wire"

// Summary describes a session for an operator. It contains no message content.
type Summary struct {
	Epoch        int64       `json:"epoch"`
	Revision     uint64      `json:"revision"`
	Version      uint64      `json:"version"`
	Format       wire.Format `json:"format"`
	MessageCount int         `json:"messages"`
	// Chars is the size estimate of the view.
	Chars int64 `json:"chars"`
	// LastCacheAccessMs is a Unix time, or 0 if unknown.
	LastCacheAccessMs int64                `json:"clock"`
	Config            *wire.Config         `json:"config"`
	DropBlock         bool                 `json:"dropBlock"`
	Replacements      []replacementSummary `json:"markers"`
	Decisions         []decisionSummary    `json:"decisions"`

	// BranchID identifies the branch that the preceding fields describe. Branches lists all branches except staging
	// branches.
	BranchID   uint64          `json:"branch"`
	Branches   []branchSummary `json:"branches"`
	IsRestored bool            `json:"restored"`
	// RejectingModels lists the models that rejected Secateur's changes and get no further rounds.
	RejectingModels      []string                  `json:"refusingModels"`
	DisabledCapabilities []wire.DisabledCapability `json:"givenUp"`
	// Group is the session's experiment group. The replacements of an observed session were never applied.
	Group Group `json:"group,omitempty"`
}

type branchSummary struct {
	ID               uint64  `json:"id"`
	ParentID         *uint64 `json:"parent,omitempty"`
	MessageCount     int     `json:"messages"`
	ReplacementCount int     `json:"markers"`
	Chars            int64   `json:"chars"`
	// LastRequestMs is a Unix time, or 0 if the branch has had no request.
	LastRequestMs int64 `json:"lastRequest"`
}

type replacementSummary struct {
	// ID is empty for an image or media reference outside any result.
	ID          string `json:"id"`
	Index       int    `json:"index"`
	Tool        string `json:"tool"`
	Action      string `json:"action"`
	CharsBefore int64  `json:"charsBefore"`
	CharsAfter  int64  `json:"charsAfter"`
}

type decisionSummary struct {
	ID          string        `json:"id"`
	TimestampMs int64         `json:"at"`
	Reason      wire.Reason   `json:"reason"`
	CharsBefore int64         `json:"charsBefore"`
	CharsAfter  int64         `json:"charsAfter"`
	ColdAtMs    int64         `json:"coldAt,omitempty"`
	Payback     *wire.Payback `json:"payback,omitempty"`
}

func (s *session) buildSummary(branch *branch) Summary {
	summary := Summary{
		Epoch: s.Epoch, Revision: s.Revision, Version: branch.EditsVersion, Format: branch.Format, MessageCount: len(branch.Messages),
		Chars: branch.countViewChars(false), LastCacheAccessMs: branch.LastCacheAccessMs, Config: s.Settings, DropBlock: branch.DropBlock,
		Replacements: []replacementSummary{}, Decisions: []decisionSummary{},
		BranchID: branch.ID, Branches: []branchSummary{}, IsRestored: s.IsRestored, RejectingModels: []string{},
		DisabledCapabilities: append([]wire.DisabledCapability{}, s.listDisabledCapabilities()...), Group: s.Group,
	}
	for _, listedBranch := range s.branches {
		if !listedBranch.IsStaging {
			summary.Branches = append(summary.Branches,
				branchSummary{listedBranch.ID, listedBranch.ParentID, len(listedBranch.Messages), listedBranch.replacementCount, listedBranch.countViewChars(false), listedBranch.lastDecision().TimestampMs})
		}
	}
	for _, constraint := range s.ModelConstraints {
		if constraint.RejectsEdits {
			summary.RejectingModels = append(summary.RejectingModels, constraint.Model)
		}
	}
	for i := range branch.Slots {
		slot := &branch.Slots[i]
		if slot.Replacement == nil {
			continue
		}
		slotSummary := replacementSummary{
			Index: int(slot.MessageIndex), Tool: branch.resolveToolName(slot), Action: slot.Replacement.Action.String(),
			CharsBefore: int64(slot.Weight), CharsAfter: slot.computeViewWeight(),
		}
		if slot.isResult() {
			slotSummary.ID = branch.buildResultID(i)
		}
		summary.Replacements = append(summary.Replacements, slotSummary)
	}
	for _, decision := range branch.Decisions {
		summary.Decisions = append(summary.Decisions, decisionSummary{decision.ID, decision.TimestampMs, decision.Reason, decision.CharsBefore, decision.CharsAfter, decision.ColdAtMs, decision.Payback.toWire()})
	}
	return summary
}
