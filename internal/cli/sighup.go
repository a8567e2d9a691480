package cli

import (
	"os"
	"os/signal"
	"syscall"

	"github.com/rs/zerolog"
)

// ReloadSignals receives SIGHUP, which then does not terminate the process. One signal that arrives before
// HandleReloads is buffered.
type ReloadSignals chan os.Signal

// CatchReloadSignals starts intercepting SIGHUP. Call it at the start of a server command.
func CatchReloadSignals() ReloadSignals {
	signals := make(ReloadSignals, 1)
	signal.Notify(signals, syscall.SIGHUP)
	return signals
}

// HandleReloads starts a goroutine that calls reload for each SIGHUP until the process exits. It does nothing if s is
// nil.
func (s ReloadSignals) HandleReloads(log zerolog.Logger, reload func() error) {
	if s == nil {
		return
	}
	go func() {
		for range s {
			if err := reload(); err != nil {
				log.Error().Err(err).Msg("SIGHUP: reload failed; the invalid file's previous values remain in effect")
			} else {
				log.Info().Msg("SIGHUP: reloaded")
			}
		}
	}()
}
