package worker

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/secateur/secateur/internal/engine"
	"github.com/secateur/secateur/internal/lru"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/settingsstatus"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/wire"
)

const (
	// settingsPollInterval is the time between reads of the pool's settings, and settingsTimeout bounds each read.
	settingsPollInterval = time.Second
	settingsTimeout      = 2 * time.Second
	// A request's config is reported as shadowing the pool's settings for requestConfigTTL, for at most
	// maxTrackedTenants tenants.
	requestConfigTTL  = 10 * time.Minute
	maxTrackedTenants = 256
)

// liveSettings holds the current engine. A change of the file or of the pool's settings replaces the engine with a
// modified copy, so requests read it without a lock.
type liveSettings struct {
	engine  atomic.Pointer[engine.Engine]
	version atomic.Uint64
	// configByTenant holds the most recent request config of each tenant.
	configByTenant *lru.Cache[string, requestConfig]

	// readMutex prevents an earlier read from overwriting a later one.
	readMutex sync.Mutex
	// storedAt distinguishes the applied version from another with the same number after a restore. It is nil before
	// the first successful read.
	storedAt    *time.Time
	updateMutex sync.Mutex
}

type requestConfig struct {
	config     *wire.Config
	receivedAt time.Time
}

func (w *Worker) engine() *engine.Engine { return w.settings.engine.Load() }

func (l *liveSettings) updateDefaults(mutate func(*settings.Defaults)) {
	l.updateMutex.Lock()
	defer l.updateMutex.Unlock()
	nextEngine := *l.engine.Load()
	mutate(&nextEngine.Defaults)
	l.engine.Store(&nextEngine)
}

// Reload replaces the worker's file settings and keeps the pool's settings.
func (w *Worker) Reload(fileSettings settings.Defaults) {
	w.settings.updateDefaults(func(defaults *settings.Defaults) { fileSettings.Pool = defaults.Pool; *defaults = fileSettings })
}

// startSettingsPolling reads the pool's settings once before the worker serves, and then polls them until ctx is done.
func (w *Worker) startSettingsPolling(ctx context.Context, initialEngine engine.Engine) {
	// Assume mode "off" until the first successful read, because the unread settings may disable pruning.
	initialEngine.Defaults.Pool = &settings.Defaults{Mode: settings.ModeOff}
	w.settings.engine.Store(&initialEngine)
	w.settings.configByTenant = lru.New[string, requestConfig](maxTrackedTenants)
	w.refreshSettings(ctx)
	w.backgroundTasks.Go(func() {
		for {
			select {
			case <-ctx.Done():
				return
			case <-time.After(settingsPollInterval):
				w.refreshSettings(ctx)
			}
		}
	})
}

func (w *Worker) refreshSettings(ctx context.Context) {
	liveState := &w.settings
	liveState.readMutex.Lock()
	defer liveState.readMutex.Unlock()
	storedVersion, err := w.fetchSettings(ctx)
	if err == nil && liveState.storedAt != nil && storedVersion.Version == liveState.version.Load() && storedVersion.CreatedAt.Equal(*liveState.storedAt) {
		return
	}
	var pool *settings.Defaults
	if err == nil {
		pool, err = storedVersion.Parse()
	}
	switch {
	case ctx.Err() != nil:
	case err != nil && liveState.storedAt == nil:
		w.warnings.startWarning("settings").Err(err).Msg("could not read the pool's settings; no round starts until a read succeeds")
	case err != nil:
		w.warnings.startWarning("settings").Err(err).Uint64("version", liveState.version.Load()).Msg("could not read the pool's settings; the previous version remains in effect")
	default:
		liveState.updateDefaults(func(defaults *settings.Defaults) { defaults.Pool = pool })
		liveState.storedAt = &storedVersion.CreatedAt
		if liveState.version.Swap(storedVersion.Version) != storedVersion.Version {
			w.log.Info().Uint64("version", storedVersion.Version).Str("by", storedVersion.Author).Strs("shadowed", settings.DescribeShadowedKeys(pool, &w.engine().Defaults)).
				Msg("applied the pool's settings")
		}
	}
}

// fetchSettings reads the pool's settings from the stream leader. It falls back to a replica, which may be stale, only
// if the worker has not read any version yet.
func (w *Worker) fetchSettings(ctx context.Context) (store.Settings, error) {
	leaderCtx, cancel := context.WithTimeout(ctx, settingsTimeout)
	defer cancel()
	storedVersion, err := w.store.ReadSettings(leaderCtx)
	if err == nil || w.settings.storedAt != nil {
		return storedVersion, err
	}
	replicaCtx, cancel := context.WithTimeout(ctx, settingsTimeout)
	defer cancel()
	history, err := w.store.ReadSettingsHistory(replicaCtx)
	if len(history) > 0 {
		storedVersion = history[len(history)-1]
	}
	return storedVersion, err
}

// inferTenant sets an empty request.Tenant to the tenant in sessionID, if the settings have a section for that tenant.
// A proxy from the release with format version 1 sends the tenant only in the session ID.
func (w *Worker) inferTenant(sessionID string, request *wire.Request) {
	if request.Tenant != "" {
		return
	}
	if tenantName := wire.ParseSessionTenant(sessionID); w.engine().Defaults.HasTenant(tenantName) {
		request.Tenant = tenantName
	}
}

// recordRequestConfig records the config of an answered request, for the report of shadowed pool settings.
func (w *Worker) recordRequestConfig(request *wire.Request, receivedAt time.Time) {
	if request.Config != nil {
		w.settings.configByTenant.Put(request.Tenant, requestConfig{request.Config, receivedAt}, 1)
	}
}

// startStatusResponder must be the last subscription at startup, because a permission violation on its subject would
// overwrite that of another subject in the connection's LastError.
func (w *Worker) startStatusResponder(ctx context.Context) {
	context.AfterFunc(ctx, settingsstatus.StartResponder(w.nc, "worker", func(pool *settings.Defaults) settingsstatus.Status {
		w.refreshSettings(ctx)
		status := settingsstatus.Status{Version: new(w.settings.version.Load()), ShadowedByFile: settings.DescribeShadowedKeys(pool, &w.engine().Defaults)}
		for _, tenantName := range w.settings.configByTenant.Keys() {
			if entry, found := w.settings.configByTenant.Get(tenantName); found && time.Since(entry.receivedAt) < requestConfigTTL {
				status.ShadowedByRequests = append(status.ShadowedByRequests, settings.DescribeTenantShadowedKeys(pool, tenantName, entry.config)...)
			}
		}
		slices.Sort(status.ShadowedByRequests)
		return status
	}))
}
