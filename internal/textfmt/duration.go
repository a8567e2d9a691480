package textfmt

import (
	"fmt"
	"time"
)

// FormatMillis formats a duration in milliseconds with at most two units, such as "1h 05m". Longer durations get
// coarser units.
func FormatMillis(ms int64) string {
	switch duration := time.Duration(ms) * time.Millisecond; {
	case ms >= 48*time.Hour.Milliseconds():
		return fmt.Sprintf("%d days", ms/(24*time.Hour.Milliseconds()))
	case duration >= time.Hour:
		return fmt.Sprintf("%dh %02dm", int(duration.Hours()), int(duration.Minutes())%60)
	case duration >= 10*time.Minute, duration >= time.Minute && duration%time.Minute < time.Second:
		return fmt.Sprintf("%dm", int(duration.Minutes()))
	case duration >= time.Minute:
		return fmt.Sprintf("%dm %02ds", int(duration.Minutes()), int(duration.Seconds())%60)
	default:
		return duration.Truncate(time.Second).String()
	}
}

// FormatDuration formats duration as time.Duration does, or in days if it is a whole number of days above one.
func FormatDuration(duration time.Duration) string {
	const day = 24 * time.Hour
	if duration > day && duration%day == 0 {
		return fmt.Sprintf("%d days (%dh)", duration/day, duration/time.Hour)
	}
	return duration.String()
}

// FormatRetention formats a retention period, where 0 means unlimited.
func FormatRetention(duration time.Duration) string {
	if duration == 0 {
		return "unlimited"
	}
	return FormatDuration(duration)
}
