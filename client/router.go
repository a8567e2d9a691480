package client

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

const (
	pingTimeout = time.Second
	// The backoff doubles after each failed ping, because a server logs every ping that it denies.
	minPingBackoff, maxPingBackoff = 100 * time.Millisecond, 10 * time.Second
)

// workerRouter tracks the pool's member list and which workers this connection can reach. A worker receives no request
// until it has replied to a ping, because the server does not reply to a request on a denied subject.
type workerRouter struct {
	ping           func(ctx context.Context, deadline time.Time, request *nats.Msg) (*nats.Msg, error)
	reconnectCount *atomic.Uint64

	mu              sync.Mutex
	memberList      wire.MemberList
	header          nats.Header    // contains memberList.Tag
	workers         []*workerState // in the order of memberList.Workers
	broadcastTarget workerState
}

// workerState is the reachability of one worker. All fields except name are guarded by workerRouter.mu.
type workerState struct {
	name                   subjects.WorkerName
	isReachable, isPinging bool
	// reconnectCount is the connection's reconnect count at the last ping. After a reconnect, the new server may deny
	// the worker's subjects.
	reconnectCount uint64
	pingBackoff    time.Duration
	nextPingTime   time.Time
}

var emptyMemberListHeader = newRequestHeader(wire.EmptyMemberListTag)

func newRequestHeader(tag string) nats.Header {
	return nats.Header{wire.HeaderContentType: {wire.ContentTypeMsgpack}, wire.HeaderMemberListTag: {tag}}
}

// selectWorker returns the reachable worker with the highest rendezvous hash for token that is not in triedWorkers, or
// nil for the queue group. It also returns the request's header.
func (r *workerRouter) selectWorker(token subjects.Token, triedWorkers []*workerState) (*workerState, nats.Header) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.workers) == 0 {
		return nil, emptyMemberListHeader
	}
	hasUnprobedWorker := false
	for _, worker := range r.workers {
		if worker.isReachable = worker.isReachable && worker.reconnectCount == r.reconnectCount.Load(); !worker.isReachable {
			r.startPing(worker)
			hasUnprobedWorker = hasUnprobedWorker || worker.pingBackoff == 0
		}
	}
	i := r.memberList.FindPreferredWorker(string(token), func(i int) bool { return r.workers[i].isReachable && !slices.Contains(triedWorkers, r.workers[i]) })
	switch {
	case i >= 0:
		return r.workers[i], r.header
	case hasUnprobedWorker:
		// Sending the member list's tag to the queue group would signal that this client cannot reach the workers
		// directly.
		return nil, emptyMemberListHeader
	}
	return nil, r.header
}

// updateMemberList adopts the member list in the header of reply, if there is one, and pings the new workers.
func (r *workerRouter) updateMemberList(reply *nats.Msg) {
	names := reply.Header.Get(wire.HeaderWorkers)
	if names == "" {
		return
	}
	memberList := wire.ParseMemberList(names)
	r.mu.Lock()
	defer r.mu.Unlock()
	workers := make([]*workerState, len(memberList.Workers))
	for i, name := range memberList.Workers {
		if existingIndex, found := slices.BinarySearch(r.memberList.Workers, name); found {
			workers[i] = r.workers[existingIndex]
		} else {
			workers[i] = &workerState{name: subjects.WorkerName(name.String())}
			r.startPing(workers[i])
		}
	}
	r.memberList, r.header, r.workers = memberList, newRequestHeader(memberList.Tag), workers
}

// markUnreachable excludes worker until it replies to a ping. A nil worker means that the queue group timed out, which
// a paused worker can cause because it remains subscribed; the member list is then requested from all workers.
func (r *workerRouter) markUnreachable(worker *workerState) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if worker == nil {
		worker = &r.broadcastTarget
	}
	worker.isReachable = false
	r.startPing(worker)
}

// startPing pings worker in the background, unless a ping is in flight or the backoff has not elapsed. The caller must
// hold r.mu.
func (r *workerRouter) startPing(worker *workerState) {
	if worker.isPinging || time.Now().Before(worker.nextPingTime) {
		return
	}
	worker.isPinging = true
	go func() {
		reply, err := r.pingWorker(context.Background(), worker, pingTimeout)
		if err == nil && worker == &r.broadcastTarget {
			r.updateMemberList(reply)
		}
		r.mu.Lock()
		defer r.mu.Unlock()
		worker.isPinging, worker.isReachable, worker.reconnectCount = false, err == nil, r.reconnectCount.Load()
		if err == nil || errors.Is(err, nats.ErrDisconnected) {
			worker.pingBackoff = 0
		} else {
			worker.pingBackoff = min(max(2*worker.pingBackoff, minPingBackoff), maxPingBackoff)
		}
		if err != nil {
			worker.nextPingTime = time.Now().Add(max(worker.pingBackoff, minPingBackoff))
		}
	}()
}

func (r *workerRouter) pingWorker(ctx context.Context, worker *workerState, timeout time.Duration) (*nats.Msg, error) {
	return r.ping(ctx, time.Now().Add(timeout), &nats.Msg{Subject: worker.name.PingSubject(), Header: emptyMemberListHeader})
}
