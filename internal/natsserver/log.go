package natsserver

import (
	"fmt"
	"regexp"
	"sync"

	"github.com/rs/zerolog"
)

// storageFailurePattern matches the log lines after which a stream, or all of JetStream, accepts no more writes. The
// server's health check misses a failed flush or sync, and does not report the cause.
var storageFailurePattern = regexp.MustCompile(`(?i)critical write error|will be DISABLED|disabling JetStream`)

// serverLogger forwards the NATS server's log to zerolog and detects storage failures in it. A fatal error is recorded
// instead of exiting the process.
type serverLogger struct {
	log            zerolog.Logger
	onWriteFailure func(cause string)

	mu       sync.Mutex
	fatalErr error
}

func (l *serverLogger) Noticef(format string, args ...any) { l.log.Debug().Msgf(format, args...) }
func (l *serverLogger) Warnf(format string, args ...any)   { l.forwardLine(l.log.Warn(), format, args) }
func (l *serverLogger) Errorf(format string, args ...any)  { l.forwardLine(l.log.Error(), format, args) }

func (l *serverLogger) forwardLine(event *zerolog.Event, format string, args []any) {
	line := fmt.Sprintf(format, args...)
	event.Msg(line)
	// Match format rather than line, because args can contain client-controlled text.
	if storageFailurePattern.MatchString(format) {
		l.onWriteFailure(line)
	}
}

// Debugf and Tracef discard their lines, because traces contain message payloads.
func (l *serverLogger) Debugf(string, ...any) {}
func (l *serverLogger) Tracef(string, ...any) {}

func (l *serverLogger) Fatalf(format string, args ...any) {
	l.log.Error().Msgf(format, args...)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.fatalErr = fmt.Errorf("start the NATS server: %s", fmt.Sprintf(format, args...))
}

func (l *serverLogger) fatalError() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.fatalErr
}
