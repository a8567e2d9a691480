package worker

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"strconv"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/zeebo/xxh3"

	"github.com/secateur/secateur/internal/engine"
	"github.com/secateur/secateur/internal/recallid"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/pipeline"
	"github.com/secateur/secateur/subjects"
)

// largeBodyBytes is the size above which the number of concurrent decodes is limited: a body that consists of tiny
// values decodes to tens of times its size.
const largeBodyBytes = 64 << 10

// sessionCall holds the state of one gateway request while the worker serves it.
type sessionCall struct {
	msg         *nats.Msg
	token       subjects.Token
	operation   string
	encoding    wire.Encoding
	arrivalTime time.Time
	nextCall    *sessionCall // in the session's queue
	// memberList is the encoded member list for the reply. It is set only if the client sent a stale tag.
	memberList string
	// usesAffinity is true if the client will send its next request to the session's preferred worker.
	usesAffinity bool

	// sessionID is the decoded token. session is nil until the state has been looked up.
	sessionID string
	session   *store.Session
	// requestID is the ID of a pre-request that was decoded successfully.
	requestID string
	// keyWarnings name the keys of a pre-request that have no effect.
	keyWarnings []string
	// needsSnapshot requests a snapshot after the answer, so that the next worker does not replay the log tail.
	needsSnapshot bool
	// answeredRequest is the pre-request, if it was answered. isResend is true if it resends a stored history from the
	// beginning.
	answeredRequest *wire.Request
	isResend        bool
	// visitor, if set, runs at the head of the queue instead of a request handler.
	visitor func(context.Context)
}

func (w *Worker) serveCall(call *sessionCall) {
	defer func() {
		if panicValue := recover(); panicValue != nil {
			w.cache.Remove(call.token)
			// Only the type is logged, because the panic value may contain message content.
			w.log.Error().Str("type", fmt.Sprintf("%T", panicValue)).Bytes("stack", debug.Stack()).Msg("recovered from a panic while serving a request")
			w.rejectCall(call, wire.Errorf(wire.CodeInternal, "internal error while serving the request; see the worker's log"))
		}
	}()
	ctx, cancel := context.WithDeadline(context.Background(), call.arrivalTime.Add(requestTimeout))
	defer cancel()
	if err := w.routeCall(ctx, call); err != nil {
		w.rejectCall(call, err)
	}
	if call.session == nil {
		return
	}
	w.repairBodies(ctx, call)
	if call.needsSnapshot {
		w.snapshotWriter.enqueue(call.session)
	}
	w.cacheSession(call)
}

func (w *Worker) routeCall(ctx context.Context, call *sessionCall) (err error) {
	switch {
	case call.isRecall():
		return w.handleRecall(ctx, call)
	case call.visitor != nil:
		call.visitor(ctx)
		return nil
	}
	if call.sessionID, err = call.token.Decode(); err != nil {
		return wire.Errorf(wire.CodeBadRequest, "%v", err)
	}
	switch {
	case ctx.Err() != nil:
		return wire.Errorf(wire.CodeOverloaded, "the request exceeded the timeout of %s in the session's queue", requestTimeout)
	case call.operation == "pre-request":
		return w.handlePreRequest(ctx, call)
	case call.operation == "outcome":
		return w.handleOutcome(ctx, call)
	}
	return w.handleReset(ctx, call)
}

func (w *Worker) handlePreRequest(ctx context.Context, call *sessionCall) error {
	var request wire.Request
	err := w.decodeBodyWith(call, func(data []byte) (err error) {
		request, call.keyWarnings, err = engine.DecodeRequest(call.encoding, data)
		return err
	})
	if err != nil {
		return err
	}
	if len(request.Messages) > wire.MaxHistoryMessages {
		return wire.Errorf(wire.CodeTooLarge, "the request has %d messages; the limit is %d", len(request.Messages), wire.MaxHistoryMessages)
	}
	if call.requestID = request.ID[:min(len(request.ID), wire.MaxNameBytes)]; request.Fragment != nil {
		return w.handleFragment(ctx, call, &request)
	}
	step, body, err := w.decideRequest(ctx, call, &request)
	if err != nil {
		return err
	}
	w.sendAnswer(call, &step.Answer, body)
	return nil
}

// decideRequest runs the engine on request, commits the resulting step, and returns the step and the encoded answer.
func (w *Worker) decideRequest(ctx context.Context, call *sessionCall, request *wire.Request) (step engine.Step, body []byte, err error) {
	clientProgress := sessionProgress{epoch: request.Epoch}
	if request.Revision != nil {
		clientProgress.revision = *request.Revision
	}
	w.inferTenant(call.sessionID, request)
	requestHash := xxh3.Hash(call.msg.Data)
	step, err = w.runTransaction(ctx, call, clientProgress, func(state *pipeline.State) (engine.Step, error) {
		if err := call.requestLostBodies(request); err != nil {
			return engine.Step{}, err
		}
		requestEngine := *w.engine()
		requestEngine.HandleGenerator = w.store.NewHandleGenerator(call.token)
		step, err := requestEngine.DecideRequestInPool(state, request, requestHash, time.Now().UnixMilli(), engine.PoolContext{
			SessionID: call.sessionID, LoadState: func(sessionID string) (*pipeline.State, error) { return w.loadSessionState(ctx, sessionID) },
		})
		if err == nil {
			step.Answer.Warnings = append(step.Answer.Warnings, call.keyWarnings...)
			// A round must not be committed if its answer cannot be sent.
			body, err = encodeAnswer(call.encoding, &step.Answer, w.computeMaxBodyBytes()-len(call.memberList))
		}
		return step, err
	})
	if request.HasMore {
		call.needsSnapshot = false
	}
	if err == nil {
		call.answeredRequest = request
		w.recordRequestConfig(request, call.arrivalTime)
		w.grantRecallAccess(ctx, call, request, &step.Answer)
	}
	return step, body, err
}

func (w *Worker) handleOutcome(ctx context.Context, call *sessionCall) error {
	var outcome wire.Outcome
	if err := w.decodeBody(call, &outcome); err != nil {
		return err
	}
	_, err := w.runTransaction(ctx, call, sessionProgress{outcome.Epoch, outcome.Revision}, func(state *pipeline.State) (engine.Step, error) {
		return w.engine().DecideOutcome(state, &outcome, time.Now().UnixMilli())
	})
	if err != nil {
		return err
	}
	w.sendAcknowledgement(call)
	return nil
}

func (w *Worker) handleReset(ctx context.Context, call *sessionCall) error {
	if len(call.msg.Data) > 0 {
		if err := w.decodeBody(call, &struct{}{}); err != nil {
			return err
		}
	}
	_, err := w.runTransaction(ctx, call, sessionProgress{}, func(state *pipeline.State) (engine.Step, error) {
		return w.engine().DecideReset(state, time.Now().UnixMilli()), nil
	})
	if err != nil {
		return err
	}
	call.needsSnapshot = true
	w.sendAcknowledgement(call)
	return nil
}

func (w *Worker) decodeBody(call *sessionCall, value any) error {
	return w.decodeBodyWith(call, func(data []byte) error { return call.encoding.Unmarshal(data, value) })
}

// decodeBodyWith calls unmarshal on the body of call, within the concurrency limit for large bodies.
func (w *Worker) decodeBodyWith(call *sessionCall, unmarshal func(data []byte) error) error {
	if len(call.msg.Data) > largeBodyBytes {
		w.decodeSlots <- struct{}{}
		defer func() { <-w.decodeSlots }()
	}
	if err := unmarshal(call.msg.Data); err != nil {
		return wire.Errorf(wire.CodeBadRequest, "cannot read the %s: %v", call.operation, err)
	}
	return nil
}

// sendAnswer replies to a pre-request, and publishes a copy without the view on the session's `projected` subject.
func (w *Worker) sendAnswer(call *sessionCall, answer *wire.Answer, body []byte) {
	w.metrics.observeCall(call, string(answer.Reason))
	header := selectContentTypeHeader(call.encoding)
	w.sendReply(call, header, body)
	var err error
	if answer.Messages != nil {
		answer.Messages = nil
		body, err = call.encoding.MarshalAnswer(*answer)
	}
	if call.msg.Reply != "" { // without a reply subject, the published copy is the client's only answer and keeps its handles
		body = recallid.MaskStubs(body)
	}
	if err == nil {
		w.publishMessage(call.token.Projected(), header, body)
	}
	for _, warning := range answer.Warnings {
		w.warnings.startWarning("answer").Str("session", call.formatSessionID()).Msg(warning)
	}
}

// sendAcknowledgement replies to an outcome or a reset with an empty object.
func (w *Worker) sendAcknowledgement(call *sessionCall) {
	w.metrics.observeCall(call, "ok")
	header, body := nats.Header{wire.HeaderRevision: {strconv.FormatUint(call.session.State.Revision(), 10)}}, "{}"
	if call.encoding == wire.Msgpack {
		header.Set(wire.HeaderContentType, wire.ContentTypeMsgpack)
		body = "\x80"
	}
	w.sendReply(call, header, []byte(body))
}

func (w *Worker) rejectCall(call *sessionCall, err error) {
	failure, ok := errors.AsType[*wire.Error](err)
	if !ok {
		failure = wire.Errorf(wire.CodeInternal, "%v", err)
	}
	w.metrics.observeCall(call, string(failure.Code))
	switch code := string(failure.Code); failure.Code {
	case wire.CodeBaseMismatch, wire.CodeMoved: // expected in the protocol, so not logged
	case wire.CodeOverloaded, wire.CodeUnavailable, wire.CodeStorageFull, wire.CodeDamaged, wire.CodeUpgrade:
		w.warnings.startWarning(code).Str("session", call.formatSessionID()).Str("code", code).Msg(failure.Message)
	default: // failure.Message may contain request content
		w.warnings.startWarning(code).Str("session", call.formatSessionID()).Str("code", code).Msg("rejected a request")
	}
	body, err := encodeFailure(call.encoding, *failure, call.requestID)
	if err != nil {
		return
	}
	w.sendReply(call, selectContentTypeHeader(call.encoding), body)
	// A gateway that sets no reply subject would otherwise wait until its timeout.
	if call.msg.Reply == "" && call.operation == "pre-request" && call.sessionID != "" {
		w.publishMessage(call.token.Projected(), selectContentTypeHeader(call.encoding), body)
	}
}

func (w *Worker) sendReply(call *sessionCall, header nats.Header, body []byte) {
	w.publishMessage(call.msg.Reply, addMemberListHeader(header, call.memberList), body)
}

func (w *Worker) publishMessage(subject string, header nats.Header, body []byte) {
	if subject == "" {
		return
	}
	if err := w.nc.PublishMsg(&nats.Msg{Subject: subject, Header: header, Data: body}); err != nil {
		w.warnings.startWarning("publish").Err(err).Msg("could not send an answer")
	}
}

func (w *Worker) computeMaxBodyBytes() int { return int(w.nc.MaxPayload()) - reservedHeaderBytes }
