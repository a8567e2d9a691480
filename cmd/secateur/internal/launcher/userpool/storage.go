package userpool

import (
	"fmt"
	"maps"
	"path/filepath"
	"reflect"
	"slices"

	"github.com/spf13/pflag"

	"github.com/secateur/secateur/internal/bootstrap"
	"github.com/secateur/secateur/internal/cli/poolflags"
	"github.com/secateur/secateur/internal/settings"
)

// StorageConfig is the startup configuration of a pool.
type StorageConfig struct {
	// Flags maps each pool flag that was set to its command-line text.
	Flags  map[string]string `json:"flags"`
	Models settings.Table    `json:"models"`
}

// mustMatchFlags determine which data is stored and who can read it, so a run's values must equal its pool's.
var mustMatchFlags = []string{"store-bodies", "retention", "nats-config"}

// RecordFlags wraps flags so that setting one stores its text in s.Flags. Not every flag value can reproduce its text.
func (s *StorageConfig) RecordFlags(flags *pflag.FlagSet) {
	s.Flags = map[string]string{}
	flags.VisitAll(func(flag *pflag.Flag) {
		// data-dir identifies the pool and is not part of its configuration.
		if flag.Name != "data-dir" {
			flag.Value = recordingValue{flag.Value, flag.Name, s.Flags}
		}
	})
}

type recordingValue struct {
	pflag.Value
	name       string
	textByFlag map[string]string
}

func (r recordingValue) Set(text string) (err error) {
	// A later restart may have a different working directory.
	if r.name == "nats-config" {
		if text, err = filepath.Abs(text); err != nil {
			return err
		}
	}
	r.textByFlag[r.name] = text
	return r.Value.Set(text)
}

// parseFlags applies the configuration to options, and returns the flag set that is bound to options.
func (s StorageConfig) parseFlags(options *bootstrap.Options) (*pflag.FlagSet, error) {
	flags := pflag.NewFlagSet("pool", pflag.ContinueOnError)
	flags.StringVar(&options.Listen, "nats-listen", "", "")
	poolflags.Add(flags, options)
	options.Defaults.Models = s.Models
	for _, name := range slices.Sorted(maps.Keys(s.Flags)) {
		if err := flags.Set(name, s.Flags[name]); err != nil {
			return nil, err
		}
	}
	return flags, nil
}

// checkCompatibility rejects requestedConfig if it differs from s in one of mustMatchFlags. It also returns the other
// requested settings that differ, which have no effect.
func (s StorageConfig) checkCompatibility(requestedConfig StorageConfig) (ignoredSettings []string, err error) {
	currentFlags, err := s.parseFlags(new(bootstrap.Options))
	if err != nil {
		return nil, err
	}
	requestedFlags, err := requestedConfig.parseFlags(new(bootstrap.Options))
	if err != nil {
		return nil, err
	}
	requestedFlags.VisitAll(func(flag *pflag.Flag) {
		switch currentValue := currentFlags.Lookup(flag.Name).Value.String(); {
		case currentValue == flag.Value.String():
		case slices.Contains(mustMatchFlags, flag.Name):
			err = fmt.Errorf("this run requests --%s=%s, but the running shared pool has --%[1]s=%[3]s, so the run does not join the pool; "+
				"use a separate --data-dir, or stop the other runs", flag.Name, flag.Value, currentValue)
		case flag.Changed:
			ignoredSettings = append(ignoredSettings, "--"+flag.Name)
		}
	})
	if len(requestedConfig.Models) > 0 && !reflect.DeepEqual(requestedConfig.Models, s.Models) {
		ignoredSettings = append(ignoredSettings, "modelTable")
	}
	return ignoredSettings, err
}
