package settings

import (
	"math"
	"strconv"
	"strings"

	"github.com/secateur/secateur/internal/jstext"
	"github.com/secateur/secateur/internal/wire"
)

// Durations in milliseconds, the unit of all times in this package.
const (
	MinuteMs = 60_000
	HourMs   = 60 * MinuteMs
)

var msByUnit = map[string]float64{"ms": 1, "s": 1000, "m": MinuteMs, "h": HourMs, "d": 24 * HourMs}

// ParseDuration parses a duration in OpenClaw's syntax, which differs from Go's: a number without a unit is in minutes,
// "d" is a unit, and signs are invalid.
func ParseDuration(duration wire.Duration) (durationMs int64, ok bool) {
	if duration == "" {
		return 0, false
	}
	text := strings.ToLower(jstext.TrimSpace(string(duration)))
	if strings.Trim(text, "0123456789.") == "" {
		text += "m"
	}
	totalMs := 0.0
	for text != "" {
		afterNumber := strings.TrimLeft(text, "0123456789.")
		afterUnit := strings.TrimLeft(afterNumber, "mshd")
		number, unit := text[:len(text)-len(afterNumber)], afterNumber[:len(afterNumber)-len(afterUnit)]
		value, err := strconv.ParseFloat(number, 64)
		isValidNumber := err == nil && number[0] != '.' && number[len(number)-1] != '.'
		if !isValidNumber || msByUnit[unit] == 0 {
			return 0, false
		}
		totalMs += float64(value * msByUnit[unit]) // the conversion prevents a fused multiply-add
		text = afterUnit
	}
	if totalMs = math.Round(totalMs); totalMs > wire.MaxSafeInteger {
		return 0, false
	}
	return int64(totalMs), true
}
