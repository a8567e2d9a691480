package worker

import (
	"sync"
	"time"

	"github.com/rs/zerolog"
)

// Each topic logs at most warningBurst warnings per warningPeriod.
const (
	warningBurst  = 5
	warningPeriod = 10 * time.Second
)

// throttledLog rate-limits warnings per topic, so that a burst on one topic neither fills the log nor suppresses other
// topics.
type throttledLog struct {
	log           zerolog.Logger
	loggerByTopic sync.Map // string to *zerolog.Logger
}

func newThrottledLog(log zerolog.Logger) *throttledLog { return &throttledLog{log: log} }

// startWarning returns a warning event for topic. Topics must come from a fixed set, because their loggers are never
// freed.
func (t *throttledLog) startWarning(topic string) *zerolog.Event {
	log, ok := t.loggerByTopic.Load(topic)
	if !ok {
		sampledLog := t.log.Sample(&zerolog.BurstSampler{Burst: warningBurst, Period: warningPeriod})
		log, _ = t.loggerByTopic.LoadOrStore(topic, &sampledLog)
	}
	return log.(*zerolog.Logger).Warn()
}

// formatSessionID returns the session ID in the form that commands accept, or the raw token if it cannot be decoded.
func (c *sessionCall) formatSessionID() string {
	if id, err := c.token.Decode(); err == nil {
		return id
	}
	return string(c.token)
}
