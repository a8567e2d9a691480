// Package client requests from a pool of Secateur workers the edits that prune tool results from a model request.
//
// A gateway calls [Client.Project] or [Client.Append] with a [Request] before each model request, sends the messages of
// the returned [View], and then calls [Client.Report] with the [Outcome]. Only the new messages of a history are sent
// to the pool. When the pool is slow or unavailable, the view contains the last active edits, so the model request can
// proceed.
package client

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nuid"

	"github.com/secateur/secateur/subjects"
)

const (
	defaultTimeout        = 250 * time.Millisecond
	defaultMaxMemoryBytes = 256 << 20
	// defaultBacklogDivisor derives the default of `MaxBacklog` from `MaxMemory`.
	defaultBacklogDivisor = 4
)

// Options configures a Client. The zero value gives the defaults.
type Options struct {
	// Deadline is the timeout of a call to the pool: 250 ms by default. During the upload of a long history, each page
	// gets this timeout plus half a second per megabyte. A call's context can always end the call earlier.
	Deadline time.Duration
	// MaxMemory bounds the bytes cached for all sessions: 256 MiB by default. An evicted session has no fallback edits
	// until its next answer.
	MaxMemory int
	// StrictDeadline ends a call at Deadline even during the upload of its history. With Request.Branches, the upload
	// continues in the background once the view is reported as a success.
	StrictDeadline bool
	// MaxBacklog bounds the bytes of degraded requests that are copied for later backfill: a quarter of MaxMemory by
	// default. It is separate from MaxMemory so that the copies evict no edits. For a request that exceeds the bound,
	// only the outcome is delivered.
	MaxBacklog int
}

// Client is a connection to a worker pool with a cache of session state. It is safe for concurrent use; calls for the
// same session are serialized.
type Client struct {
	timeout   time.Duration
	isStrict  bool
	hashSeed  uint64
	transport *transport
	sessions  *sessionCache
	outbox    outbox
}

// New returns a Client that connects to the pool through nc. The caller remains responsible for closing nc.
func New(nc *nats.Conn, options Options) *Client {
	maxMemoryBytes := cmp.Or(max(options.MaxMemory, 0), defaultMaxMemoryBytes)
	return &Client{
		timeout:   cmp.Or(max(options.Deadline, 0), defaultTimeout),
		isStrict:  options.StrictDeadline,
		outbox:    outbox{retryTimeByToken: map[subjects.Token]time.Time{}, deliveryLock: make(chan struct{}, 1), maxBytes: cmp.Or(max(options.MaxBacklog, 0), maxMemoryBytes/defaultBacklogDivisor)},
		hashSeed:  rand.Uint64(),
		transport: newTransport(nc),
		sessions:  newSessionCache(maxMemoryBytes),
	}
}

// Project returns the view of request.Messages, which may differ in any way from the history of the previous call. It
// never fails: see [View.Degraded].
func (c *Client) Project(ctx context.Context, request Request) *View {
	return c.buildView(ctx, &request, false)
}

// Append is like Project, but the caller guarantees that messages have only been appended since the previous call. It
// does not reread the earlier messages, so its cost is independent of their number.
func (c *Client) Append(ctx context.Context, request Request) *View {
	return c.buildView(ctx, &request, true)
}

func (c *Client) buildView(ctx context.Context, request *Request, isAppendOnly bool) *View {
	now := time.Now()
	deadline := now.Add(c.timeout)
	if c.isStrict {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, deadline)
		defer cancel()
	}
	view := &View{RequestID: nuid.Next(), history: request.Messages, isPeek: request.Peek, requestTime: request.At}
	if view.requestTime.IsZero() {
		view.requestTime = now
	}
	token, err := subjects.Encode(request.Session)
	if err != nil {
		view.Reason, view.Degraded = ReasonDegraded, err
		return view
	}
	view.token = token
	session := c.sessions.acquire(token)
	defer c.sessions.release(session)

	if request.Branches != nil {
		view.request = request
	}
	if err = session.lockCalls(ctx, deadline); err == nil {
		defer session.unlockCalls()
		// The pool's decision depends on the requests that were sent during an outage, so deliver those first.
		deadline, err = c.drainBacklog(ctx, session, deadline)
	}
	diffStart := time.Now()
	snapshot, diff := c.diffSessionHistory(session, request, isAppendOnly)
	if view.historyEnd = diff.computeEnd(); err == nil {
		err = diff.computeDigests()
	}
	if err == nil {
		// Exclude the hashing time from the timeout, or a very long history would time out on every call.
		exchange := c.newExchange(request, view, snapshot, diff, deadline.Add(time.Since(diffStart)))
		err = exchange.run(ctx, session, view)
	}
	if err != nil {
		view.applyFallback(request, diff, err)
		if !request.Peek {
			session.markStale()
		}
	}
	return view
}

func (c *Client) diffSessionHistory(session *session, request *Request, isAppendOnly bool) (sessionState, *historyDiff) {
	snapshot := session.copyState()
	diff := diffHistory(snapshot.branchState, request, c.hashSeed, isAppendOnly && !snapshot.isStale)
	if request.Branches == nil || isAppendOnly && diff.commonCount == len(snapshot.identities) {
		return snapshot, diff
	}
	return snapshot, diff.rebaseOnClosestState(snapshot.otherStates, request.Branches.Cache)
}

// Reset starts a new conversation under sessionID: the pool discards the session's history, edits, settings and TTL
// clock.
func (c *Client) Reset(ctx context.Context, sessionID string) error {
	token, err := subjects.Encode(sessionID)
	if err != nil {
		return err
	}
	deadline := time.Now().Add(c.timeout)
	session := c.sessions.acquire(token)
	defer c.sessions.release(session)
	if err = session.lockCalls(ctx, deadline); err == nil {
		defer session.unlockCalls()
		_, err = c.transport.callPool(ctx, deadline, token, token.Reset(), struct{}{}, 0)
	}
	if err != nil {
		session.markStale()
		return fmt.Errorf("reset session: %w", err)
	}
	session.resetState()
	return nil
}
