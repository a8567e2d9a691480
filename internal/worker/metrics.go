package worker

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/secateur/secateur/internal/rollup"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/wire"
)

// metrics holds a worker's Prometheus collectors. No metric has a session label, so cardinality is bounded.
//
// Counters and the duration histogram are updated as the worker serves requests. Gauges other than retentionOverridden
// read the worker's state at scrape time. newMetrics records every collector in collectors, so that unregister can
// remove them from a registry that outlives the worker.
type metrics struct {
	requests, rounds, snapshots, losses             *prometheus.CounterVec
	duration                                        *prometheus.HistogramVec
	rollbacks, removedChars                         prometheus.Counter
	promptTokens, cacheReadTokens, cacheWriteTokens prometheus.Counter
	conflicts, loads, recordsRead, expiredSessions  prometheus.Counter
	repairedBodies                                  prometheus.Counter
	retentionOverridden                             prometheus.Gauge
	ledger                                          rollup.Metrics

	registry   *prometheus.Registry
	collectors []prometheus.Collector
}

func newMetrics(registry *prometheus.Registry, worker *Worker) *metrics {
	const prefix = "secateur_worker_"
	if registry == nil {
		registry = prometheus.NewRegistry()
	}
	workerMetrics := &metrics{registry: registry}
	addCounterVec := func(name, help string, labels ...string) *prometheus.CounterVec {
		vector := prometheus.NewCounterVec(prometheus.CounterOpts{Name: prefix + name + "_total", Help: help}, labels)
		workerMetrics.collectors = append(workerMetrics.collectors, vector)
		return vector
	}
	addCounter := func(name, help string) prometheus.Counter { return addCounterVec(name, help).WithLabelValues() }
	addGauge := func(name, help string, readValue func() int) {
		workerMetrics.collectors = append(workerMetrics.collectors, prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: prefix + name, Help: help}, func() float64 { return float64(readValue()) }))
	}

	workerMetrics.requests = addCounterVec("requests", "Requests, by the reason of their answer or the code of their error.", "operation", "reason")
	workerMetrics.rounds = addCounterVec("rounds", "Pruning rounds and new server-side clearings.", "side")
	workerMetrics.snapshots = addCounterVec("snapshots", "Attempts to write a snapshot.", "result")
	workerMetrics.rollbacks = addCounter("withdrawals", "Rounds rolled back: never sent, rejected, bypassed during an outage, or restored.")
	workerMetrics.removedChars = addCounter("chars_removed", "Characters that rounds removed.")
	workerMetrics.promptTokens = addCounter("prompt_tokens", "Prompt tokens that outcomes reported.")
	workerMetrics.cacheReadTokens = addCounter("cache_read_tokens", "Prompt tokens that providers read from their cache.")
	workerMetrics.cacheWriteTokens = addCounter("cache_write_tokens", "Prompt tokens that providers wrote to their cache.")
	workerMetrics.conflicts = addCounter("conflicts", "Writes that lost the compare-and-set and were decided again.")
	workerMetrics.loads = addCounter("loads", "Requests whose session was not in memory.")
	workerMetrics.recordsRead = addCounter("records_read", "Records replayed from the log.")
	workerMetrics.expiredSessions = addCounter("expired_sessions", "Idle sessions removed.")
	workerMetrics.losses = addCounterVec("losses", "Losses of stored data that this worker detected, each counted once.", "kind")
	workerMetrics.repairedBodies = addCounter("mended_bodies", "Lost message bodies repaired from a resent history.")
	workerMetrics.retentionOverridden = prometheus.NewGauge(prometheus.GaugeOpts{Name: prefix + "retention_overruled", Help: "1 while the pool's retention is longer than this worker's."})
	addGauge("ready", "1 while /readyz succeeds.", func() int {
		if worker.CheckReady() != nil {
			return 0
		}
		return 1
	})
	addGauge("requests_in_flight", "Requests being served or waiting.", worker.queues.countInFlight)
	addGauge("pool_workers", "Workers in this worker's member list, including itself.", worker.membership.countWorkers)
	addGauge("settings_version", "Applied version of the pool's settings, or 0 for none.", func() int { return int(worker.settings.version.Load()) })
	addGauge("cached_sessions", "Sessions in memory.", worker.cache.Len)
	addGauge("cached_bytes", "Size of the sessions in memory.", worker.cache.Bytes)
	workerMetrics.duration = prometheus.NewHistogramVec(prometheus.HistogramOpts{
		Name: prefix + "request_duration_seconds", Help: "Time from a request's arrival to its answer.",
		Buckets: []float64{.00025, .0005, .001, .0025, .005, .01, .025, .05, .1, .25, 1, 5},
	}, []string{"operation"})
	workerMetrics.collectors = append(workerMetrics.collectors, workerMetrics.duration, &workerMetrics.ledger, workerMetrics.retentionOverridden)
	workerMetrics.initializeSeries()
	registry.MustRegister(workerMetrics.collectors...)
	return workerMetrics
}

// initializeSeries creates the series that alerts use with the value 0, because Prometheus sees no increase in a series
// whose first sample is 1.
func (m *metrics) initializeSeries() {
	for _, operation := range []string{"pre-request", "outcome", "reset"} {
		m.duration.WithLabelValues(operation)
		for _, code := range []wire.Code{
			wire.CodeBadRequest, wire.CodeTooLarge, wire.CodeOverloaded, wire.CodeUnavailable,
			wire.CodeStorageFull, wire.CodeDamaged, wire.CodeUpgrade, wire.CodeInternal,
		} {
			m.requests.WithLabelValues(operation, string(code))
		}
	}
	for _, kind := range store.LossKinds {
		m.losses.WithLabelValues(string(kind))
	}
	for _, side := range []string{"client", "server"} {
		m.rounds.WithLabelValues(side)
	}
	for _, result := range []string{"ok", "failed"} {
		m.snapshots.WithLabelValues(result)
	}
}

func (m *metrics) unregister() {
	for _, collector := range m.collectors {
		m.registry.Unregister(collector)
	}
}

func (m *metrics) observeCall(call *sessionCall, reason string) {
	m.requests.WithLabelValues(call.operation, reason).Inc()
	m.duration.WithLabelValues(call.operation).Observe(time.Since(call.arrivalTime).Seconds())
}

func (m *metrics) countEvent(event *wire.Event) {
	if event.IsRollback {
		m.rollbacks.Inc()
		return
	}
	m.rounds.WithLabelValues(event.Side).Inc()
	m.removedChars.Add(float64(max(0, event.CharsBefore-event.CharsAfter)))
}

func (m *metrics) countUsage(usage *wire.Usage) {
	if usage != nil {
		m.promptTokens.Add(float64(max(0, usage.PromptTokens)))
		m.cacheReadTokens.Add(float64(max(0, usage.CacheReadTokens)))
		m.cacheWriteTokens.Add(float64(max(0, usage.CacheWriteTokens)))
	}
}
