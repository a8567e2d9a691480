package client

import (
	"context"
	"errors"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/secateur/secateur/subjects"
)

// errWorkerUnresponsive reports that a worker has replied to neither a request nor a ping. The worker may still reply
// later.
var errWorkerUnresponsive = errors.New("the worker replied to neither the request nor a ping")

const (
	// The watchdog pings a worker that has not replied within 1/watchdogDivisor of the time until the deadline.
	watchdogDivisor = 3
	// largeUploadTimeoutFactor multiplies the ping's timeout if the request exceeds smallUploadBytes.
	largeUploadTimeoutFactor = 3
)

// failoverRequest sends one request to the session's preferred worker, then to the other workers in rendezvous order,
// and finally to the queue group.
type failoverRequest struct {
	*transport
	token   subjects.Token
	subject string
	data    []byte

	results chan attemptResult
	// triedWorkers ends with the current target, which is nil for the queue group.
	triedWorkers []*workerState
	// outstandingCount is the number of sent copies of the request that may still reference data.
	outstandingCount int
	watchdog         *time.Timer
}

// run returns the first reply. ctx must end at deadline, and the caller must cancel it after run returns.
func (f *failoverRequest) run(ctx context.Context, deadline time.Time) (*nats.Msg, error) {
	defer f.stopWatchdog()
	for err := f.tryNextWorker(ctx, deadline); ; {
		if err != nil {
			return nil, err
		}
		currentWorker := f.triedWorkers[len(f.triedWorkers)-1]
		var result attemptResult
		select {
		case result = <-f.results:
		case <-ctx.Done():
			result = attemptResult{worker: currentWorker, err: context.Cause(ctx)}
		}
		switch {
		case result.err == nil:
			f.outstandingCount--
			f.router.updateMemberList(result.msg)
			return result.msg, nil
		case ctx.Err() != nil:
			if errors.Is(ctx.Err(), context.DeadlineExceeded) {
				f.router.markUnreachable(currentWorker)
			}
			return nil, context.Cause(ctx)
		case result.worker != currentWorker: // a late error from a worker that was already abandoned
		case currentWorker == nil:
			return nil, result.err
		case errors.Is(result.err, errWorkerUnresponsive):
			// A reset is not resent: a paused worker that processes its copy later would end the next conversation.
			if f.router.markUnreachable(currentWorker); f.subject != f.token.Reset() {
				err = f.tryNextWorker(ctx, deadline)
			}
		case errors.Is(result.err, nats.ErrNoResponders), errors.Is(result.err, errReconnected):
			f.outstandingCount--
			f.router.markUnreachable(currentWorker)
			err = f.tryNextWorker(ctx, deadline)
		default:
			return nil, result.err
		}
	}
}

func (f *failoverRequest) tryNextWorker(ctx context.Context, deadline time.Time) error {
	f.stopWatchdog()
	worker, header := f.router.selectWorker(f.token, f.triedWorkers)
	request := &nats.Msg{Subject: f.subject, Header: header, Data: f.data}
	if worker != nil {
		request.Subject = worker.name.Subject(f.subject)
	}
	// Send at most one duplicate, because a slow link may be the cause of the delay.
	if worker != nil && f.outstandingCount == 0 {
		f.startWatchdog(ctx, worker, time.Until(deadline)/watchdogDivisor)
	}
	f.triedWorkers = append(f.triedWorkers, worker)
	f.outstandingCount++
	return f.startRequest(ctx, deadline, request, worker, f.results)
}

// startWatchdog pings worker if it has not replied within timeout. A worker that replies to the ping is waiting for
// storage, and a second worker would only add to that load.
func (f *failoverRequest) startWatchdog(ctx context.Context, worker *workerState, timeout time.Duration) {
	f.watchdog = time.AfterFunc(timeout, func() {
		replyTimeout := timeout
		if len(f.data) > smallUploadBytes {
			replyTimeout *= largeUploadTimeoutFactor // on a slow link the ping is queued behind the page, so only "no responders" arrives in time
		}
		if _, err := f.router.pingWorker(ctx, worker, replyTimeout); err != nil {
			attemptResult{worker: worker, err: errWorkerUnresponsive}.deliver(ctx, f.results)
		}
	})
}

func (f *failoverRequest) stopWatchdog() {
	if f.watchdog != nil {
		f.watchdog.Stop()
	}
}
