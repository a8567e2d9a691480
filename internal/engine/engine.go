// Package engine turns a wire request into a decision: Engine validates the request, parses its new messages and calls
// the pipeline, and returns a Step to commit. Like the pipeline, the engine is pure, so the worker and the simulator
// run the same code.
package engine

import (
	"cmp"
	"strings"

	"github.com/secateur/secateur/internal/format"
	"github.com/secateur/secateur/internal/ledger"
	"github.com/secateur/secateur/internal/recallid"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/pipeline"
)

// Engine holds the configuration that all sessions share. The zero value is usable.
type Engine struct {
	Defaults settings.Defaults
	// OmitTargets excludes all message content from records and snapshots. Stubs then name no target.
	OmitTargets bool
	// HandleGenerator supplies the randomness for the handles in stubs. A worker sets a new one for each request.
	HandleGenerator recallid.Generator
}

// Step is a decision, with the messages that it adds to the session.
type Step struct {
	// NextState is the session's state after Record is committed.
	NextState *pipeline.State
	// Record is nil if there is nothing to commit.
	Record *pipeline.Record
	Answer wire.Answer
	// Events must be committed together with Record. Their session ID is not set.
	Events []wire.Event
	Bodies []Body
	// Handles must be indexed before Record is committed. They are valid for the tenant HandlesTenant.
	Handles       []pipeline.Handle
	HandlesTenant string
	// Entries are ledger entries, and must be committed in the same write as Record.
	Entries []ledger.Entry
	// Usage is the token usage of an outcome, or nil if it was already counted.
	Usage *wire.Usage
	// BaselineUsage is what the provider would have counted without edits. PredictedUsage, in an observe-only session,
	// is what it would have counted with the mode applied.
	BaselineUsage, PredictedUsage *wire.Usage
}

// Body is a message as the gateway sent it.
type Body struct {
	Digest wire.Digest
	Data   []byte
}

func newStep(pipelineStep pipeline.Step) Step {
	return Step{NextState: pipelineStep.NextState, Record: pipelineStep.Record, Answer: pipelineStep.Answer, Events: pipelineStep.Events, Entries: pipelineStep.Entries, Usage: pipelineStep.Usage,
		BaselineUsage: pipelineStep.BaselineUsage, PredictedUsage: pipelineStep.PredictedUsage}
}

// DecideRequest decides a pre-request that has no fragment. requestHash is a hash of the request's bytes that
// identifies a retry, or 0. Errors are *wire.Error.
func (e *Engine) DecideRequest(state *pipeline.State, originalRequest *wire.Request, requestHash uint64, nowMs int64) (Step, error) {
	return e.DecideRequestInPool(state, originalRequest, requestHash, nowMs, PoolContext{LoadState: func(string) (*pipeline.State, error) { return new(pipeline.State), nil }})
}

// PoolContext gives a decision access to the other sessions of a pool.
type PoolContext struct {
	// SessionID identifies the request's session. LoadState reads another session that the request names.
	SessionID string
	LoadState func(sessionID string) (*pipeline.State, error)
}

// DecideRequestInPool is DecideRequest with access to other sessions. It validates the request, locates its branch,
// resolves the settings, parses the messages that the session does not yet have, and calls the pipeline. If the
// pipeline needs the state of the session in branch.formerly, that state is loaded and the pipeline is called again.
func (e *Engine) DecideRequestInPool(state *pipeline.State, originalRequest *wire.Request, requestHash uint64, nowMs int64, poolContext PoolContext) (Step, error) {
	request := *originalRequest
	formatName, allowsBranches := strings.CutSuffix(string(request.Format), wire.BranchOptInSuffix)
	if request.Format, request.Branch = cmp.Or(wire.Format(formatName), wire.FormatOpenClaw), nil; allowsBranches {
		request.Branch = cmp.Or(originalRequest.Branch, &wire.BranchRequest{})
	}
	if err := validateRequest(&request); err != nil {
		return Step{}, err
	}
	if request.Route != nil && request.Route.Auth == settings.AuthToken {
		request.Route = new(*request.Route)
		request.Route.Auth = settings.AuthOAuth
	}
	e.Defaults.OverrideGatewayDefaults(&request)
	digests := computeDigests(request.Messages)
	location, err := state.Locate(&request, digests)
	if err != nil {
		return Step{}, err
	}
	keepCount, knownCount := location.KeepCount, location.KnownCount
	resolvedSettings := e.Defaults.Resolve(cmp.Or(request.Config, state.Config()), &request)
	if resolvedSettings.Mode == settings.ModeAuto && settings.IsRecall("", request.Tools...) {
		resolvedSettings.HandleGenerator = new(e.HandleGenerator)
	}
	trimSizes := state.ListTrimSizes(keepCount, resolvedSettings.TrimSizes)
	newParser := func() *format.Parser {
		return &format.Parser{Format: request.Format, TrimSizes: trimSizes, OmitTargets: e.OmitTargets}
	}
	descriptors, err := parseMessages(newParser, request.Messages[knownCount:], digests[knownCount:], keepCount)
	if err != nil {
		return Step{}, err
	}
	warnings := listValueWarnings(&request, state, location, descriptors)
	pipelineRequest := &pipeline.Request{Wire: &request, Settings: &resolvedSettings, SourceBranchID: location.BranchID, KeepCount: keepCount, NewMessages: descriptors, RequestHash: requestHash, NowMs: nowMs, SessionID: poolContext.SessionID}
	pipelineRequest.DiscardsBodies = e.OmitTargets
	if request.Branch != nil && request.Branch.ParentSession != "" && state.Epoch() == 0 {
		pipelineRequest.ParentState, _ = poolContext.LoadState(request.Branch.ParentSession) // on failure, the holdout group is derived from the parent's ID
	}
	pipelineStep := state.Decide(pipelineRequest)
	if pipelineStep.NeedsFormerSession {
		if pipelineRequest.FormerState, err = poolContext.LoadState(request.Branch.LegacySession); err != nil {
			return Step{}, err
		}
		if pipelineStep = state.Decide(pipelineRequest); pipelineStep.NeedsFormerSession {
			return Step{}, wire.Errorf(wire.CodeMoved, "the conversation's edits are in the session that branch.formerly names; send the request to that session")
		}
	}
	if pipelineStep.Rejection != nil {
		return Step{}, pipelineStep.Rejection
	}
	step := newStep(pipelineStep)
	step.Answer.Warnings = append(step.Answer.Warnings, warnings...)
	step.Handles, step.HandlesTenant = pipelineStep.Handles, request.Tenant
	if step.Record != nil {
		step.Bodies = make([]Body, len(descriptors))
		for i := range descriptors {
			step.Bodies[i] = Body{digests[knownCount+i], request.Messages[knownCount+i]}
		}
	}
	if request.IncludeView {
		if step.Answer.Messages, err = wire.ApplyEdits(request.Messages, step.Answer.Edits); err != nil {
			return Step{}, wire.Errorf(wire.CodeInternal, "%v", err)
		}
	}
	return step, nil
}

// DecideOutcome validates outcome and returns the step that records it. Errors are *wire.Error.
func (e *Engine) DecideOutcome(state *pipeline.State, outcome *wire.Outcome, nowMs int64) (Step, error) {
	if err := validateOutcome(outcome); err != nil {
		return Step{}, wire.Errorf(wire.CodeBadRequest, "%v", err)
	}
	return newStep(state.RecordOutcome(outcome, nowMs)), nil
}

// DecideReset returns the step that starts a new conversation.
func (e *Engine) DecideReset(state *pipeline.State, nowMs int64) Step {
	return newStep(state.Reset(nowMs))
}

// DecideRestore returns the step that restores the session's pruned results and disables further pruning.
func (e *Engine) DecideRestore(state *pipeline.State, nowMs int64) Step {
	return newStep(state.Restore(nowMs))
}
