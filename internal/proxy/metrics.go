package proxy

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/secateur/secateur/client"
	"github.com/secateur/secateur/internal/wire"
)

type metrics struct {
	requests, retries, disabledCapabilities *prometheus.CounterVec
	delay                                   prometheus.Histogram

	rounds, degradedRequests, removedChars          prometheus.Counter
	promptTokens, cacheReadTokens, cacheWriteTokens prometheus.Counter
}

func newMetrics(registry *prometheus.Registry, bodyBudget *memoryBudget) *metrics {
	const prefix = "secateur_proxy_"
	factory := promauto.With(registry)
	newCounter := func(name, help string) prometheus.Counter {
		return factory.NewCounter(prometheus.CounterOpts{Name: prefix + name, Help: help})
	}
	collectors := &metrics{
		requests: factory.NewCounterVec(prometheus.CounterOpts{
			Name: prefix + "requests_total", Help: "Requests, by why they were or were not pruned.",
		}, []string{"reason"}),
		retries: factory.NewCounterVec(prometheus.CounterOpts{
			Name: prefix + "retries_total", Help: "Retries after a provider rejection, by recovery strategy and whether the provider accepted the retry.",
		}, []string{"recovery", "accepted"}),
		disabledCapabilities: factory.NewCounterVec(prometheus.CounterOpts{
			Name: prefix + "levers_given_up_total", Help: "Sessions observed with a disabled capability; the lever label names the capability.",
		}, []string{"lever"}),
		delay: factory.NewHistogram(prometheus.HistogramOpts{
			Name: prefix + "delay_seconds", Help: "Time from the end of a model request's body until it is forwarded.",
			Buckets: prometheus.ExponentialBuckets(0.00025, 2, 14),
		}),
		rounds:           newCounter("rounds_total", "Requests that opened a round."),
		degradedRequests: newCounter("degraded_total", "Requests forwarded without a response from the pool."),
		removedChars:     newCounter("chars_removed_total", "Characters removed by edits, summed over all requests."),
		promptTokens:     newCounter("prompt_tokens_total", "Prompt tokens that providers reported, cached or not."),
		cacheReadTokens:  newCounter("cache_read_tokens_total", "Prompt tokens read from a provider's cache."),
		cacheWriteTokens: newCounter("cache_write_tokens_total", "Prompt tokens written to a provider's cache."),
	}
	factory.NewGaugeFunc(prometheus.GaugeOpts{Name: prefix + "body_bytes", Help: "Bytes of memory used by the bodies of requests in progress."},
		func() float64 { return float64(bodyBudget.usedBytes.Load()) })
	for _, reason := range []wire.Reason{client.ReasonDegraded, reasonOverloaded, reasonBodyNotReceived} {
		collectors.requests.WithLabelValues(string(reason))
	}
	for _, strategy := range recoveryStrategies {
		collectors.retries.WithLabelValues(string(strategy), "true")
		collectors.retries.WithLabelValues(string(strategy), "false")
	}
	return collectors
}

func (m *metrics) observeDelay(start time.Time) { m.delay.Observe(time.Since(start).Seconds()) }

func (m *metrics) countRequest(reason wire.Reason, view *client.View) {
	m.requests.WithLabelValues(string(reason)).Inc()
	switch reason {
	case client.ReasonPruned:
		m.rounds.Inc()
	case client.ReasonDegraded:
		m.degradedRequests.Inc()
	}
	if view != nil {
		m.removedChars.Add(float64(view.CharsRemoved))
	}
}

func (m *metrics) countTokens(usage *wire.Usage) {
	if usage != nil {
		m.promptTokens.Add(float64(usage.PromptTokens))
		m.cacheReadTokens.Add(float64(usage.CacheReadTokens))
		m.cacheWriteTokens.Add(float64(usage.CacheWriteTokens))
	}
}
