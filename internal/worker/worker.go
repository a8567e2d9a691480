// Package worker serves the requests of gateways. For each request, a Worker loads the session's state, calls the
// engine, commits the decision and only then replies. Options configures a Worker, and Limits bounds its memory.
package worker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/rs/zerolog"

	"github.com/secateur/secateur/internal/engine"
	"github.com/secateur/secateur/internal/lru"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

// QueueGroup is the queue group of all workers.
const QueueGroup = "secateur-workers"

const (
	// requestTimeout is measured from a request's arrival, and is much longer than the client's timeout.
	requestTimeout = 5 * time.Second
	// inboxCapacity absorbs a burst of messages while the dispatcher, which never blocks, is not scheduled.
	inboxCapacity = 16384
)

// Limits bounds a worker's memory. A field that is 0 takes its value from DefaultLimits.
type Limits struct {
	// MaxRequests and MaxRequestBytes bound the requests that are executing or queued. One session may use a quarter of
	// the requests and half of the bytes.
	MaxRequests, MaxRequestBytes int
	// MaxCacheBytes bounds the session states in memory.
	MaxCacheBytes int
}

// DefaultLimits keeps a worker under 512 MB.
var DefaultLimits = Limits{MaxRequests: 1024, MaxRequestBytes: 64 << 20, MaxCacheBytes: 128 << 20}

// Options configures a worker.
type Options struct {
	Defaults settings.Defaults
	// DiscardBodies makes the worker store descriptors and decisions, but no message bodies.
	DiscardBodies bool
	// Retention is how long an idle session is stored; 0 means unlimited.
	Retention time.Duration
	// OwnsPool is true if the pool's only server is embedded in this worker. Retention then replaces a longer pool
	// retention.
	OwnsPool bool
	// EnsureResources creates the pool's missing streams and buckets, after the worker has reported their absence. It
	// may be nil.
	EnsureResources func()
	// CheckStorage returns an error if the embedded server cannot store data. It may be nil.
	CheckStorage func() error
	Limits       Limits
	Log          zerolog.Logger
	// Metrics may be nil.
	Metrics *prometheus.Registry
}

// Worker is one member of the pool.
type Worker struct {
	nc               *nats.Conn
	store            *store.Store
	settings         liveSettings
	discardBodies    bool
	checkStorage     func() error
	cache            *lru.Cache[subjects.Token, *store.Session]
	membership       *membership
	nonOwnedSessions nonOwnedSessions
	queues           *sessionQueues
	recallSemaphores recallSemaphores
	snapshotWriter   *snapshotWriter
	metrics          *metrics
	log              zerolog.Logger
	warnings         *throttledLog
	// decodeSlots and reassemblySlots are semaphores for the memory-intensive steps: decoding a large body and
	// reassembling a fragmented message.
	decodeSlots, reassemblySlots chan struct{}

	subscriptions []*nats.Subscription
	isDraining    atomic.Bool
	// hasUnaggregatedRecords is true if this worker has committed a record since its last ledger aggregation.
	hasUnaggregatedRecords atomic.Bool
	stopAffinity           func()
	stop                   context.CancelFunc
	backgroundTasks        sync.WaitGroup
}

// Start joins the queue group and announces the worker to its peers. The worker serves until Close is called.
func Start(nc *nats.Conn, sessionStore *store.Store, options Options) (*Worker, error) {
	limits := Limits{
		MaxRequests:     cmp.Or(options.Limits.MaxRequests, DefaultLimits.MaxRequests),
		MaxRequestBytes: cmp.Or(options.Limits.MaxRequestBytes, DefaultLimits.MaxRequestBytes),
		MaxCacheBytes:   cmp.Or(options.Limits.MaxCacheBytes, DefaultLimits.MaxCacheBytes),
	}
	worker := &Worker{
		nc: nc, store: sessionStore, discardBodies: options.DiscardBodies, checkStorage: options.CheckStorage,
		cache:      lru.New[subjects.Token, *store.Session](limits.MaxCacheBytes),
		membership: newMembership(nc), nonOwnedSessions: nonOwnedSessions{lastUseByToken: map[subjects.Token]time.Time{}}, stopAffinity: func() {},
		log: options.Log, warnings: newThrottledLog(options.Log),
		decodeSlots: make(chan struct{}, 2), reassemblySlots: make(chan struct{}, 2),
	}
	worker.queues, worker.recallSemaphores = newSessionQueues(limits, worker.serveCall), newRecallSemaphores()
	worker.metrics = newMetrics(options.Metrics, worker)
	worker.snapshotWriter = startSnapshotWriter(sessionStore, worker.metrics, worker.warnings)

	ctx, stop := context.WithCancel(context.Background())
	worker.stop = stop
	// A single channel for all subjects preserves the order of a gateway's outcome and its next request.
	inbox := make(chan *nats.Msg, inboxCapacity)
	worker.backgroundTasks.Go(func() { worker.dispatchMessages(ctx, inbox) })
	worker.startMaintenance(ctx, options)
	worker.backgroundTasks.Go(func() { worker.runLedgerAggregation(ctx) })
	worker.startSettingsPolling(ctx, engine.Engine{Defaults: options.Defaults, OmitTargets: options.DiscardBodies})
	err := worker.subscribe(inbox, QueueGroup, sessionSubjects...)
	if err == nil {
		err = worker.startAffinity(inbox)
	}
	if err == nil {
		err = worker.subscribeToRecall(inbox)
	}
	if err != nil {
		worker.Close()
		return nil, fmt.Errorf("join the queue group: %w", err)
	}
	worker.startStatusResponder(ctx)
	return worker, nil
}

var sessionSubjects = []string{subjects.AnySession.PreRequest(), subjects.AnySession.Outcome(), subjects.AnySession.Reset()}

// subscribe delivers the messages of subjectNames to inbox. An empty queueGroup creates plain subscriptions.
func (w *Worker) subscribe(inbox chan *nats.Msg, queueGroup string, subjectNames ...string) error {
	for _, subject := range subjectNames {
		subscription, err := w.nc.ChanQueueSubscribe(subject, queueGroup, inbox)
		if err != nil {
			return err
		}
		w.subscriptions = append(w.subscriptions, subscription)
	}
	return w.checkPermissions(subjectNames...)
}

// checkPermissions flushes the connection, and returns its last error if that is a permission violation for one of
// subjectNames.
func (w *Worker) checkPermissions(subjectNames ...string) error {
	if err := w.nc.Flush(); err != nil {
		return err
	}
	err := w.nc.LastError()
	for _, subject := range subjectNames {
		if errors.Is(err, nats.ErrPermissionViolation) && strings.Contains(err.Error(), strconv.Quote(subject)) {
			return err
		}
	}
	return nil
}

// CheckReady returns the reason why the worker cannot serve requests, or nil.
func (w *Worker) CheckReady() error {
	if w.checkStorage != nil {
		if err := w.checkStorage(); err != nil {
			return err
		}
	}
	switch {
	case w.isDraining.Load():
		return errors.New("the worker is draining")
	case !w.nc.IsConnected():
		return errors.New("the worker is not connected to NATS")
	}
	return nil
}

// Close leaves the pool, answers the requests already received, writes the pending snapshots, and snapshots the cached
// sessions for their next preferred workers.
func (w *Worker) Close() {
	w.isDraining.Store(true)
	w.stopAffinity()
	for _, subscription := range w.subscriptions {
		_ = subscription.Drain() // fails only without a connection, in which case no more messages arrive
	}
	w.flushConnection()
	w.stop()
	w.backgroundTasks.Wait()
	w.queues.close()
	w.snapshotWriter.close()
	w.handOffSessions()
	w.flushConnection()
	w.metrics.unregister()
}

// flushConnection waits for a round trip, after which the server has processed all published messages and its earlier
// deliveries have arrived.
func (w *Worker) flushConnection() {
	if w.nc.IsConnected() {
		if err := w.nc.FlushTimeout(requestTimeout); err != nil {
			w.log.Warn().Err(err).Msg("NATS did not confirm the drain")
		}
	}
}

func (w *Worker) dispatchMessages(ctx context.Context, inbox chan *nats.Msg) {
	for {
		select {
		case msg := <-inbox:
			w.admitMessage(msg)
		case <-ctx.Done():
			for len(inbox) > 0 {
				w.admitMessage(<-inbox)
			}
			return
		}
	}
}

func (w *Worker) admitMessage(msg *nats.Msg) {
	token, operation, isDirect := parseSubject(msg.Subject)
	memberListTag := msg.Header.Get(wire.HeaderMemberListTag)
	call := &sessionCall{
		msg: msg, token: token, operation: operation, arrivalTime: time.Now(),
		encoding: wire.ParseEncoding(msg.Header.Get(wire.HeaderContentType)), memberList: w.membership.findMemberListUpdate(memberListTag),
	}
	call.usesAffinity = isDirect || call.memberList != ""
	// The worker replies with its own permissions, so an arbitrary reply subject would let a client write to any
	// stream.
	if msg.Reply != "" && !strings.HasPrefix(msg.Reply, "_INBOX") && !strings.HasPrefix(msg.Reply, "_R_.") {
		w.metrics.observeCall(call, "dropped")
		w.warnings.startWarning("reply").Msg("dropped a request whose reply subject does not begin with _INBOX")
		return
	}
	if operation == pingOperation {
		w.sendReply(call, nil, nil)
	} else if call.isRecall() {
		w.admitRecall(call)
	} else if err := w.queues.enqueue(call); err != nil {
		w.rejectCall(call, err)
	}
}
