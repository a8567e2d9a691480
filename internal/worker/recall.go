package worker

import (
	"context"
	"errors"

	"github.com/nats-io/nats.go"

	"github.com/secateur/secateur/internal/recall"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

const (
	// recallOperation is the operation of a recall request, whose subject has no session.
	recallOperation = "recall"
	// maxPendingRecalls bounds the recalls in flight. maxConcurrentRecalls is small because each running recall holds a
	// message of arbitrary size.
	maxPendingRecalls, maxConcurrentRecalls = 256, 4
	// recallOverheadBytes is the part of a reply that is reserved for the fields other than text and data.
	recallOverheadBytes = 4 << 10
)

// recallSemaphores limits the recalls that are admitted and the recalls that are executing.
type recallSemaphores struct{ admissionSlots, executionSlots chan struct{} }

func newRecallSemaphores() recallSemaphores {
	return recallSemaphores{make(chan struct{}, maxPendingRecalls), make(chan struct{}, maxConcurrentRecalls)}
}

// subscribeToRecall subscribes to the recall subject. A permission violation is logged and not returned.
func (w *Worker) subscribeToRecall(inbox chan *nats.Msg) error {
	err := w.subscribe(inbox, QueueGroup, subjects.Recall)
	if errors.Is(err, nats.ErrPermissionViolation) {
		w.log.Warn().Err(err).Msg("recall is disabled on this worker; grant its NATS user the permissions in roles.conf, and restart")
		lastIndex := len(w.subscriptions) - 1
		_ = w.subscriptions[lastIndex].Unsubscribe() // otherwise the server rejects the subscription on each reconnection
		w.subscriptions, err = w.subscriptions[:lastIndex], nil
	}
	return err
}

func (c *sessionCall) isRecall() bool { return c.msg.Subject == subjects.Recall }

// admitRecall starts serving call or rejects it, and never blocks. A recall bypasses the session queues, because a
// search itself waits in the queue of each session that it reads.
func (w *Worker) admitRecall(call *sessionCall) {
	select {
	case w.recallSemaphores.admissionSlots <- struct{}{}:
	default:
		w.rejectCall(call, wire.Errorf(wire.CodeOverloaded, "this worker has reached its limit of %d recalls in flight; try again shortly", maxPendingRecalls))
		return
	}
	w.backgroundTasks.Go(func() {
		w.recallSemaphores.executionSlots <- struct{}{}
		defer func() { <-w.recallSemaphores.executionSlots; <-w.recallSemaphores.admissionSlots }()
		w.serveCall(call)
	})
}

func (w *Worker) handleRecall(ctx context.Context, call *sessionCall) error {
	var request wire.RecallRequest
	if err := w.decodeBody(call, &request); err != nil {
		return err
	}
	finder := recall.Finder{Store: w.store, WithSession: w.visitSession}
	answer, err := finder.Recall(ctx, &request, w.computeMaxBodyBytes()-recallOverheadBytes)
	if err != nil {
		return err
	}
	body, err := call.encoding.Marshal(answer)
	if err != nil {
		return err
	}
	if len(body) > w.computeMaxBodyBytes() {
		return wire.Errorf(wire.CodeTooLarge, "the answer has %d bytes, and max_payload leaves %d", len(body), w.computeMaxBodyBytes())
	}
	w.metrics.observeCall(call, string(answer.Status))
	w.sendReply(call, selectContentTypeHeader(call.encoding), body)
	return nil
}

// visitSession calls readSession from the session's queue and waits for it, because a cached state may be read only by
// the call at the head of that queue.
func (w *Worker) visitSession(ctx context.Context, token subjects.Token, readSession func(*store.Session)) error {
	deadline, _ := ctx.Deadline()
	resultChannel := make(chan error, 1)
	visitCall := &sessionCall{msg: new(nats.Msg), token: token, operation: recallOperation, arrivalTime: deadline.Add(-requestTimeout)}
	visitCall.visitor = func(ctx context.Context) {
		err := error(wire.Errorf(wire.CodeInternal, "internal error during the recall search; see the worker's log"))
		defer func() { resultChannel <- err }()
		isCurrent, loadErr := w.catchUpSession(ctx, visitCall, sessionProgress{})
		if loadErr == nil && !isCurrent {
			loadErr = w.runStoreRead(ctx, visitCall, w.store.Verify)
		}
		if loadErr == nil {
			readSession(visitCall.session)
		}
		err = loadErr
	}
	if err := w.queues.enqueue(visitCall); err != nil {
		return err
	}
	return <-resultChannel
}

// grantRecallAccess authorizes the request's recall secret to search the branch in answer. A failure does not fail the
// request, and the next request retries.
func (w *Worker) grantRecallAccess(ctx context.Context, call *sessionCall, request *wire.Request, answer *wire.Answer) {
	if request.RecallSecret == "" || request.IsPeek || request.HasMore {
		return
	}
	var branchID uint64
	if answer.Branch != nil {
		branchID = answer.Branch.ID
	}
	if err := w.store.PutGrant(ctx, call.session, branchID, request.RecallSecret, request.Tenant); err != nil {
		w.warnings.startWarning("grant").Err(err).Str("session", call.formatSessionID()).Msg("could not grant recall access to the session")
	}
}
