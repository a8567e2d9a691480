package worker

import (
	"sync"

	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

// sessionQueues serves the calls of one session in FIFO order, and different sessions concurrently. A session has a
// queue and a runner goroutine only while it has calls in flight. A call that exceeds the limit of the worker or of its
// session is rejected, never blocked.
type sessionQueues struct {
	serveCall                func(*sessionCall)
	totalLimit, sessionLimit queueLoad

	mu           sync.Mutex
	totalLoad    queueLoad
	queueByToken map[subjects.Token]*callQueue

	// idleRunners passes a queue to an idle runner goroutine, which reuses its already grown stack.
	idleRunners chan *callQueue
	runners     sync.WaitGroup
}

type queueLoad struct{ requestCount, byteCount int }

// callQueue is a linked list of calls whose head is being served.
type callQueue struct {
	head, tail *sessionCall
	queueLoad
}

func newSessionQueues(limits Limits, serveCall func(*sessionCall)) *sessionQueues {
	return &sessionQueues{
		serveCall:  serveCall,
		totalLimit: queueLoad{limits.MaxRequests, limits.MaxRequestBytes},
		// One session may use a quarter of the requests and half of the bytes, so that capacity remains for other
		// sessions.
		sessionLimit: queueLoad{max(1, limits.MaxRequests/4), limits.MaxRequestBytes / 2},
		queueByToken: make(map[subjects.Token]*callQueue),
		idleRunners:  make(chan *callQueue),
	}
}

func (l *queueLoad) adjust(call *sessionCall, sign int) {
	l.requestCount += sign
	l.byteCount += sign * len(call.msg.Data)
}

// checkCapacity returns an overloaded error if call would exceed limit. The byte limit does not apply to the first
// call, so that a request of any size can be served.
func (l queueLoad) checkCapacity(call *sessionCall, limit queueLoad, scopeName string) error {
	switch {
	case l.requestCount >= limit.requestCount:
		return wire.Errorf(wire.CodeOverloaded, "%s has reached its limit of %d requests in flight (--max-requests); try again shortly", scopeName, limit.requestCount)
	case l.requestCount > 0 && l.byteCount+len(call.msg.Data) > limit.byteCount:
		return wire.Errorf(wire.CodeOverloaded, "%s has reached its limit of %d bytes in flight (--max-request-bytes); try again shortly", scopeName, limit.byteCount)
	}
	return nil
}

// enqueue appends call to its session's queue. It never blocks, and returns an error if a limit is reached.
func (q *sessionQueues) enqueue(call *sessionCall) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if err := q.totalLoad.checkCapacity(call, q.totalLimit, "this worker"); err != nil {
		return err
	}
	queue := q.queueByToken[call.token]
	if queue == nil {
		queue = &callQueue{head: call}
		q.queueByToken[call.token] = queue
		defer q.startRunner(queue)
	} else {
		if err := queue.checkCapacity(call, q.sessionLimit, "this session"); err != nil {
			return err
		}
		queue.tail.nextCall = call
	}
	queue.tail = call
	queue.adjust(call, 1)
	q.totalLoad.adjust(call, 1)
	return nil
}

func (q *sessionQueues) startRunner(queue *callQueue) {
	select {
	case q.idleRunners <- queue:
	default:
		q.runners.Go(func() {
			for isOpen := true; isOpen; queue, isOpen = <-q.idleRunners {
				for call := queue.head; call != nil; call = q.dequeue(queue) {
					q.serveCall(call)
				}
			}
		})
	}
}

// dequeue removes the head of queue and returns the next call, or nil.
func (q *sessionQueues) dequeue(queue *callQueue) *sessionCall {
	q.mu.Lock()
	defer q.mu.Unlock()
	finishedCall := queue.head
	queue.adjust(finishedCall, -1)
	q.totalLoad.adjust(finishedCall, -1)
	if queue.head = finishedCall.nextCall; queue.head == nil {
		queue.tail = nil
		delete(q.queueByToken, finishedCall.token)
	}
	return queue.head
}

func (q *sessionQueues) countInFlight() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.totalLoad.requestCount
}

// close waits for all enqueued calls. enqueue must not be called afterwards.
func (q *sessionQueues) close() {
	close(q.idleRunners)
	q.runners.Wait()
}
