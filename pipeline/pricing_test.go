package pipeline

import (
	"testing"

	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/wire"
)

func TestPaybackMetrics_EncodesAsArrayAndDecodesBothVersions(t *testing.T) {
	expected := wire.Payback{
		Trigger: "cold", PromptTokens: 90_000, RemovableTokens: 40_000, MinimumTokens: 4_500, ContextWindow: 200_000,
		RereadCost: 7, RewriteCost: 8, ReadPrice: 0.1, WritePrice: 1.25,
	}
	version1Bytes, version2Bytes := check.Must(wire.Msgpack.Marshal(&expected)), check.Must(wire.Msgpack.Marshal(&paybackMetrics{Payback: expected}))
	if len(version1Bytes)-len(version2Bytes) < 100 {
		t.Errorf("encoded size = %d bytes, expected at least 100 fewer than the %d with field names", len(version2Bytes), len(version1Bytes))
	}
	for _, encodedMetrics := range [][]byte{version1Bytes, version2Bytes} {
		var actual paybackMetrics
		check.NoError(t, wire.UnmarshalStored(encodedMetrics, &actual))
		check.Equal(t, "payback metrics", actual.Payback, expected)
	}
}
