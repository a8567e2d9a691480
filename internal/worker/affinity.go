package worker

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"golang.org/x/sync/errgroup"

	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

const (
	// nonOwnedSessionTTL is how long an idle non-owned session stays cached. It covers consecutive requests, such as
	// those that arrive while the preferred worker is unresponsive.
	nonOwnedSessionTTL = time.Second
	// minHandoffRecords is the minimum log tail length that justifies a snapshot at shutdown.
	minHandoffRecords = 8
	// handoffTimeout keeps shutdown well within the stop timeout of service managers.
	handoffTimeout = 3 * time.Second
	// announcementBufferSize holds the announcements of a large pool whose workers start simultaneously.
	announcementBufferSize = 4096
)

// nonOwnedSessions tracks the last use of each cached session whose preferred worker is another worker.
type nonOwnedSessions struct {
	mu             sync.Mutex
	lastUseByToken map[subjects.Token]time.Time
}

// startAffinity enables session affinity. Each session has a preferred worker, chosen by rendezvous hashing over the
// member list, and clients send its requests to that worker's direct subjects so that its cache stays current.
// startAffinity subscribes to those subjects, announces the worker and starts the membership loop. If the NATS user
// lacks the permissions, the worker serves only the queue group.
func (w *Worker) startAffinity(inbox chan *nats.Msg) error {
	announcements, workerAddress := make(chan *nats.Msg, announcementBufferSize), w.membership.formatAddress()
	directSubjects := []string{workerAddress.PingSubject(), subjects.AnyWorker.PingSubject()}
	for _, subject := range sessionSubjects {
		directSubjects = append(directSubjects, workerAddress.Subject(subject))
	}
	queueSubscriptionCount := len(w.subscriptions)
	err := w.subscribe(announcements, "", subjects.Workers)
	if err == nil {
		err = w.subscribe(inbox, "", directSubjects...)
	}
	if err == nil {
		w.membership.publishAnnouncement(wire.AnnouncementAlive)
		err = w.checkPermissions(subjects.Workers)
	}
	if errors.Is(err, nats.ErrPermissionViolation) {
		w.log.Warn().Err(err).Msg("session affinity is disabled, so additional workers add little throughput; grant this NATS user the permissions in roles.conf, and restart")
		for _, subscription := range w.subscriptions[queueSubscriptionCount:] {
			_ = subscription.Unsubscribe() // otherwise the server rejects the subscription on each reconnection
		}
		w.subscriptions = w.subscriptions[:queueSubscriptionCount]
		return nil
	} else if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(context.Background())
	var wg sync.WaitGroup
	wg.Go(func() { w.runMembershipLoop(ctx, announcements) })
	w.stopAffinity = func() { cancel(); wg.Wait() }
	return nil
}

// runMembershipLoop processes announcements and sends heartbeats until ctx is done. After each change of the member
// list, it recomputes which cached sessions are non-owned.
func (w *Worker) runMembershipLoop(ctx context.Context, announcements <-chan *nats.Msg) {
	heartbeatTicker := time.NewTicker(heartbeatInterval)
	defer heartbeatTicker.Stop()
	for {
		previousMemberList := w.membership.memberList.Load()
		select {
		case msg := <-announcements:
			w.membership.handleAnnouncement(msg.Data)
		case <-heartbeatTicker.C:
			w.membership.sendHeartbeat()
			w.evictIdleNonOwnedSessions()
		case <-ctx.Done():
			w.membership.leavePool()
			return
		}
		if w.membership.memberList.Load() != previousMemberList {
			for _, token := range w.cache.Keys() {
				w.updateNonOwnedSession(token, !w.membership.isPreferredWorker(token))
			}
		}
	}
}

// cacheSession caches the session of call. A client without affinity support may send its next request to any worker,
// so its session is never marked as non-owned.
func (w *Worker) cacheSession(call *sessionCall) {
	w.cache.Put(call.token, call.session, call.session.EstimateMemoryBytes())
	w.updateNonOwnedSession(call.token, call.usesAffinity && !w.membership.isPreferredWorker(call.token))
}

func (w *Worker) updateNonOwnedSession(token subjects.Token, isNonOwned bool) {
	w.nonOwnedSessions.mu.Lock()
	defer w.nonOwnedSessions.mu.Unlock()
	if isNonOwned {
		w.nonOwnedSessions.lastUseByToken[token] = time.Now()
	} else {
		delete(w.nonOwnedSessions.lastUseByToken, token)
	}
}

func (w *Worker) evictIdleNonOwnedSessions() {
	w.nonOwnedSessions.mu.Lock()
	defer w.nonOwnedSessions.mu.Unlock()
	for token, lastUseTime := range w.nonOwnedSessions.lastUseByToken {
		if time.Since(lastUseTime) > nonOwnedSessionTTL {
			delete(w.nonOwnedSessions.lastUseByToken, token)
			if !w.membership.isPreferredWorker(token) {
				w.cache.Remove(token)
			}
		}
	}
}

// handOffSessions snapshots the cached sessions, most recently used first, so that their next preferred workers replay
// few log records. No call may be in progress.
func (w *Worker) handOffSessions() {
	if memberList := w.membership.memberList.Load(); memberList == nil || len(memberList.Workers) == 0 || !w.nc.IsConnected() {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), handoffTimeout)
	defer cancel()
	saveGroup, ctx := errgroup.WithContext(ctx)
	saveGroup.SetLimit(saveConcurrency)
	for _, token := range slices.Backward(w.cache.Keys()) {
		if session, _ := w.cache.Get(token); ctx.Err() == nil && session.TailRecordCount() >= minHandoffRecords {
			saveGroup.Go(func() error { return w.store.SaveSnapshot(ctx, session.TakeSnapshot()) })
		}
	}
	if err := saveGroup.Wait(); err != nil {
		w.log.Warn().Err(err).Msg("could not snapshot every session at shutdown; the remaining sessions will be replayed from the log")
	}
}

// pingOperation is the operation of a liveness check, which has no session.
const pingOperation = "ping"

// parseSubject parses the subject of a request. isDirect is true if the subject has a worker prefix.
func parseSubject(subject string) (token subjects.Token, operation string, isDirect bool) {
	if subject == subjects.Recall {
		return "", recallOperation, false
	}
	workerPrefix, sessionSuffix, found := strings.Cut(subject, "session.")
	if !found {
		return "", pingOperation, true
	}
	encodedToken, operation, _ := strings.Cut(sessionSuffix, ".")
	return subjects.Token(encodedToken), operation, workerPrefix != ""
}
