package worker

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/textfmt"
)

// inspectionInterval is the maximum time between pool-wide inspections, and the timeout of each.
const inspectionInterval = 10 * time.Second

// retentionGracePeriod delays expiry after the retention is shortened, so that workers with a longer retention can
// reconnect and raise it again.
const retentionGracePeriod = 5 * time.Second

// maintenanceState holds the state of the maintenance loop. The loop periodically inspects the pool for data loss,
// raises the pool's retention to at least this worker's, and expires idle sessions at jittered intervals.
type maintenanceState struct {
	// configuredRetention is this worker's retention, and poolRetention is the pool's at the last inspection. 0 means
	// unlimited.
	configuredRetention, poolRetention time.Duration
	// serverID identifies the server process whose files were last inspected.
	serverID string
	// nextExpiryTime is when idle sessions are next expired.
	nextExpiryTime time.Time
}

// isShorterRetention reports whether retention is shorter than otherRetention, where 0 means unlimited.
func isShorterRetention(retention, otherRetention time.Duration) bool {
	return retention != 0 && (otherRetention == 0 || retention < otherRetention)
}

// computeSweepInterval returns a tenth of retention, clamped to the range from 1 second to 1 hour.
func computeSweepInterval(retention time.Duration) time.Duration {
	if retention == 0 {
		return time.Hour
	}
	return min(max(retention/10, time.Second), time.Hour)
}

func addJitter(delay time.Duration) time.Duration { return delay/2 + rand.N(delay) }

// scheduleExpiry schedules an expiry about a minute at most after minDelay. It also runs at startup; otherwise a
// frequently restarted worker would never expire sessions.
func (s *maintenanceState) scheduleExpiry(retention, minDelay time.Duration) {
	s.nextExpiryTime = time.Now().Add(minDelay + addJitter(min(computeSweepInterval(retention), time.Minute)))
}

// startMaintenance inspects the pool once before the worker serves, and starts the maintenance loop.
func (w *Worker) startMaintenance(ctx context.Context, options Options) {
	w.store.WatchLosses(store.LossWatcher{Report: w.reportLoss})
	state := &maintenanceState{configuredRetention: options.Retention, poolRetention: options.Retention}
	if options.EnsureResources != nil {
		_ = w.store.InspectBucket(ctx) // inspectPool reports a repeated failure
		options.EnsureResources()
	}
	state.scheduleExpiry(state.configuredRetention, 0)
	var err error
	if options.OwnsPool {
		err = w.shortenRetention(ctx, state)
	}
	if err = errors.Join(err, w.inspectPool(ctx, state)); err != nil {
		w.log.Warn().Err(err).Msg("could not record the retention")
	}
	w.backgroundTasks.Go(func() { w.runMaintenanceLoop(ctx, state) })
}

func (w *Worker) shortenRetention(ctx context.Context, state *maintenanceState) error {
	ctx, cancel := context.WithTimeout(ctx, inspectionInterval)
	defer cancel()
	previousRetention, isKnown := w.store.ReadRetention(ctx)
	if !isKnown || !isShorterRetention(state.configuredRetention, previousRetention) {
		return nil
	}
	w.log.Warn().Str("old", textfmt.FormatRetention(previousRetention)).Str("new", textfmt.FormatRetention(state.configuredRetention)).Msg("--retention shortens the pool's retention")
	state.scheduleExpiry(state.configuredRetention, retentionGracePeriod)
	return w.store.SetRetention(ctx, state.configuredRetention)
}

// inspectPool checks for data loss that is not specific to a session, and raises the pool's retention to at least this
// worker's.
func (w *Worker) inspectPool(ctx context.Context, state *maintenanceState) error {
	ctx, cancel := context.WithTimeout(ctx, inspectionInterval)
	defer cancel()
	inspectionErr := errors.Join(w.store.InspectBucket(ctx), w.store.InspectBlobs(ctx))
	if serverID := w.nc.ConnectedServerId(); serverID != state.serverID {
		err := w.store.InspectFiles(ctx)
		if inspectionErr = errors.Join(inspectionErr, err); err == nil {
			state.serverID = serverID
		}
	}
	if inspectionErr != nil && !errors.Is(ctx.Err(), context.Canceled) {
		w.warnings.startWarning("inspect").Err(inspectionErr).Msg("could not inspect the streams")
	}
	retention, err := w.store.ExtendRetention(ctx, state.configuredRetention)
	if err != nil {
		return err
	}
	gaugeValue := 0.0
	if retention != state.configuredRetention {
		gaugeValue = 1
	}
	w.metrics.retentionOverridden.Set(gaugeValue)
	if retention != state.configuredRetention && retention != state.poolRetention {
		w.log.Warn().Str("own", textfmt.FormatRetention(state.configuredRetention)).Str("pool", textfmt.FormatRetention(retention)).
			Msg("the pool's retention is longer than --retention, and applies; to shorten it, run `secateur init --pool-retention`")
	}
	if isShorterRetention(retention, state.poolRetention) {
		state.scheduleExpiry(retention, retentionGracePeriod)
	}
	state.poolRetention = retention
	return nil
}

// runMaintenanceLoop inspects the pool and expires idle sessions until ctx is done.
func (w *Worker) runMaintenanceLoop(ctx context.Context, state *maintenanceState) {
	for reconnectCount := w.nc.Stats().Reconnects; w.waitForInspection(ctx, reconnectCount, min(time.Until(state.nextExpiryTime), computeSweepInterval(state.configuredRetention), inspectionInterval)); {
		reconnectCount = w.nc.Stats().Reconnects
		err := w.inspectPool(ctx, state)
		if time.Now().After(state.nextExpiryTime) {
			if err == nil && state.poolRetention > 0 {
				err = w.expireSessions(ctx, state.poolRetention)
			}
			state.nextExpiryTime = time.Now().Add(addJitter(computeSweepInterval(state.poolRetention)))
		}
		if err != nil && ctx.Err() == nil {
			w.warnings.startWarning("sweep").Err(err).Msg("could not finish the sweep for idle sessions")
		}
	}
}

// waitForInspection waits for delay, and returns false if ctx is done first. It returns early after a reconnection,
// because the server may have restarted with lost data or a shorter retention.
func (w *Worker) waitForInspection(ctx context.Context, reconnectCount uint64, delay time.Duration) bool {
	const reconnectPollInterval = 500 * time.Millisecond // bounds the delay until a reconnection is detected
	timeout := time.After(delay)
	for pollTicks := time.Tick(reconnectPollInterval); w.nc.Stats().Reconnects == reconnectCount; {
		select {
		case <-ctx.Done():
			return false
		case <-timeout:
			return true
		case <-pollTicks:
		}
	}
	return true
}

func (w *Worker) expireSessions(ctx context.Context, retention time.Duration) error {
	expiredCount, err := w.store.Expire(ctx, retention)
	w.metrics.expiredSessions.Add(float64(expiredCount))
	if expiredCount > 0 {
		w.log.Info().Int("sessions", expiredCount).Msg("expired idle sessions")
	}
	return err
}
