package client

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"
	"unsafe"

	"github.com/secateur/secateur/internal/lru"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

// sessionOverheadBytes estimates the size of a session's fixed fields, pending outcome and cache entry.
const sessionOverheadBytes = 1024

// For use during an outage, a session retains up to maxOtherStates states besides the current one. At most
// maxSupersededStates of them may predate a round or a rejection.
const (
	maxOtherStates      = 32
	maxSupersededStates = 2
)

// sessionPosition contains the session's epoch, revision and version at the time of an answer.
type sessionPosition struct {
	epoch    int64
	revision uint64
	version  uint64
}

type endpoint struct{ provider, api, baseURL string }

func newEndpoint(route *Route) endpoint {
	if route == nil {
		return endpoint{}
	}
	return endpoint{route.Provider, route.API, route.BaseURL}
}

// branchState is the result of one answer. It is immutable and references none of the caller's messages.
type branchState struct {
	sessionPosition
	identities    []messageIdentity
	edits         []editedMessage
	editBytes     int
	editsChecksum uint32
	// editsSinceLength is the length of the earliest history known to have had exactly these edits.
	editsSinceLength int
	// branchID, roundVersion and cacheKey are zero if the request had no Branches.
	branchID, roundVersion uint64
	cacheKey               string
	// isSuperseded is true if a later round or rejection changed the branch's edits. supersededBy identifies the
	// history of that request.
	isSuperseded bool
	supersededBy historyEnd

	hasCallerEdits    bool
	endpoint          endpoint
	contextManagement *ContextManagement
	dropBlock         bool
	betas             []string
	breakpoints       *Marks
	serverClearing    *Steering
}

// historyEnd identifies a history by its length and the hash of its last message.
type historyEnd struct {
	messageCount int
	lastHash     uint64
}

func (s *branchState) computeEnd() historyEnd {
	if len(s.identities) == 0 {
		return historyEnd{}
	}
	return historyEnd{len(s.identities), s.identities[len(s.identities)-1].hash}
}

// copyAsSuperseded returns a copy of s for conversations that do not include the request that changed the edits. That
// request may have come from a sub-agent whose parent will resume with the previous edits.
func (s *branchState) copyAsSuperseded(supersededBy historyEnd) *branchState {
	stateCopy := *s
	stateCopy.isSuperseded, stateCopy.supersededBy, stateCopy.identities = true, supersededBy, slices.Clip(stateCopy.identities)
	return &stateCopy
}

// sessionState is the client's complete state for one session.
type sessionState struct {
	*branchState
	// otherStates contains the states of other branches and the superseded states, most recent first.
	otherStates []*branchState
	// ackedRevision is the highest revision of the current epoch that an outcome's acknowledgement has reported.
	ackedRevision uint64
	// pendingOutcome is the newest unacknowledged success, or with branches the newest unacknowledged outcome.
	pendingOutcome *wire.Outcome
	// isStale is true if a call has failed since branchState was stored, so both the caller's history and the pool's
	// may have diverged from it.
	isStale bool
	// backlog contains the entries that have not been delivered to the pool, oldest first.
	backlog []*backlogEntry
}

type session struct {
	token    subjects.Token
	refCount int // guarded by sessionCache.mu
	callLock chan struct{}

	mu    sync.Mutex
	state sessionState
}

func (s *session) lockCalls(ctx context.Context, deadline time.Time) error {
	if err := acquireSemaphore(ctx, deadline, s.callLock); err != nil {
		return fmt.Errorf("wait for the session's previous call to the pool: %w", err)
	}
	return nil
}

func (s *session) unlockCalls() { <-s.callLock }

func (s *session) copyState() sessionState {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.state
}

// commitState makes nextState the current state. deliveredOutcome is the outcome that the answered request included, if
// any.
func (s *session) commitState(nextState *branchState, deliveredOutcome *wire.Outcome) {
	s.mu.Lock()
	defer s.mu.Unlock()
	pendingOutcome := s.state.pendingOutcome
	if pendingOutcome == deliveredOutcome {
		pendingOutcome = nil
	}
	var otherStates []*branchState
	supersededCount := 0
	for _, otherState := range s.state.listStates() {
		switch {
		case otherState.epoch != nextState.epoch || len(otherStates) == maxOtherStates:
		case otherState.isSuperseded && supersededCount == maxSupersededStates:
		case otherState.isSuperseded:
			otherStates, supersededCount = append(otherStates, otherState), supersededCount+1
		case otherState.branchID != nextState.branchID:
			otherStates = append(otherStates, otherState)
		case otherState.roundVersion != nextState.roundVersion && nextState.cacheKey != "":
			otherStates, supersededCount = append(otherStates, otherState.copyAsSuperseded(nextState.computeEnd())), min(supersededCount+1, maxSupersededStates)
		}
	}
	s.state = sessionState{branchState: nextState, otherStates: otherStates, pendingOutcome: pendingOutcome, backlog: s.state.backlog}
}

func (s *sessionState) listStates() []*branchState {
	if len(s.otherStates) == 0 {
		return []*branchState{s.branchState}
	}
	return append([]*branchState{s.branchState}, s.otherStates...)
}

// rollBackEdits replaces the cached edits of rejectedView with those of acceptedView, so that a degraded view does not
// resend rejected edits. It does nothing if no cached state has the position of rejectedView.
func (s *session) rollBackEdits(rejectedView, acceptedView *View, dropBlock bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	states := s.state.listStates()
	i := slices.IndexFunc(states, func(candidate *branchState) bool { return candidate.sessionPosition == rejectedView.sessionPosition })
	hasCachedState := i >= 0 && rejectedView.epoch != 0
	hasAcceptedEdits := len(acceptedView.edits) > 0 || acceptedView.Steering != nil
	if !hasCachedState || rejectedView.Degraded != nil && hasAcceptedEdits {
		return
	}
	previousState, rolledBackState := states[i], *states[i]
	rolledBackState.edits, rolledBackState.editBytes, rolledBackState.roundVersion, rolledBackState.version = acceptedView.edits, countEditBytes(acceptedView.edits), acceptedView.roundVersion, 0
	rolledBackState.contextManagement, rolledBackState.dropBlock, rolledBackState.betas = nil, dropBlock || acceptedView.DropBlock, nil
	rolledBackState.breakpoints, rolledBackState.serverClearing = acceptedView.Marks, acceptedView.Steering
	if rolledBackState.dropBlock {
		rolledBackState.betas = []string{wire.BetaThinkingBinding}
	}
	states[i] = &rolledBackState
	hadEdits := len(previousState.edits) > 0 || previousState.serverClearing != nil
	wasAcceptedEarlier := !rejectedView.Untried
	if hadEdits && wasAcceptedEarlier && !previousState.isSuperseded {
		states = slices.Insert(states, i+1, previousState.copyAsSuperseded(rejectedView.historyEnd))
	}
	s.state.branchState, s.state.otherStates = states[0], states[1:]
}

func (s *session) markStale() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.state.isStale = true
}

func (s *session) resetState() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.state = sessionState{branchState: &branchState{}}
}

func (s *session) setPendingOutcome(outcome *wire.Outcome) {
	s.mu.Lock()
	defer s.mu.Unlock()
	needsDelivery := *outcome.Success || outcome.Branch != nil
	isNewest := s.state.pendingOutcome == nil || s.state.pendingOutcome.StartedAtMs <= outcome.StartedAtMs
	if needsDelivery && isNewest {
		s.state.pendingOutcome = outcome
	}
}

func (s *session) acknowledgeOutcome(outcome *wire.Outcome, revision uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.state.pendingOutcome == outcome {
		s.state.pendingOutcome = nil
	}
	if outcome.Epoch == s.state.epoch {
		s.state.ackedRevision = max(s.state.ackedRevision, revision)
	}
}

func (s *session) estimateBytes() int {
	snapshot := s.copyState()
	totalBytes := len(s.token)
	for _, state := range snapshot.listStates() {
		totalBytes += sessionOverheadBytes + state.editBytes + cap(state.identities)*int(unsafe.Sizeof(messageIdentity{})) + cap(state.edits)*int(unsafe.Sizeof(editedMessage{}))
	}
	return totalBytes
}

// sessionCache is an LRU cache of sessions that pins those in use, because two instances of one session would not
// serialize their calls.
type sessionCache struct {
	mu             sync.Mutex
	activeByToken  map[subjects.Token]*session
	recentSessions *lru.Cache[subjects.Token, *session]
}

func newSessionCache(maxBytes int) *sessionCache {
	return &sessionCache{activeByToken: map[subjects.Token]*session{}, recentSessions: lru.New[subjects.Token, *session](maxBytes)}
}

func (c *sessionCache) acquire(token subjects.Token) *session {
	c.mu.Lock()
	defer c.mu.Unlock()
	cachedSession, found := c.activeByToken[token]
	if !found {
		if cachedSession, found = c.recentSessions.Get(token); !found {
			cachedSession = &session{token: token, callLock: make(chan struct{}, 1), state: sessionState{branchState: &branchState{}}}
		}
		c.activeByToken[token] = cachedSession
	}
	cachedSession.refCount++
	return cachedSession
}

func (c *sessionCache) release(session *session) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if session.refCount--; session.refCount == 0 {
		delete(c.activeByToken, session.token)
	}
	c.recentSessions.Put(session.token, session, session.estimateBytes())
}
