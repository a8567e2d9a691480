package pipeline

import (
	"slices"

	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/wire"
)

func (s *session) buildPageAnswer(request *Request) wire.Answer {
	return wire.Answer{
		ID: request.Wire.ID, Reason: wire.ReasonPage, Edits: []wire.Edit{}, Warnings: []string{},
		Epoch: s.Epoch, Revision: s.Revision, Version: s.findBranch(trunkID).EditsVersion,
	}
}

func (s *session) buildAnswer(branch *branch, request *Request, decision *requestDecision) wire.Answer {
	if s.Group == GroupObserved {
		return buildObservedAnswer(s.buildDecisionAnswer(branch, request, decision))
	}
	return s.buildDecisionAnswer(branch, request, decision)
}

func (s *session) buildDecisionAnswer(branch *branch, request *Request, decision *requestDecision) wire.Answer {
	wireRequest, config := request.Wire, request.Settings
	answer := wire.Answer{
		ID: decision.ID, Reason: decision.Reason, CharsBefore: decision.CharsBefore, CharsAfter: decision.CharsAfter,
		Warnings: append([]string{}, decision.Warnings...), ColdAtMs: decision.ColdAtMs, Payback: decision.Payback.toWire(),
		Epoch: s.Epoch, Revision: decision.Revision, Version: branch.EditsVersion, Digest: branch.historyDigest().String(),
	}
	if wireRequest.Branch != nil {
		answer.Branch = &wire.BranchAnswer{ID: branch.ID, ViewVersion: branch.findCurrentView(), IsUnconfirmed: len(branch.UnsentRounds) > 0, CharsRemoved: max(0, branch.removedChars)}
		if decision.Forecast != nil {
			answer.Branch.Breakpoints = branch.buildBreakpoints(decision.Forecast.BreakpointPlan, config)
		}
		if request.supportsCapability(wire.CapabilityServerClearing) {
			answer.Branch.ServerClearing = branch.buildServerClearing()
		}
		for _, disabledCapability := range s.listDisabledCapabilities() {
			answer.Branch.DisabledCapabilities = append(answer.Branch.DisabledCapabilities, disabledCapability.Capability)
		}
	}
	var clientVersion uint64
	acceptsIncremental := wireRequest.IsIncremental && !wireRequest.IncludeView
	if acceptsIncremental && wireRequest.Epoch == s.Epoch && branch.canExtendClientEdits(wireRequest) {
		answer.IsIncremental, clientVersion = true, *wireRequest.Version
	}
	answer.Edits = branch.buildEdits(wireRequest.EditsFrom, clientVersion)
	if wireRequest.EditsChecksum != nil {
		answer.EditsChecksum = branch.editsChecksum
	}

	if config.Heartbeat != "" {
		answer.Heartbeat = &wire.Heartbeat{Every: config.Heartbeat}
	}
	if wireRequest.CallerEdits != nil {
		answer.Betas = listRequiredBetas(wireRequest.CallerEdits.Types)
	}
	hasCallerClearing := wireRequest.CallerEdits != nil && slices.Contains(wireRequest.CallerEdits.Types, wire.EditClearToolUses)
	if config.Mode != settings.ModeOff && config.Side == settings.SideServer && !hasCallerClearing && s.findPassthroughReason(request) == "" {
		answer.ContextManagement, answer.Betas = branch.buildOpenClawClearing(config, wireRequest.Tools), append(answer.Betas, wire.BetaContextManagement)
	}
	if branch.DropBlock && config.Model.BindsThinking {
		answer.DropBlock, answer.Betas = true, append(answer.Betas, wire.BetaThinkingBinding)
	}
	return answer
}

// canExtendClientEdits reports whether the client holds the edits of b at a version that an incremental answer can
// extend. The request must belong to the session's current epoch.
func (b *branch) canExtendClientEdits(request *wire.Request) bool {
	isSameBranch := request.Branch == nil || request.Branch.ID == b.ID
	if !isSameBranch || request.Version == nil {
		return false
	}
	isVersionInRange := b.EditsResetRevision <= *request.Version && *request.Version <= b.EditsVersion
	return isVersionInRange && (request.EditsChecksum == nil || *request.EditsChecksum == b.computeEditsChecksum(*request.Version))
}

var betaByEditType = map[string]string{wire.EditClearToolUses: wire.BetaContextManagement, wire.EditCompact: wire.BetaCompact}

func listRequiredBetas(editTypes []string) (betas []string) {
	for _, editType := range editTypes {
		if beta := betaByEditType[editType]; beta != "" && !slices.Contains(betas, beta) {
			betas = append(betas, beta)
		}
	}
	return betas
}

// buildOpenClawClearing returns the context management edit that OpenClaw sends on a direct route to Anthropic.
func (b *branch) buildOpenClawClearing(config *settings.Settings, offeredTools []string) *wire.ContextManagement {
	toolNames := slices.Clone(offeredTools)
	if len(config.Tools.Allow)+len(config.Tools.Deny) > 0 {
		seenTools := map[string]bool{}
		for i := range b.Calls {
			if tool := b.Calls[i].Tool; !seenTools[tool] {
				seenTools[tool], toolNames = true, append(toolNames, tool)
			}
		}
	}
	return &wire.ContextManagement{Edits: []wire.ClearToolUses{wire.NewOpenClawClearingEdit(config.Model.ContextWindow, config.Tools.ListExcludedTools(toolNames))}}
}
