package proxy

import (
	"bytes"
	"sync"
	"time"

	"github.com/rs/zerolog"

	"github.com/secateur/secateur/client"
	"github.com/secateur/secateur/internal/lru"
	"github.com/secateur/secateur/internal/wire"
)

const boundThinkingWarning = "pruning skipped: this model binds its thinking to the history, so it would reject an edit before a thinking block; " +
	`set boundThinking to "drop" to prune and lose that reasoning, or side to "server" to let Anthropic clear results`

// eventLogger writes the proxy's log and suppresses repetition. Per-session events are deduplicated through
// countsByKey, an LRU cache, and proxy-wide events are rate-limited.
type eventLogger struct {
	log zerolog.Logger
	// Each of these loggers writes at most one line every ten seconds.
	outageLog, unreadableBodyLog, misdirectedLog, overloadLog zerolog.Logger
	logClearings                                              bool

	mu          sync.Mutex
	countsByKey *lru.Cache[logKey, int64]
}

type logKey struct{ session, event string }

// logSamplePeriod is the period in which each sampled logger writes at most one message.
const logSamplePeriod = 10 * time.Second

func newEventLogger(log zerolog.Logger, logClearings bool) *eventLogger {
	newSampledLogger := func() zerolog.Logger { return log.Sample(&zerolog.BurstSampler{Burst: 1, Period: logSamplePeriod}) }
	return &eventLogger{
		log: log, outageLog: newSampledLogger(), unreadableBodyLog: newSampledLogger(), misdirectedLog: newSampledLogger(), overloadLog: newSampledLogger(),
		logClearings: logClearings, countsByKey: lru.New[logKey, int64](logKeyCacheBytes),
	}
}

// recordIncrease stores count under key, and reports whether it exceeds the previous count.
func (l *eventLogger) recordIncrease(key logKey, count int64) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	previousCount, _ := l.countsByKey.Get(key)
	l.countsByKey.Put(key, count, entryOverheadBytes+len(key.session)+len(key.event))
	return count > previousCount
}

func (l *eventLogger) logView(session string, view *client.View) {
	for _, warning := range view.Warnings {
		if l.recordIncrease(logKey{event: warning}, 1) {
			l.log.Warn().Str("session", session).Msg(warning)
		}
	}
	level := zerolog.DebugLevel
	switch view.Reason {
	case client.ReasonDegraded:
		l.outageLog.Warn().Err(view.Degraded).Str("session", session).Msg("forwarding with the last known edits")
	case wire.ReasonBoundThinking:
		if l.recordIncrease(logKey{session, "bound thinking"}, 1) {
			l.log.Warn().Str("session", session).Msg(boundThinkingWarning)
		}
	case client.ReasonPruned:
		level = zerolog.InfoLevel
	}
	l.log.WithLevel(level).Str("session", session).Str("reason", string(view.Reason)).
		Int64("charsBefore", view.CharsBefore).Int64("charsAfter", view.CharsAfter).Msg("request")
}

func (l *eventLogger) logThinkingRejection(session string) {
	if l.recordIncrease(logKey{session, "unbound"}, 1) {
		l.log.Warn().Str("session", session).Msg("the provider rejected the thinking blocks of an unmodified request; " +
			"if the conversation had edits before a `forget`, a new session ID or a new key, run `secateur restore` on this session to continue it")
	}
}

// logRecovery never quotes the provider's error, which can contain message content.
func (l *eventLogger) logRecovery(session string, status int, strategy recoveryStrategy) {
	l.log.Warn().Str("session", session).Int("status", status).Str("recovery", string(strategy)).Msg("the provider rejected a request and accepted its retry")
}

// logServerClearing logs each server-side clearing once, although the provider repeats it in every response.
func (l *eventLogger) logServerClearing(session string, clearing *wire.ServerCleared) {
	if l.logClearings && clearing != nil && l.recordIncrease(logKey{session, "cleared"}, clearing.ToolUses+1) {
		l.log.Info().Str("session", session).Msg(clearing.String())
	}
}

func (l *eventLogger) logUnreadableBody(cause error) {
	l.unreadableBodyLog.Warn().Err(cause).Msg("cannot parse the request body; forwarding it unpruned")
}

func (l *eventLogger) logMisdirected(cause error) { l.misdirectedLog.Warn().Msg(cause.Error()) }

func (l *eventLogger) logSignedRequest() {
	if l.recordIncrease(logKey{event: "signed"}, 1) {
		l.log.Warn().Msg("forwarding requests with an AWS signature unpruned; AWS rejects a signature computed for the proxy's address; " +
			"use a Bedrock API key, or start the proxy with --bedrock-sign")
	}
}

func (l *eventLogger) logOverload() {
	l.overloadLog.Warn().Msg("rejecting requests while the body budget is exhausted; raise --body-budget, or add a proxy")
}

// Write receives the lines that net/http logs when a response is interrupted.
func (l *eventLogger) Write(line []byte) (int, error) {
	l.log.Warn().Msg(string(bytes.TrimSpace(line)))
	return len(line), nil
}
