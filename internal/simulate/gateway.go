package simulate

import (
	"cmp"
	"errors"
	"strconv"

	"github.com/secateur/secateur/internal/engine"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/pipeline"
)

// gateway is a pruner that sends the engine the same requests that the proxy would send to a worker.
type gateway struct {
	engine  engine.Engine
	session *preparedSession
	// isAuto simulates `secateur run`, which supports the capabilities and offers the recall tool.
	isAuto bool
	// primarySession receives every new conversation. overflowSession receives the conversations whose branch was
	// evicted.
	primarySession, overflowSession *poolSession
	requestCount                    int
	answer                          wire.Answer
}

// poolSession is the state that a worker would hold for one session ID.
type poolSession struct {
	state *pipeline.State
	// conversationCount counts the conversations that were moved to this session.
	conversationCount int
}

func newPoolSession() *poolSession { return &poolSession{state: new(pipeline.State)} }

// maxOverflowConversations is below the pool's branch limit, so that an overflow session has capacity for forks.
const maxOverflowConversations = 16

// acquireOverflowSession returns a session for a conversation whose branch the pool has evicted. Resending the
// conversation to the same session would evict the next branch, and every request would then carry a full history.
func (g *gateway) acquireOverflowSession() *poolSession {
	if g.overflowSession == nil || g.overflowSession.conversationCount == maxOverflowConversations {
		g.overflowSession = newPoolSession()
	}
	g.overflowSession.conversationCount++
	return g.overflowSession
}

func newGatewayFactory(mode string) func(*preparedSession, *Options) pruner {
	return func(prepared *preparedSession, options *Options) pruner {
		return &gateway{engine: engine.Engine{Defaults: options.buildSettings(mode)}, session: prepared, isAuto: mode == settings.ModeAuto, primarySession: newPoolSession()}
	}
}

func (g *gateway) prune(requestPrompt *prompt) (hasRound bool, events []wire.Event, err error) {
	requestPrompt.view.session = cmp.Or(requestPrompt.view.session, g.primarySession)
	step, err := g.callEngine(requestPrompt, requestPrompt.sharedPrefix)
	if wireError, ok := errors.AsType[*wire.Error](err); ok && wireError.Code == wire.CodeBaseMismatch {
		requestPrompt.view.session = g.acquireOverflowSession()
		step, err = g.callEngine(requestPrompt, nil)
	}
	if err != nil {
		return false, nil, err
	}
	requestPrompt.view.session.state, g.answer = step.NextState, step.Answer
	promptView, branch := requestPrompt.view, g.answer.Branch
	if promptView.branch, promptView.version, promptView.breakpointPlan = branch.ID, g.answer.Version, (wire.BreakpointPlan{}); branch.Breakpoints != nil {
		promptView.breakpointPlan = *branch.Breakpoints
	}
	for _, capability := range branch.DisabledCapabilities {
		g.session.addNote("auto disabled the capability %q, because the simulated usage contradicted its expected effect", capability)
	}
	err = promptView.applyEdits(requestPrompt.history, &g.answer, g.session.parser)
	promptView.applyServerClearing(requestPrompt.history, branch.ServerClearing)
	return g.answer.Reason == wire.ReasonPruned, step.Events, err
}

func (g *gateway) callEngine(requestPrompt *prompt, base *history) (engine.Step, error) {
	g.requestCount++
	request := wire.Request{
		ID: strconv.Itoa(g.requestCount), TimestampMs: requestPrompt.StartedAtMs, Format: g.session.format + wire.BranchOptInSuffix, Messages: wire.Messages{},
		Base:  &wire.Base{Count: base.len(), Digest: base.lastValue().prefixDigest.String()},
		Route: &wire.Route{Provider: requestPrompt.Provider, Model: requestPrompt.Model}, ContextWindow: &requestPrompt.windowTokens, CacheTTL: requestPrompt.cacheTTL,
		Epoch: requestPrompt.view.session.state.Epoch(), Version: new(requestPrompt.view.version), IsIncremental: base != nil,
		Branch: &wire.BranchRequest{ID: requestPrompt.view.branch, CacheKey: requestPrompt.Model},
	}
	if g.isAuto {
		request.Tools, request.Branch.Capabilities = []string{recallTool}, requestPrompt.capabilities
	}
	for _, node := range requestPrompt.history.listPrefixesAfter(base.len()) {
		request.Messages = append(request.Messages, node.value.raw)
	}
	return g.engine.DecideRequest(requestPrompt.view.session.state, &request, 0, requestPrompt.StartedAtMs)
}

func (g *gateway) reportOutcome(requestPrompt *prompt, usage *wire.Usage) error {
	answer := &g.answer
	outcome := wire.Outcome{
		ID: answer.ID, Success: new(usage != nil), StartedAtMs: requestPrompt.StartedAtMs, Usage: usage,
		Epoch: answer.Epoch, Revision: answer.Revision, Version: new(answer.Version),
		Branch: &wire.BranchOutcome{ID: answer.Branch.ID, ViewVersion: answer.Branch.ViewVersion, Model: requestPrompt.Model, IsComplete: usage != nil},
	}
	if clearedEffect := requestPrompt.view.clearedResults.lastValue().cumulativeEffect; usage != nil && clearedEffect.clearedResultCount > 0 {
		outcome.ServerCleared = &wire.ServerCleared{ToolUses: clearedEffect.clearedResultCount, InputTokens: requestPrompt.convertToTokens(clearedEffect.removedWeight)}
	}
	step, err := g.engine.DecideOutcome(requestPrompt.view.session.state, &outcome, requestPrompt.StartedAtMs)
	if err == nil {
		requestPrompt.view.session.state = step.NextState
	}
	return err
}
