package configfile

import (
	"github.com/rs/zerolog"
	"github.com/spf13/pflag"

	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/wire"
)

// Flags holds the values of --config and --mode.
type Flags struct {
	Path string
	mode modeFlag
}

// Register adds --config and --mode to flags.
func (f *Flags) Register(flags *pflag.FlagSet) {
	flags.StringVar(&f.Path, "config", "", "JSON5 settings `file`: a contextPruning object or a complete openclaw.json")
	flags.Var(&f.mode, "mode", "`policy`: off, cache-ttl, payback or auto; overrides the mode in --config")
}

// Load reads the file, applies --mode, and logs the effective mode and its source. If neither sets a mode, defaultMode
// applies unless the pool sets one. If defaultMode is also empty, the log message ends with unsetModeExplanation.
func (f *Flags) Load(log zerolog.Logger, defaultMode, unsetModeExplanation string) (settings.Defaults, error) {
	defaults, err := Load(f.Path)
	if err != nil {
		return defaults, err
	}
	mode, source := &defaults.Mode, f.Path
	switch {
	case f.mode != "":
		*mode, source = string(f.mode), "--mode"
	case *mode != "":
	case defaultMode != "":
		defaults.DefaultMode = defaultMode
		mode, source = &defaultMode, "the default"
	default:
		log.Info().Msg("no mode is set, so " + unsetModeExplanation)
		return defaults, nil
	}
	log.Info().Msgf("the mode is %s, from %s", *mode, source)
	return defaults, nil
}

type modeFlag string

func (m *modeFlag) String() string { return string(*m) }
func (m *modeFlag) Type() string   { return "string" }

func (m *modeFlag) Set(value string) error {
	*m = modeFlag(value)
	return settings.ValidateConfig(&wire.Config{Mode: value})
}
