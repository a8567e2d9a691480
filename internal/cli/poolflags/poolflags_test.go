package poolflags

import (
	"testing"
	"time"
)

func TestRetention_RejectsMissingUnitAndOutOfRange(t *testing.T) {
	const rejectedSentinel = -1
	for text, expected := range map[string]time.Duration{
		"7d": 7 * 24 * time.Hour, "720h": 720 * time.Hour, "2s": 2 * time.Second, "0": 0, "30": rejectedSentinel, "-1h": rejectedSentinel, "9999999d": rejectedSentinel,
	} {
		actual := Retention(rejectedSentinel)
		if err := actual.Set(text); time.Duration(actual) != expected || (err != nil) != (expected == rejectedSentinel) {
			t.Errorf("Set(%q) = %s, error %v; expected %s, with an error only for -1ns", text, time.Duration(actual), err, expected)
		}
	}
}
