package proxy

import (
	"bytes"
	"io"
	"net/http"
	"slices"
	"strconv"

	"github.com/secateur/secateur/client"
	"github.com/secateur/secateur/internal/gateway/contentcoding"
	"github.com/secateur/secateur/internal/gateway/provider"
	"github.com/secateur/secateur/internal/wire"
)

// A recoveryStrategy identifies a retry after a rejection. Each strategy is tried at most once per request.
type recoveryStrategy string

const (
	recoveryOverflow     recoveryStrategy = "overflow"
	recoveryLastAccepted recoveryStrategy = "last-accepted"
	recoveryOriginal     recoveryStrategy = "original"
	recoveryDropBlock    recoveryStrategy = "drop-block"
)

var recoveryStrategies = []recoveryStrategy{recoveryOverflow, recoveryLastAccepted, recoveryOriginal, recoveryDropBlock}

// maxErrorBytes bounds the part of a rejection's body that is read to find its cause.
const maxErrorBytes = 1 << 20

func isRejection(response *http.Response) bool {
	return slices.Contains([]int{http.StatusBadRequest, http.StatusRequestEntityTooLarge, http.StatusUnprocessableEntity}, response.StatusCode)
}

// RoundTrip sends the request, and runs a fallbackSequence if the provider rejects it.
func (x *exchange) RoundTrip(outbound *http.Request) (*http.Response, error) {
	if x.payload == nil {
		return x.options.Transport.RoundTrip(outbound)
	}
	response, err := x.sendAttempt(outbound, x.lastAttempt)
	if err != nil || x.view == nil || !isRejection(response) {
		return response, err
	}
	sequence := &fallbackSequence{exchange: x, template: outbound, initialStatus: response.StatusCode, response: response, attemptHashes: []uint64{x.lastAttempt.computeHash()}}
	if sequence.cause = readRejection(response); sequence.cause.IsTooLong {
		sequence.retryWithOverflowRound()
	} else {
		sequence.retryWithFallbacks()
	}
	return sequence.response, sequence.err
}

// A fallbackSequence runs the retries that follow a rejection (400, 413 or 422). A prompt that is too long triggers an
// overflow round. For any other cause the sequence tries the last accepted view, the caller's original bytes and
// drop_block, in that order. It skips an attempt whose bytes were already sent.
type fallbackSequence struct {
	*exchange
	template      *http.Request
	initialStatus int
	attemptHashes []uint64
	// cause is the cause of the latest rejection.
	cause provider.Rejection
	// response and err are returned to the caller. They hold the first rejection unless tryAttempt replaces it.
	response *http.Response
	err      error
}

// retryWithOverflowRound requests a round regardless of the cache state, and sends the resulting view.
func (s *fallbackSequence) retryWithOverflowRound() {
	if s.request.Peek || s.view.Degraded != nil {
		return
	}
	s.reportOutcome(client.Outcome{})
	branches := *s.request.Branches
	branches.Overflow = &client.Overflow{Tokens: s.cause.PromptTokens, Limit: s.cause.LimitTokens}
	view := s.projectView(branches)
	if view.Reason != client.ReasonPruned {
		s.reason = view.Reason
		_ = s.client.ReportLater(view, client.Outcome{}) // The view was never sent, so it did not affect the cache.
		return
	}
	if s.applyView(view); !s.tryAttempt(recoveryOverflow, s.lastAttempt) && s.cause.IsBoundThinking {
		s.tryAttempt(recoveryDropBlock, s.buildAttempt(view, true))
	}
}

// retryWithFallbacks tries the last accepted view, the caller's original bytes, and drop_block.
func (s *fallbackSequence) retryWithFallbacks() {
	hasThinkingError := s.cause.IsBoundThinking
	// If no message was edited, the added Secateur tool invalidated the thinking. That is not a rejected edit, so
	// rounds stay enabled.
	isCausedByAddedTool := hasThinkingError && s.options.AddsTools && s.lastAttempt.editedMessageCount == 0
	if isCausedByAddedTool && s.tryAttempt(recoveryDropBlock, s.buildAttempt(s.view, true)) {
		return
	}
	if !s.lastAttempt.isModified() {
		switch {
		case !hasThinkingError:
		case s.isPossiblyMissingEdits():
			s.tryAttempt(recoveryDropBlock, s.buildAttempt(s.view, true))
		default:
			s.eventLog.logThinkingRejection(s.request.Session)
		}
		return
	}
	tryFallback := func(strategy recoveryStrategy, view *client.View, dropBlock bool) bool {
		candidate := s.buildAttempt(view, dropBlock)
		candidate.isFallback = true
		if strategy == recoveryLastAccepted && !candidate.isModified() {
			strategy = recoveryOriginal
		}
		return s.tryAttempt(strategy, candidate)
	}
	acceptedView := s.view
	if s.view.Untried {
		branches := *s.request.Branches
		branches.Accepted = true
		if view := s.projectView(branches); view.Degraded == nil {
			acceptedView = view
		}
	}
	// drop_block is added to a view that was rejected only for its thinking, preferably the last accepted view.
	dropBlockView := s.view
	if tryFallback(recoveryLastAccepted, acceptedView, false) {
		return
	}
	acceptedHasThinkingError := s.cause.IsBoundThinking
	if acceptedHasThinkingError {
		hasThinkingError, dropBlockView = true, acceptedView
	}
	if !s.cause.IsTooLong && tryFallback(recoveryOriginal, nil, false) {
		return
	}
	if s.cause.IsBoundThinking && !acceptedHasThinkingError {
		hasThinkingError, dropBlockView = true, nil
	}
	if hasThinkingError {
		tryFallback(recoveryDropBlock, dropBlockView, true)
	}
}

// isPossiblyMissingEdits reports whether the thinking blocks may have been generated on edits that this request lacks.
func (s *fallbackSequence) isPossiblyMissingEdits() bool {
	wereEditsRolledBack := s.reason == wire.ReasonRestored || s.reason == wire.ReasonEditsRejected
	return s.view.Degraded != nil || wereEditsRolledBack || s.shouldDropThinking() || s.isSubAgent
}

// tryAttempt sends candidate and reports whether the result is final: a transport error, or any response other than a
// rejection.
func (s *fallbackSequence) tryAttempt(strategy recoveryStrategy, candidate attempt) (isFinal bool) {
	attemptHash := candidate.computeHash()
	if slices.Contains(s.attemptHashes, attemptHash) {
		return false
	}
	s.attemptHashes = append(s.attemptHashes, attemptHash)
	response, err := s.sendAttempt(s.template, candidate)
	isAccepted := err == nil && response.StatusCode/100 == 2
	s.metrics.retries.WithLabelValues(string(strategy), strconv.FormatBool(isAccepted)).Inc()
	if isFinal = err != nil || !isRejection(response); !isFinal {
		// Return this rejection only if the caller's original bytes are too long: an agent compacts on that error, and
		// aborts on any other rejection.
		if s.cause = readRejection(response); !s.cause.IsTooLong || candidate.isModified() {
			_ = response.Body.Close() // The remainder of the body is not needed.
			return false
		}
	}
	_ = s.response.Body.Close()
	s.response, s.err = response, err
	if isAccepted {
		s.lastAttempt, s.recovery = candidate, strategy
		if candidate.isFallback && s.view.Degraded == nil {
			s.reason = wire.ReasonEditsRejected
		}
		s.eventLog.logRecovery(s.request.Session, s.initialStatus, strategy)
	}
	return isFinal
}

// readRejection parses the cause of a rejection, and leaves response.Body readable from its start.
func readRejection(response *http.Response) provider.Rejection {
	rawBody, _ := io.ReadAll(io.LimitReader(response.Body, maxErrorBytes)) // The caller gets the same read error from response.Body.
	response.Body = struct {
		io.Reader
		io.Closer
	}{io.MultiReader(bytes.NewReader(rawBody), response.Body), response.Body}
	decoder, err := contentcoding.NewReader(response.Header.Get("Content-Encoding"), bytes.NewReader(rawBody))
	if err != nil {
		return provider.Rejection{}
	}
	defer decoder.Close()
	text, _ := io.ReadAll(io.LimitReader(decoder, maxErrorBytes)) // A partial body may be enough to classify.
	return provider.ParseRejection(text)
}
