package pipeline

import (
	"slices"

	"github.com/secateur/secateur/internal/wire"
)

const maxModelConstraints = 16

// modelConstraint is a restriction of a model, observed in the provider's responses.
type modelConstraint struct {
	Model string `json:"model"`
	// RejectsEdits is true if the provider rejected a request because of Secateur's changes.
	RejectsEdits  bool `json:"refuses,omitempty"`
	BindsThinking bool `json:"bindsThinking,omitempty"`
}

func (s *session) findModelConstraint(model string) modelConstraint {
	if i := slices.IndexFunc(s.ModelConstraints, func(constraint modelConstraint) bool { return constraint.Model == model }); i >= 0 {
		return s.ModelConstraints[i]
	}
	return modelConstraint{Model: model}
}

func (s *session) setModelConstraint(newConstraint modelConstraint) {
	otherConstraints := slices.DeleteFunc(slices.Clone(s.ModelConstraints), func(constraint modelConstraint) bool { return constraint.Model == newConstraint.Model })
	s.ModelConstraints = appendLatest(otherConstraints, newConstraint, maxModelConstraints)
}

// findPassthroughReason returns the reason why no new change may be made to request, or "".
func (s *session) findPassthroughReason(request *Request) wire.Reason {
	switch {
	case s.IsRestored:
		return wire.ReasonRestored
	case s.findModelConstraint(request.modelName()).RejectsEdits:
		return wire.ReasonEditsRejected
	case s.Group == GroupControl:
		return wire.ReasonControl
	case request.Settings.IsObserveOnly && s.Group != GroupObserved:
		return wire.ReasonObserved
	}
	return ""
}

// applyModelConstraints returns request with its settings adjusted to the session's model constraints.
func (s *session) applyModelConstraints(request *Request) *Request {
	if request.Settings.Model.BindsThinking || !s.findModelConstraint(request.modelName()).BindsThinking {
		return request
	}
	constrainedRequest, config := *request, *request.Settings
	constrainedRequest.Settings, config.Model.BindsThinking = &config, true
	return &constrainedRequest
}

func (r *Request) modelName() string {
	if r.Wire.Route == nil {
		return ""
	}
	return r.Wire.Route.Model
}

// planOverflowRound plans a round for a prompt that the provider rejected as too long, unless the round would free too
// few characters.
func (b *branch) planOverflowRound(request *Request, estimate *cacheEstimate, decision *requestDecision) []replacementChange {
	overflow, config := request.Wire.Branch.Overflow, request.Settings
	scope, skipReason := b.findPruneRange(config)
	if decision.Reason = skipReason; skipReason != "" {
		return nil
	}
	maxRetainedRatio := 1 - minPromptSavingRatio // the fraction of the prompt that may remain
	if 0 < overflow.Limit && overflow.Limit < overflow.Tokens {
		maxRetainedRatio = float64(overflow.Limit) / float64(overflow.Tokens)
	}
	maxChars := int64(maxRetainedRatio * float64(decision.CharsBefore))
	// The limit that the provider reports is more accurate than the model table's window.
	overflowConfig := *config
	overflowConfig.WindowTokens, overflowConfig.MinPrunableChars = max(1, min(config.WindowTokens, maxChars/openClawCharsPerToken)), 0
	scope.settings = &overflowConfig
	planChanges := func(scope pruneRange) (changes []replacementChange, isSufficient bool) {
		switch {
		case estimate.usesServerClearing:
			changes = planServerClearing(scope, request.Wire.Tools)
		case config.IsCostBased():
			changes = planStubs(scope)
		default:
			changes = planTrimAndClear(scope, decision.CharsBefore)
		}
		return changes, len(changes) > 0 && b.buildEvent(changes, decision.CharsBefore).CharsAfter <= maxChars
	}
	if changes, isSufficient := planChanges(estimate.selectEditableRange(scope)); isSufficient {
		if config.IsCostBased() {
			decision.Payback = b.computePaybackMetrics(estimate.countRemovableTokens(estimate.selectEditableRange(scope)), config, estimate, decision)
			decision.Payback.Trigger = "overflow"
		}
		return changes
	}
	decision.Reason = wire.ReasonBelowMinimum
	if _, isSufficient := planChanges(scope); isSufficient {
		decision.Reason = wire.ReasonBoundThinking
	}
	return nil
}

// restore removes all replacements and disables further pruning of the session.
func (s *session) restore(nowMs int64) Step {
	if s.IsRestored {
		return Step{}
	}
	tx := s.beginTransaction(nowMs, false)
	tx.currentMutation.IsRestore = true
	tx.session.IsRestored = true
	for _, branch := range s.branches {
		if branch.replacementCount > 0 || len(branch.Checkpoints) > 0 {
			tx.selectBranch(branch.ID, nil)
			// Thinking blocks generated on a pruned view are invalid for the unpruned history.
			tx.rollBackRounds(&rollback{DropBlock: tx.DropBlock || tx.lastThinkingIndex() >= 0}, wire.CauseRestored, "", nowMs)
		}
	}
	return tx.buildStep()
}
