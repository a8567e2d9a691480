package client

import (
	"bytes"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

const (
	maxBacklogEntries = 16
	// backlogTTL is the longest common cache TTL. An older entry cannot indicate a warm cache.
	backlogTTL = time.Hour
	// retryInterval is short, because another gateway may receive the conversation's next request.
	retryInterval = 100 * time.Millisecond
	// rejectionBackoff delays background delivery after a session-specific rejection, which may persist. It does not
	// delay the session's next request.
	rejectionBackoff = 10 * time.Second
)

// backlogEntry is an outcome that has not been delivered to the pool. It is immutable once it is in a backlog.
type backlogEntry struct {
	// degradedRequestID is the RequestID of a degraded view. The view has no pointer to the entry, which would keep the
	// copied request alive for the duration of a long stream.
	degradedRequestID string
	// outcome is nil while the response to a released view has not begun.
	outcome    *wire.Outcome
	enqueuedAt time.Time
	// request is a copy of a degraded request. The pool needs its history to find the branch.
	request *Request
	// sharedCount is the number of leading messages that request shares with the previous entry.
	sharedCount int
}

// recordDegradedRequest adds a degraded request to the backlog, or updates its entry. outcome is the request's success,
// or nil if the provider has not responded yet.
func (c *Client) recordDegradedRequest(session *session, view *View, outcome *wire.Outcome) {
	session.mu.Lock()
	backlog := session.state.backlog
	if i := slices.IndexFunc(backlog, func(entry *backlogEntry) bool { return entry.degradedRequestID == view.RequestID }); i >= 0 {
		updatedEntry := *backlog[i]
		updatedEntry.outcome = outcome
		session.state.backlog = slices.Replace(slices.Clone(backlog), i, i+1, &updatedEntry)
	}
	session.mu.Unlock()
	if view.isBacklogged {
		return
	}
	view.isBacklogged = true
	c.enqueueEntry(session, func(availableBytes int) *backlogEntry {
		entry := &backlogEntry{degradedRequestID: view.RequestID, outcome: outcome, enqueuedAt: time.Now()}
		if !view.isReleased {
			entry.copyRequest(view, backlog, availableBytes)
		}
		return entry
	})
}

// cancelBackfill removes the entry of degradedRequestID if it has no outcome yet, and reports whether it removed one.
func (s *session) cancelBackfill(degradedRequestID string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	previousBacklog := s.state.backlog
	s.state.backlog = slices.DeleteFunc(slices.Clone(previousBacklog), func(entry *backlogEntry) bool {
		return entry.degradedRequestID == degradedRequestID && entry.outcome == nil
	})
	return len(s.state.backlog) < len(previousBacklog)
}

// copyRequest copies view.request into the entry and shares the common prefix with the last entry of backlog. It leaves
// e.request nil if the remaining messages exceed availableBytes.
func (e *backlogEntry) copyRequest(view *View, backlog []*backlogEntry, availableBytes int) {
	var previousMessages [][]byte
	if len(backlog) > 0 && backlog[len(backlog)-1].request != nil {
		previousMessages = backlog[len(backlog)-1].request.Messages
	}
	request, sharedCount := *view.request, 0
	for sharedCount < min(len(previousMessages), len(request.Messages)) && bytes.Equal(previousMessages[sharedCount], request.Messages[sharedCount]) {
		sharedCount++
	}
	addedMessages := request.Messages[sharedCount:]
	for _, message := range addedMessages {
		if availableBytes -= len(message); availableBytes < 0 {
			return
		}
	}
	request.At, request.Messages, request.Hashes = view.requestTime, slices.Concat(previousMessages[:sharedCount], addedMessages), slices.Clone(request.Hashes)
	request.Branches = &Branches{Cache: request.Branches.Cache, Formerly: request.Branches.Formerly, Can: request.Branches.Can}
	for i, message := range addedMessages {
		request.Messages[sharedCount+i] = bytes.Clone(message)
	}
	e.request, e.sharedCount = &request, sharedCount
}

// appendToBacklog appends entry. If the backlog is full, it evicts the entry with the fewest messages that its
// successor does not share, and the oldest on a tie.
func (s *session) appendToBacklog(entry *backlogEntry) {
	s.mu.Lock()
	defer s.mu.Unlock()
	backlog := append(slices.Clip(s.state.backlog), entry)
	if len(backlog) > maxBacklogEntries {
		countUnsharedMessages := func(i int) int {
			if backlog[i].request == nil {
				return 0
			}
			return len(backlog[i].request.Messages) - backlog[i+1].sharedCount
		}
		evictionIndex := 0
		for i := range maxBacklogEntries {
			if countUnsharedMessages(i) < countUnsharedMessages(evictionIndex) {
				evictionIndex = i
			}
		}
		backlog = slices.Delete(backlog, evictionIndex, evictionIndex+1)
	}
	s.state.backlog = backlog
}

func (s *session) removeFromBacklog(entry *backlogEntry) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.state.backlog = slices.DeleteFunc(slices.Clone(s.state.backlog), func(otherEntry *backlogEntry) bool {
		return otherEntry == entry || entry.request != nil && otherEntry.request == entry.request
	})
}

func countBacklogBytes(backlog []*backlogEntry) (totalBytes int) {
	var previousMessages [][]byte
	for _, entry := range backlog {
		if totalBytes += sessionOverheadBytes; entry.request == nil {
			continue
		}
		for i, message := range entry.request.Messages {
			if isShared := i < len(previousMessages) && len(message) > 0 && len(previousMessages[i]) > 0 && &message[0] == &previousMessages[i][0]; !isShared {
				totalBytes += len(message)
			}
		}
		previousMessages = entry.request.Messages
	}
	return totalBytes
}

// drainBacklog delivers the session's backlog in order. The caller must hold session.callLock. It returns deadline
// extended by the time spent on completed entries.
func (c *Client) drainBacklog(ctx context.Context, session *session, deadline time.Time) (time.Time, error) {
	for _, entry := range session.copyState().backlog {
		startTime := time.Now()
		var err error
		switch {
		case startTime.Sub(entry.enqueuedAt) > backlogTTL:
		case entry.outcome == nil:
			continue
		case entry.request == nil:
			err = c.sendOutcome(ctx, session, entry.outcome, deadline)
		default:
			err = c.sendBackfill(ctx, session, entry, deadline)
		}
		if err != nil && !isPermanentError(err) {
			return deadline, err
		}
		session.removeFromBacklog(entry)
		deadline = deadline.Add(time.Since(startTime))
	}
	return deadline, nil
}

func isPermanentError(err error) bool {
	rejection, ok := errors.AsType[*wire.Error](err)
	return ok && (rejection.Code == wire.CodeBadRequest || rejection.Code == wire.CodeTooLarge || rejection.Code == wire.CodeMoved)
}

func (c *Client) sendBackfill(ctx context.Context, session *session, entry *backlogEntry, deadline time.Time) error {
	snapshot, diff := c.diffSessionHistory(session, entry.request, false)
	if err := diff.computeDigests(); err != nil {
		return err
	}
	view := &View{RequestID: entry.outcome.ID, token: session.token, requestTime: entry.request.At}
	exchange := c.newExchange(entry.request, view, snapshot, diff, deadline)
	exchange.baseRequest.Branch.IsBackfill, exchange.outcome = true, entry.outcome
	// An earlier attempt may have succeeded, so probe first. Pages also get the longer timeout that a slow link needs
	// only after an answer.
	exchange.isStoredCountUncertain = true
	return exchange.run(ctx, session, view)
}

// outbox delivers backlogs in the background while any exist. It stores only session tokens, so that evicting a session
// also frees its backlog.
type outbox struct {
	asyncReports sync.WaitGroup

	// deliveryLock makes Flush wait for a delivery in progress.
	deliveryLock chan struct{}
	maxBytes     int

	mu sync.Mutex
	// backlogBytesByToken has the size of each backlog. It is nil while runOutbox is not running.
	backlogBytesByToken map[subjects.Token]int
	totalBytes          int
	// retryTimeByToken has the earliest retry time of each rejected backlog. It is guarded by deliveryLock.
	retryTimeByToken map[subjects.Token]time.Time
}

// enqueueEntry appends the result of newEntry to the session's backlog, and starts runOutbox if necessary. newEntry
// receives the remaining byte budget of all backlogs.
func (c *Client) enqueueEntry(session *session, newEntry func(availableBytes int) *backlogEntry) {
	c.outbox.mu.Lock()
	defer c.outbox.mu.Unlock()
	if c.outbox.backlogBytesByToken == nil {
		c.outbox.backlogBytesByToken = map[subjects.Token]int{}
		go c.runOutbox()
	}
	session.appendToBacklog(newEntry(c.outbox.maxBytes - c.outbox.totalBytes))
	c.outbox.updateSizeLocked(session)
}

func (o *outbox) updateSize(session *session) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.backlogBytesByToken != nil {
		o.updateSizeLocked(session)
	}
}

// updateSizeLocked recomputes the size of the session's backlog. The caller must hold o.mu.
func (o *outbox) updateSizeLocked(session *session) {
	backlogBytes := countBacklogBytes(session.copyState().backlog)
	o.totalBytes += backlogBytes - o.backlogBytesByToken[session.token]
	if backlogBytes == 0 {
		delete(o.backlogBytesByToken, session.token)
	} else {
		o.backlogBytesByToken[session.token] = backlogBytes
	}
}

func (c *Client) runOutbox() {
	for isDone := false; !isDone; {
		time.Sleep(retryInterval)
		_ = c.deliverBacklogs(context.Background()) // failed entries remain in their backlogs
		isClosed := c.transport.conn == nil || c.transport.conn.IsClosed()
		c.outbox.mu.Lock()
		if isDone = isClosed || len(c.outbox.backlogBytesByToken) == 0; isDone {
			c.outbox.backlogBytesByToken, c.outbox.totalBytes = nil, 0
		}
		c.outbox.mu.Unlock()
	}
}

// deliverBacklogs delivers each backlog that is not backing off. It stops at a pool-wide error and continues after a
// session-specific rejection.
func (c *Client) deliverBacklogs(ctx context.Context) (lastErr error) {
	if err := acquireSemaphore(ctx, time.Now().Add(backlogTTL), c.outbox.deliveryLock); err != nil {
		return err
	}
	defer func() { <-c.outbox.deliveryLock }()
	c.outbox.mu.Lock()
	tokens := slices.Collect(maps.Keys(c.outbox.backlogBytesByToken))
	c.outbox.mu.Unlock()
	now := time.Now()
	maps.DeleteFunc(c.outbox.retryTimeByToken, func(_ subjects.Token, retryTime time.Time) bool { return retryTime.Before(now) })
	for _, token := range tokens {
		if _, isBackingOff := c.outbox.retryTimeByToken[token]; isBackingOff {
			continue
		}
		if err := c.deliverBacklog(ctx, token); err != nil {
			if rejection, ok := errors.AsType[*wire.Error](err); !ok || rejection.Code == wire.CodeOverloaded || rejection.Code == wire.CodeUnavailable {
				return err
			}
			lastErr, c.outbox.retryTimeByToken[token] = err, now.Add(rejectionBackoff)
		}
	}
	return lastErr
}

func (c *Client) deliverBacklog(ctx context.Context, token subjects.Token) error {
	session, deadline := c.sessions.acquire(token), time.Now().Add(c.timeout)
	defer c.sessions.release(session)
	if err := session.lockCalls(ctx, deadline); err != nil {
		return err
	}
	defer session.unlockCalls()
	_, err := c.drainBacklog(ctx, session, deadline)
	c.outbox.updateSize(session)
	return err
}
