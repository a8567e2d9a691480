package client

import (
	"iter"
	"slices"
	"time"

	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

// View is the pruned form of a history, to be sent to the model. Its messages, Betas and ContextManagement are shared
// with later views and must not be modified.
type View struct {
	// RequestID appears in the audit event of a round that this request started.
	RequestID string
	// Reason states why the request did or did not start a round.
	Reason Reason
	// Degraded is the error that prevented an answer from the pool, or nil. A degraded view has the previous edits on
	// the unchanged messages, and the previous ContextManagement, DropBlock and Betas. A rejection is an *[Error].
	Degraded error
	// CharsBefore and CharsAfter are the estimated sizes, or 0 in a degraded view.
	CharsBefore, CharsAfter int64
	// Warnings describes problems with the session's settings and the format of its messages. Callers should log them.
	Warnings []string

	// ContextManagement, if not nil, must be sent as the request's context_management.
	ContextManagement *ContextManagement
	// DropBlock tells the gateway to set thinking.block_binding.prefix_mismatch_behavior to "drop_block".
	DropBlock bool
	// Betas are the values that the anthropic-beta header must contain.
	Betas []string

	// ColdAt is the earliest time at which a round can run. It is set with ReasonWarm.
	ColdAt time.Time
	// Heartbeat is the interval recommended for the route, or the interval that the user configured.
	Heartbeat *Heartbeat
	// Payback is set under the payback policy.
	Payback *Payback

	// The remaining exported fields are set only for a request with Branches.

	// Branch is the ID of the branch that the request was assigned to.
	Branch uint64
	// Untried is true if no provider has accepted the latest edits yet.
	Untried bool
	// CharsRemoved is the number of characters that all edits remove, or 0 in a degraded view.
	CharsRemoved int64
	// Marks is the cache breakpoint plan and `Steering` the server-side clearing, each set only if `Branches.Can` lists
	// its capability. A degraded view has the previous values.
	Marks    *Marks
	Steering *Steering
	// GivenUp lists the capabilities that this session has disabled after failures. Warnings reports each reason once.
	GivenUp []Lever

	history [][]byte
	edits   []editedMessage

	// The following fields are used to report the outcome.
	token       subjects.Token
	requestTime time.Time
	isPeek      bool
	sessionPosition
	// roundVersion is the version of the latest round in edits.
	roundVersion uint64
	historyEnd   historyEnd
	// request is set only if it has Branches. isBacklogged is true once the view has been added to the session's
	// backlog.
	request                              *Request
	isBacklogged, isReported, isReleased bool
}

// Messages returns the history with the edits applied, in a new slice.
func (v *View) Messages() [][]byte {
	messages := slices.Clone(v.history)
	for _, edit := range v.edits {
		messages[edit.index] = edit.message
	}
	return messages
}

// Edited yields the messages that differ from the history, by ascending index.
func (v *View) Edited() iter.Seq2[int, []byte] {
	return func(yield func(int, []byte) bool) {
		for _, edit := range v.edits {
			if !yield(edit.index, edit.message) {
				return
			}
		}
	}
}

// BetaHeader returns the anthropic-beta header value to send: existingHeader merged with v.Betas.
func (v *View) BetaHeader(existingHeader string) string {
	return wire.MergeBetas(existingHeader, v.Betas)
}

func (v *View) applyAnswer(answer *wire.Answer, edits []editedMessage) {
	v.Reason, v.Warnings = answer.Reason, answer.Warnings
	v.CharsBefore, v.CharsAfter = answer.CharsBefore, answer.CharsAfter
	v.ContextManagement, v.DropBlock, v.Betas = answer.ContextManagement, answer.DropBlock, answer.Betas
	v.Heartbeat, v.Payback = answer.Heartbeat, answer.Payback
	if answer.ColdAtMs != 0 {
		v.ColdAt = time.UnixMilli(answer.ColdAtMs)
	}
	v.edits = edits
	v.sessionPosition = sessionPosition{answer.Epoch, answer.Revision, answer.Version}
	if branch := answer.Branch; branch != nil {
		v.Branch, v.roundVersion, v.Untried, v.CharsRemoved = branch.ID, branch.ViewVersion, branch.IsUnconfirmed, branch.CharsRemoved
		v.Marks, v.Steering, v.GivenUp = branch.Breakpoints, branch.ServerClearing, branch.DisabledCapabilities
	}
}

func (v *View) applyFallback(request *Request, diff *historyDiff, cause error) {
	previousState := diff.previousState
	v.Reason, v.Degraded = ReasonDegraded, cause
	v.edits, v.sessionPosition = diff.remapEdits(), previousState.sessionPosition
	if request.Branches != nil && diff.isFork() {
		// The edits belong to another conversation, in which this fork's newest results were old enough to prune.
		v.edits, _ = splitEdits(v.edits, len(v.history)-protectedTailMessages)
	}
	if v.Branch = previousState.branchID; len(v.edits) > 0 {
		v.roundVersion = previousState.roundVersion
	}
	// Another provider would reject Anthropic's fields.
	if newEndpoint(request.Route) != previousState.endpoint {
		return
	}
	v.DropBlock, v.Betas = previousState.dropBlock, previousState.betas
	if request.Branches != nil {
		v.applyCachedCapabilities(request.Branches.Can, diff)
	}
	if (request.CallerEdits != nil) == previousState.hasCallerEdits {
		v.ContextManagement = previousState.contextManagement
	}
}
