package client

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

// maxAttempts bounds the attempts of one call while other gateways keep changing the session.
const maxAttempts = 16

var errEditsChanged = errors.New("read paginated edits: the session's epoch or version changed between pages")

// exchange is the sequence of pool requests for one call.
type exchange struct {
	transport *transport
	token     subjects.Token
	diff      *historyDiff
	// baseRequest contains the fields that all requests of the call share.
	baseRequest wire.Request
	outcome     *wire.Outcome

	deadline time.Time
	// minPageTimeout is the minimum timeout of a page once the pool has answered.
	minPageTimeout time.Duration
	hasAnswer      bool

	// storedCount is the number of leading messages that the pool is assumed to have stored.
	storedCount int
	// isStoredCountUncertain is true if the pool may have stored more than storedCount messages.
	isStoredCountUncertain bool
	// pageWarnings are the distinct warnings in the answers to pages.
	pageWarnings []string
}

func (c *Client) newExchange(request *Request, view *View, snapshot sessionState, diff *historyDiff, deadline time.Time) *exchange {
	_, displacedEdits := splitEdits(diff.previousState.edits, diff.commonCount)
	exchange := &exchange{
		transport:              c.transport,
		token:                  view.token,
		diff:                   diff,
		deadline:               deadline,
		minPageTimeout:         c.timeout,
		storedCount:            diff.commonCount,
		isStoredCountUncertain: snapshot.isStale || len(snapshot.identities) == 0,
		baseRequest: wire.Request{
			ID:              view.RequestID,
			TimestampMs:     view.requestTime.UnixMilli(),
			Format:          request.Format,
			Messages:        wire.Messages{},
			Route:           request.Route,
			Config:          request.Config,
			ModelTable:      request.ModelTable,
			GatewayDefaults: request.Presumed,
			DropThinking:    request.DropThinking,
			CacheTTL:        request.CacheTTL,
			Tools:           request.Tools,
			RecallSecret:    request.RecallSecret,
			CallerEdits:     request.CallerEdits,
			IsPeek:          request.Peek,
			Tenant:          request.Tenant,
			Epoch:           snapshot.epoch,
			Revision:        new(max(snapshot.revision, snapshot.ackedRevision)),
			Version:         new(diff.previousState.version),
			IsIncremental:   snapshot.epoch != 0 && len(displacedEdits) == 0,
			EditsChecksum:   new(diff.previousState.editsChecksum),
		},
	}
	if request.ContextWindow != 0 {
		exchange.baseRequest.ContextWindow = new(request.ContextWindow)
	}
	if branches := request.Branches; branches != nil {
		exchange.baseRequest.Format += wire.BranchOptInSuffix
		exchange.baseRequest.Branch = &wire.BranchRequest{CacheKey: branches.Cache, ID: diff.previousState.branchID, AcceptedOnly: branches.Accepted, Overflow: branches.Overflow, LegacySession: branches.Formerly, ParentSession: branches.Parent, Capabilities: branches.Can}
	}
	// A pending outcome with Branch set can accompany only a request with Branches, and vice versa.
	if pendingOutcome := snapshot.pendingOutcome; pendingOutcome != nil && !request.Peek && (pendingOutcome.Branch == nil) == (request.Branches == nil) {
		exchange.outcome = pendingOutcome
	}
	return exchange
}

// run performs the exchange. On success it fills view and, except for a peek, commits the session's new state. On error
// it modifies neither.
func (x *exchange) run(ctx context.Context, session *session, view *View) error {
	answer, coveredCount, err := x.fetchAnswer(ctx)
	for attemptCount := 1; err != nil && attemptCount < maxAttempts && x.prepareRetry(err); attemptCount++ {
		answer, coveredCount, err = x.fetchAnswer(ctx)
	}
	if rejection, ok := errors.AsType[*wire.Error](err); ok && x.baseRequest.Branch != nil && strings.HasPrefix(rejection.Message, fmt.Sprintf("format is %q", x.baseRequest.Format)) {
		return fmt.Errorf("%w; if the format is correct, the worker's release does not support branches: upgrade the worker", err)
	} else if err != nil {
		return err
	}
	diff := x.diff
	var cachedEdits []editedMessage
	if answer.IsIncremental {
		cachedEdits = diff.previousState.edits
	}
	edits, err := mergeEdits(cachedEdits, answer.Edits, diff.messages[:coveredCount])
	if err != nil {
		return fmt.Errorf("apply the pool's edits: %w", err)
	}
	if coveredCount < len(diff.messages) {
		_, remainingEdits := splitEdits(diff.remapEdits(), coveredCount)
		edits = slices.Concat(edits, remainingEdits)
		answer.Warnings = append(answer.Warnings, fmt.Sprintf("the peek was too large to send: charsBefore and charsAfter cover only %d of %d messages", coveredCount, len(diff.messages)))
	}
	answer.Warnings = appendMissing(answer.Warnings, x.pageWarnings)
	view.applyAnswer(answer, edits)
	if x.baseRequest.IsPeek {
		return nil
	}
	editBytes := diff.previousState.editBytes
	if !answer.IsIncremental || len(answer.Edits) > 0 {
		editBytes = countEditBytes(edits)
	}
	editsSinceLength := len(diff.messages)
	if diff.previousState.editsChecksum == answer.EditsChecksum && diff.previousState.roundVersion == view.roundVersion && diff.commonCount >= diff.previousState.editsSinceLength {
		editsSinceLength = diff.previousState.editsSinceLength
	}
	session.commitState(&branchState{
		sessionPosition:   view.sessionPosition,
		identities:        diff.collectIdentities(view.Branch == diff.previousState.branchID),
		branchID:          view.Branch,
		roundVersion:      view.roundVersion,
		cacheKey:          x.cacheKey(),
		hasCallerEdits:    x.baseRequest.CallerEdits != nil,
		edits:             edits,
		editBytes:         editBytes,
		editsChecksum:     answer.EditsChecksum,
		editsSinceLength:  editsSinceLength,
		endpoint:          newEndpoint(x.baseRequest.Route),
		contextManagement: answer.ContextManagement,
		dropBlock:         answer.DropBlock,
		betas:             answer.Betas,
		breakpoints:       view.Marks,
		serverClearing:    view.Steering,
	}, x.outcome)
	return nil
}

func (x *exchange) cacheKey() string {
	if x.baseRequest.Branch == nil {
		return ""
	}
	return x.baseRequest.Branch.CacheKey
}

// fetchAnswer makes one attempt. It returns an answer with all pages of its edits, and the number of messages that the
// answer covers.
func (x *exchange) fetchAnswer(ctx context.Context) (*wire.Answer, int, error) {
	request, err := x.uploadHistory(ctx)
	if err != nil {
		return nil, 0, err
	}
	coveredCount := request.Base.Count + len(request.Messages)
	request.Outcome = x.outcome
	answer, err := x.sendRequest(ctx, &request, coveredCount)
	if err != nil {
		return nil, 0, err
	}
	if answer.IsIncremental && (!request.IsIncremental || answer.Epoch != request.Epoch) {
		return nil, 0, fmt.Errorf("validate answer: got incremental edits for epoch %d, but the client has no matching cached edits", answer.Epoch)
	}
	if !request.IsPeek {
		x.storedCount = coveredCount
	}
	for answer.MoreEditsFrom != 0 {
		if err := x.fetchNextEditPage(ctx, request, answer, coveredCount); err != nil {
			return nil, 0, err
		}
	}
	return answer, coveredCount, nil
}

// fetchNextEditPage requests the next page of edits and appends it to answer.
func (x *exchange) fetchNextEditPage(ctx context.Context, request wire.Request, answer *wire.Answer, coveredCount int) error {
	if !request.IsPeek {
		request.Base, request.Messages = x.diff.newBase(coveredCount), wire.Messages{}
	}
	if request.Branch != nil {
		request.Branch = &wire.BranchRequest{CacheKey: request.Branch.CacheKey, ID: request.Branch.ID, AcceptedOnly: request.Branch.AcceptedOnly, Capabilities: request.Branch.Capabilities}
	}
	request.IsPeek, request.Outcome, request.EditsFrom = true, nil, answer.MoreEditsFrom
	request.Epoch, request.Revision, request.IsIncremental = answer.Epoch, new(answer.Revision), answer.IsIncremental
	x.extendDeadline(maxBodyBytes)
	page, err := x.sendRequest(ctx, &request, coveredCount)
	if err != nil {
		return err
	}
	if page.Epoch != answer.Epoch || page.Version != answer.Version || page.IsIncremental != answer.IsIncremental {
		return errEditsChanged
	}
	if page.MoreEditsFrom != 0 && (page.MoreEditsFrom <= answer.MoreEditsFrom || page.MoreEditsFrom >= coveredCount) {
		return fmt.Errorf("read paginated edits: moreEditsFrom is %d, expected above %d and below %d", page.MoreEditsFrom, answer.MoreEditsFrom, coveredCount)
	}
	answer.Edits, answer.MoreEditsFrom = append(answer.Edits, page.Edits...), page.MoreEditsFrom
	return nil
}

// sendRequest sends one request. Unless the request has HasMore set, it verifies that the answer's digest is that of
// the first messageCount messages.
func (x *exchange) sendRequest(ctx context.Context, request *wire.Request, messageCount int) (*wire.Answer, error) {
	reply, err := x.transport.callPool(ctx, x.deadline, x.token, x.token.PreRequest(), request, countContentBytes(request))
	if err != nil {
		return nil, err
	}
	if !request.HasMore && reply.Digest != x.diff.lookUpPrefixDigest(messageCount).String() {
		return nil, fmt.Errorf("validate answer: history digest mismatch for the first %d messages", messageCount)
	}
	x.updatePosition(reply.Epoch, reply.Revision)
	if request.HasMore {
		x.pageWarnings = appendMissing(x.pageWarnings, reply.Warnings)
	}
	return &reply.Answer, nil
}

// appendMissing appends each element of additions that warnings does not contain.
func appendMissing(warnings, additions []string) []string {
	for _, warning := range additions {
		if !slices.Contains(warnings, warning) {
			warnings = append(warnings, warning)
		}
	}
	return warnings
}

// updatePosition records the epoch and revision that the pool reported. A new epoch invalidates the cached edits.
func (x *exchange) updatePosition(epoch int64, revision uint64) {
	if epoch != x.baseRequest.Epoch {
		x.baseRequest.Version, x.baseRequest.IsIncremental = new(uint64), false
	}
	x.baseRequest.Epoch, x.baseRequest.Revision, x.hasAnswer = epoch, &revision, true
}

// prepareRetry updates the exchange from err and reports whether another attempt can succeed.
func (x *exchange) prepareRetry(err error) bool {
	if rejection, ok := errors.AsType[*wire.Error](err); ok && rejection.Code == wire.CodeBaseMismatch && rejection.Known != nil {
		x.updatePosition(rejection.Known.Epoch, rejection.Known.Revision)
		x.storedCount = x.diff.findLongestCommonPrefix(rejection.Known.Bases)
		x.baseRequest.IsIncremental = false
		return true
	}
	// On ErrMaxPayload, the failed send has already updated transport.maxPayloadBytes.
	return errors.Is(err, nats.ErrMaxPayload) || errors.Is(err, errEditsChanged)
}
