package client

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/secateur/secateur/internal/bufpool"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

const (
	// maxInFlight bounds the goroutines and request bodies that an unresponsive server can block.
	maxInFlight = 256
	// maxBodyBytes is the server's default max_payload. Larger pages would be no faster.
	maxBodyBytes = 1 << 20
	// bodyOverheadBytes is the buffer capacity reserved for a request's fields other than its messages.
	bodyOverheadBytes = 512
)

var errReconnected = errors.New("send to worker: the connection has reconnected, and the new server may deny the worker's subjects")

// transport sends requests that always return by their deadline. nats.Conn alone does not guarantee that: when the
// server stops reading, a write blocks with the connection's lock held, and so does every other method. Only goroutines
// that the caller can abandon therefore use conn.
type transport struct {
	conn              *nats.Conn
	inFlightSemaphore chan struct{}
	// maxPayloadBytes is the max_payload of the most recently used server, capped at maxBodyBytes.
	maxPayloadBytes atomic.Int64
	// reconnectCount is the connection's reconnect count at its last use.
	reconnectCount atomic.Uint64
	router         *workerRouter
}

// poolReply is an answer, an acknowledgement or a rejection.
type poolReply struct {
	wire.Answer
	wire.ErrorReply
	storedRevision uint64
}

func newTransport(conn *nats.Conn) *transport {
	t := &transport{conn: conn, inFlightSemaphore: make(chan struct{}, maxInFlight)}
	t.maxPayloadBytes.Store(maxBodyBytes)
	t.router = &workerRouter{ping: t.roundTrip, reconnectCount: &t.reconnectCount, broadcastTarget: workerState{name: subjects.AnyWorker}}
	return t
}

// callPool sends body, which contains contentBytes of messages, and decodes the reply. A rejection is returned as a
// *wire.Error.
func (t *transport) callPool(ctx context.Context, deadline time.Time, token subjects.Token, subject string, body any, contentBytes int) (*poolReply, error) {
	buffer := bufpool.Get(contentBytes + bodyOverheadBytes)
	data, err := wire.Msgpack.Append(buffer.Bytes, body)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	deadline, _ = ctx.Deadline() // the caller's deadline may be earlier
	failover := &failoverRequest{transport: t, token: token, subject: subject, data: data, results: make(chan attemptResult, 1)}
	msg, err := failover.run(ctx, deadline)
	if err != nil {
		return nil, fmt.Errorf("send request to the pool: %w", err)
	}
	if failover.outstandingCount == 0 {
		buffer.Release() // otherwise an abandoned goroutine may still be sending the buffer
	}
	var reply poolReply
	if err := wire.ParseEncoding(msg.Header.Get(wire.HeaderContentType)).Unmarshal(msg.Data, &reply); err != nil {
		return nil, fmt.Errorf("decode the pool's reply: %w", err)
	}
	if reply.Error != nil {
		return nil, reply.Error
	}
	if revision := msg.Header.Get(wire.HeaderRevision); revision != "" {
		reply.storedRevision, _ = strconv.ParseUint(revision, 10, 64) // only a hint to the workers' caches
	}
	return &reply, nil
}

// attemptResult is the result of a request to one worker, or to the queue group if worker is nil.
type attemptResult struct {
	worker *workerState
	msg    *nats.Msg
	err    error
}

func (r attemptResult) deliver(ctx context.Context, results chan<- attemptResult) {
	select {
	case results <- r:
	case <-ctx.Done():
	}
}

func (t *transport) roundTrip(ctx context.Context, deadline time.Time, request *nats.Msg) (*nats.Msg, error) {
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	results := make(chan attemptResult, 1)
	if err := t.startRequest(ctx, deadline, request, nil, results); err != nil {
		return nil, err
	}
	select {
	case result := <-results:
		return result.msg, result.err
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// startRequest sends request from a goroutine that the caller can abandon, and delivers the result to results.
func (t *transport) startRequest(ctx context.Context, deadline time.Time, request *nats.Msg, worker *workerState, results chan<- attemptResult) error {
	if err := acquireSemaphore(ctx, deadline, t.inFlightSemaphore); err != nil {
		return err
	}
	go func() {
		growStack()
		msg, err := t.sendRequest(ctx, request, worker)
		<-t.inFlightSemaphore
		attemptResult{worker, msg, err}.deliver(ctx, results)
	}()
	return nil
}

// growStack grows a new goroutine's stack to the size that a request needs while the stack is almost empty. The runtime
// would otherwise copy it several times from deep within the connection's code.
//
//go:noinline
func growStack() {
	var padding [5 << 10]byte
	runtime.KeepAlive(&padding)
}

func (t *transport) sendRequest(ctx context.Context, request *nats.Msg, worker *workerState) (*nats.Msg, error) {
	switch {
	case t.conn == nil:
		return nil, nats.ErrInvalidConnection
	case !t.conn.IsConnected():
		// The connection would buffer the request and deliver it long after the model request was sent.
		return nil, nats.ErrDisconnected
	}
	if reconnectCount := t.conn.Stats().Reconnects; t.reconnectCount.Swap(reconnectCount) != reconnectCount && worker != nil {
		return nil, errReconnected
	}
	t.maxPayloadBytes.Store(min(t.conn.MaxPayload(), maxBodyBytes))
	return t.conn.RequestMsgWithContext(ctx, request)
}

// acquireSemaphore acquires one slot of semaphore. It fails when deadline passes or ctx ends.
func acquireSemaphore(ctx context.Context, deadline time.Time, semaphore chan<- struct{}) error {
	select {
	case semaphore <- struct{}{}:
		return nil
	default:
	}
	select {
	case semaphore <- struct{}{}:
		return nil
	case <-time.After(time.Until(deadline)):
		return context.DeadlineExceeded
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
