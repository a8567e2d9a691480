package agentlog

import (
	"testing"

	"github.com/tidwall/gjson"

	"github.com/secateur/secateur/internal/testkit/check"
)

func TestFields_ParsesTimestampAndCountVariants(t *testing.T) {
	for _, input := range []string{
		`1800000000500`, `"1800000000500"`, `1800000000.5`,
		`"2027-01-15T08:00:00.5Z"`, `"2027-01-15 08:00:00.5Z"`, `"2027-01-15T09:00:00.500+0100"`,
	} {
		check.Equal(t, input, parseTimestampMs(gjson.Parse(input)), int64(1_800_000_000_500))
	}
	for input, expected := range map[string]int{`12`: 12, `"12"`: 12, `-1`: 0, `"NaN"`: 0, `"n/a"`: 0, `true`: 0, `"Inf"`: maxTokens} {
		check.Equal(t, input, parseTokenCount(gjson.Parse(input)), expected)
	}
}
