package settings

import (
	"cmp"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/secateur/secateur/internal/wire"
)

// A session's settings are stored in its state, so their size is bounded.
const (
	maxPlaceholderBytes = 1024
	maxToolPatterns     = 512
	maxPrice            = 1e6
	minPriceFactor      = 0.01
)

// Validate returns an error that names the first invalid key and its valid values. An invalid ttl is an error here,
// whereas in a request it is only a warning.
func (d *Defaults) Validate() error {
	if err := d.ResolveTenant("").validate(); err != nil {
		return err
	}
	for _, name := range slices.Sorted(maps.Keys(d.Tenants)) {
		if err := wire.ValidateTenant(name); err != nil {
			return fmt.Errorf("a name in tenants %w", err)
		}
		if err := d.ResolveTenant(name).validate(); err != nil {
			return fmt.Errorf("tenants.%s.%w", name, err)
		}
	}
	return nil
}

func (s Section) validate() error {
	return cmp.Or(ValidateConfig(&s.Config), checkDuration("ttl", s.TTL),
		checkDuration("heartbeat.every", derefOrZero(s.Config.Heartbeat).Every), s.Models.Validate())
}

// Validate returns an error that names the first invalid field and its valid values.
func (t Table) Validate() error {
	var errs []error
	for _, id := range slices.Sorted(maps.Keys(t)) {
		patch, key := t[id], fmt.Sprintf("modelTable.%q.", id)
		errs = append(errs,
			checkRange(key+"contextWindow", patch.ContextWindow, 1, wire.MaxSafeInteger),
			checkRange(key+"inputPrice", patch.InputPrice, 0, maxPrice),
			checkRange(key+"readPrice", patch.ReadPrice, 0, 1),
			checkRange(key+"writePrice", patch.WritePrice, 0, maxPrice),
			checkRange(key+"longWritePrice", patch.LongWritePrice, 0, maxPrice),
			checkDuration(key+"cacheTtl", patch.CacheTTL),
			checkDuration(key+"longCacheTtl", patch.LongCacheTTL),
			t.checkAlias(key+"aliasOf", id))
		for _, tier := range patch.PriceTiers {
			errs = append(errs,
				checkRange(key+"priceTiers.above", &tier.Above, 1, wire.MaxSafeInteger),
				checkRange(key+"priceTiers.factor", &tier.Factor, minPriceFactor, maxPrice))
		}
	}
	return cmp.Or(errs...)
}

// checkAlias verifies that name resolves to the same model whether the proxy, the pool or both resolve it.
func (t Table) checkAlias(key, name string) error {
	model := t[name].AliasOf
	switch {
	case model == "":
		return nil
	case !reflect.DeepEqual(t[name], ModelPatch{AliasOf: model}):
		return fmt.Errorf("%s must be the only field in its row; move the other fields to a row for %.80q", key, model)
	case t.ResolveAlias(model) != "":
		return fmt.Errorf("%s is %.80q, which is also an alias; it must be a model ID", key, model)
	}
	for otherName, patch := range t {
		if otherName != name && patch.AliasOf != "" && canonicalizeModelID(otherName) == canonicalizeModelID(name) {
			return fmt.Errorf("%s is also given as %.80q; remove one of the two rows", key, otherName)
		}
	}
	return CheckLength(key, model, wire.MaxNameBytes)
}

// ValidateConfig returns an error that names the first invalid key of a request's config and its valid values.
func ValidateConfig(config *wire.Config) error {
	softTrim, tools := derefOrZero(config.SoftTrim), derefOrZero(config.Tools)
	return cmp.Or(
		CheckChoice("mode", config.Mode, ModeOff, ModeCacheTTL, ModePayback, ModeAuto),
		CheckChoice("side", config.Side, sideAuto, SideClient, SideServer),
		CheckChoice("imageCleanup", config.ImageCleanup, ImagesEveryTurn, ImagesWithRounds, ImagesOff),
		CheckChoice("boundThinking", config.BoundThinking, ThinkingSkip, ThinkingDrop, ThinkingServer),
		checkRange("patience", config.Patience, 0, 100),
		checkRange("holdout", config.Holdout, 0, 1),
		checkRange("keepLastAssistants", config.KeepLastAssistants, 1, wire.MaxHistoryMessages),
		checkRange("softTrimRatio", config.SoftTrimRatio, 0, 1),
		checkRange("hardClearRatio", config.HardClearRatio, 0, 1),
		checkRange("minPrunableToolChars", config.MinPrunableToolChars, 0, wire.MaxSafeInteger),
		checkRange("softTrim.maxChars", softTrim.MaxChars, 0, 1<<31-1),
		checkRange("softTrim.headChars", softTrim.HeadChars, 0, 1<<31-1),
		checkRange("softTrim.tailChars", softTrim.TailChars, 0, 1<<31-1),
		CheckLength("ttl", string(config.TTL), wire.MaxNameBytes),
		CheckLength("heartbeat.every", string(derefOrZero(config.Heartbeat).Every), wire.MaxNameBytes),
		CheckLength("hardClear.placeholder", derefOrZero(derefOrZero(config.HardClear).Placeholder), maxPlaceholderBytes),
		checkPatterns("tools.allow", tools.Allow),
		checkPatterns("tools.deny", tools.Deny),
	)
}

// CheckChoice rejects a value that is neither empty nor in choices.
func CheckChoice[T ~string](key string, value T, choices ...T) error {
	if value == "" || slices.Contains(choices, value) {
		return nil
	}
	quotedChoices := make([]string, len(choices))
	for i, choice := range choices {
		quotedChoices[i] = fmt.Sprintf("%q", choice)
	}
	return fmt.Errorf("%s is %.40q; it must be one of %s", key, value, strings.Join(quotedChoices, ", "))
}

// CheckLength rejects a value that is longer than maxBytes.
func CheckLength(key, value string, maxBytes int) error {
	if len(value) > maxBytes {
		return fmt.Errorf("%s has %d bytes; the limit is %d", key, len(value), maxBytes)
	}
	return nil
}

func checkRange[T int | int64 | float64](key string, value *T, minValue, maxValue T) error {
	if value == nil || minValue <= *value && *value <= maxValue {
		return nil
	}
	return fmt.Errorf("%s is %v; it must be from %v to %v", key, *value, minValue, maxValue)
}

func checkDuration(key string, value wire.Duration) error {
	if _, ok := ParseDuration(value); !ok && value != "" {
		return fmt.Errorf(`%s is %.40q; it must be a duration such as "5m", "1h" or "1h30m"`, key, value)
	}
	return nil
}

func checkPatterns(key string, patterns []string) error {
	if len(patterns) > maxToolPatterns {
		return fmt.Errorf("%s has %d patterns; the limit is %d", key, len(patterns), maxToolPatterns)
	}
	for _, pattern := range patterns {
		if err := CheckLength(key, pattern, wire.MaxNameBytes); err != nil {
			return err
		}
	}
	return nil
}

// derefOrZero returns *pointer, or the zero value for nil: an absent object is equivalent to an object with no keys
// set.
func derefOrZero[T any](pointer *T) (value T) {
	assignIfSet(&value, pointer)
	return value
}
