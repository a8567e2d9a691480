package dashboard

import (
	"context"
	"errors"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/secateur/secateur/internal/rollup"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

const (
	// maxConcurrentReads keeps page requests from starving a proxy in the same process.
	maxConcurrentReads = 4
	// openTimeout bounds the time until a page request detects an unavailable pool.
	openTimeout = 3 * time.Second
	// workerTimeout is how long a worker counts as live after its last announcement. Workers announce themselves every
	// second.
	workerTimeout = 4 * time.Second
)

// poolMonitor holds the state shared between page requests: the store, the ledger reader with its cache, and the live
// workers. It tracks workers by subscribing to their announcements, and removes a worker that announces its shutdown or
// exceeds workerTimeout.
type poolMonitor struct {
	nc            *nats.Conn
	readSemaphore chan struct{}
	announcements *nats.Subscription

	mu               sync.Mutex
	store            *store.Store
	reader           *rollup.Reader
	lastSeenByWorker map[string]time.Time
	startTime        time.Time
}

func newPoolMonitor(nc *nats.Conn) (monitor *poolMonitor, err error) {
	monitor = &poolMonitor{nc: nc, readSemaphore: make(chan struct{}, maxConcurrentReads), lastSeenByWorker: map[string]time.Time{}, startTime: time.Now()}
	monitor.announcements, err = nc.Subscribe(subjects.Workers, monitor.handleAnnouncement)
	return monitor, err
}

func (p *poolMonitor) close() {
	_ = p.announcements.Unsubscribe() // fails only if the connection has already closed the subscription
}

func (p *poolMonitor) handleAnnouncement(message *nats.Msg) {
	status, workerName, _ := strings.Cut(string(message.Data), " ")
	if _, isValid := wire.ParseDigest(workerName); !isValid {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.lastSeenByWorker[workerName] = time.Now(); status != wire.AnnouncementAlive {
		delete(p.lastSeenByWorker, workerName)
	}
	p.removeExpiredWorkers()
}

func (p *poolMonitor) removeExpiredWorkers() {
	maps.DeleteFunc(p.lastSeenByWorker, func(_ string, lastSeenTime time.Time) bool { return time.Since(lastSeenTime) > workerTimeout })
}

// workerStatus lists the workers that have announced themselves within workerTimeout.
type workerStatus struct {
	Names []string
	// HasNoWorkers is set if Names is empty although the monitor has been subscribed for longer than workerTimeout.
	HasNoWorkers bool
}

func (p *poolMonitor) computeWorkerStatus() workerStatus {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.removeExpiredWorkers()
	return workerStatus{slices.Sorted(maps.Keys(p.lastSeenByWorker)), len(p.lastSeenByWorker) == 0 && time.Since(p.startTime) > workerTimeout}
}

// loadPage fills request with the store, the worker status and the part of the ledger that its caller may see, and then
// calls loadData.
func (p *poolMonitor) loadPage(ctx context.Context, request *pageRequest, loadData func(context.Context, *pageRequest) (any, error)) (_ any, err error) {
	ctx, cancel := context.WithTimeout(ctx, pageTimeout)
	defer cancel()
	select {
	case p.readSemaphore <- struct{}{}:
		defer func() { <-p.readSemaphore }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if request.store, request.reader, err = p.openStore(ctx); err != nil {
		return nil, err
	}
	if request.visibleLedger, err = request.reader.Read(ctx, rollup.Filter{Tenant: request.Caller.Tenant}); err != nil {
		return nil, err
	}
	request.Workers = p.computeWorkerStatus()
	return loadData(ctx, request)
}

// openStore opens the store on every call, so that an unavailable pool is detected within openTimeout. It reuses the
// previous store and reader, to keep the reader's cache, unless the shard count or the replication has changed.
func (p *poolMonitor) openStore(ctx context.Context) (*store.Store, *rollup.Reader, error) {
	if !p.nc.IsConnected() {
		return nil, nil, nats.ErrDisconnected
	}
	ctx, cancel := context.WithTimeout(ctx, openTimeout)
	defer cancel()
	openedStore, err := store.Open(ctx, p.nc)
	if err != nil {
		return nil, nil, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.store == nil || p.store.ShardCount() != openedStore.ShardCount() || p.store.IsReplicated() != openedStore.IsReplicated() {
		if p.store != nil {
			go p.store.Close()
		}
		p.store, p.reader = openedStore, rollup.NewReader(openedStore)
	}
	return p.store, p.reader, nil
}

func (p *poolMonitor) convertToPageError(err error) *pageError {
	pageErr := &pageError{status: http.StatusServiceUnavailable, Title: "The pool cannot be read", Detail: err.Error(),
		Advice: "This page retries every few seconds."}
	// A denied call fails with a timeout; only the connection's last error shows the permission violation.
	switch connectionErr := p.nc.LastError(); {
	case !p.nc.IsConnected():
		pageErr.Title, pageErr.Detail = "The pool cannot be reached", ""
		pageErr.Advice = "Check that its NATS servers are running. Without the pool, proxies continue to forward requests, and open no new rounds. This page recovers automatically."
	case errors.Is(err, store.ErrNotProvisioned):
		pageErr.Title, pageErr.Detail = "This pool has not been set up yet", ""
		pageErr.Advice = "Start a worker or run `secateur init`. This page then updates automatically."
	case errors.Is(connectionErr, nats.ErrPermissionViolation) && strings.Contains(connectionErr.Error(), "$JS.API"):
		pageErr.Title, pageErr.Detail = "This NATS user may not read the pool", connectionErr.Error()
		pageErr.Advice = "Run `secateur dashboard` as the `support` user of `roles.conf`, with `--nats-inbox-prefix _INBOX_support`."
	}
	return pageErr
}
