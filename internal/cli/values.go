package cli

import (
	"errors"
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/wire"
)

// TimeFlag is a pflag.Value for a time: an RFC 3339 timestamp, a date in UTC, or a duration before now.
type TimeFlag time.Time

// Set implements pflag.Value.
func (f *TimeFlag) Set(text string) error {
	for _, layout := range []string{time.RFC3339, time.DateOnly} {
		if parsedTime, err := time.Parse(layout, text); err == nil {
			*f = TimeFlag(parsedTime)
			return nil
		}
	}
	// Require a unit, because a bare number could also be a year or a Unix timestamp.
	ageMs, ok := settings.ParseDuration(wire.Duration(text))
	if !ok || !strings.ContainsAny(text, "smhd") {
		return errors.New("expected a time like 2027-01-15T08:00:00Z, a date like 2027-01-15, or a duration before now like 90m or 2d")
	}
	*f = TimeFlag(time.UnixMilli(max(time.Now().UnixMilli()-ageMs, 0)))
	return nil
}

func (f *TimeFlag) String() string {
	if time.Time(*f).IsZero() {
		return ""
	}
	return time.Time(*f).Format(time.RFC3339)
}

// Type implements pflag.Value.
func (*TimeFlag) Type() string { return "time" }

// ByteLimit is a pflag.Value for a size such as 2GiB. It is -1 for "unlimited" and 0 while unset.
type ByteLimit int64

const unlimitedText = "unlimited"

// Set implements pflag.Value.
func (b *ByteLimit) Set(text string) error {
	if text == unlimitedText || text == "-1" {
		*b = -1
		return nil
	}
	sizeBytes, err := humanize.ParseBytes(text)
	if err != nil || sizeBytes == 0 || sizeBytes > math.MaxInt64 {
		return fmt.Errorf("expected a size such as 500MB or 2TiB, or %q", unlimitedText)
	}
	*b = ByteLimit(sizeBytes)
	return nil
}

func (b *ByteLimit) String() string {
	switch {
	case *b < 0:
		return unlimitedText
	case *b == 0:
		return ""
	}
	return humanize.IBytes(uint64(*b))
}

// Type implements pflag.Value.
func (*ByteLimit) Type() string { return "size" }
