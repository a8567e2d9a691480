package simulate

import (
	"testing"
	"time"

	"github.com/secateur/secateur/internal/agentlog"
	"github.com/secateur/secateur/internal/settings"
)

func TestReplay_LongPromptUsesPriceTier(t *testing.T) {
	builder := newSessionBuilder(10_000)
	builder.addRead(time.Second, 1000).Usage = agentlog.Usage{PromptTokens: 11_000, CacheReadTokens: 10_000, CacheWriteTokens: 1000}
	tieredTable := settings.Table{sonnetModel: {PriceTiers: []settings.PriceTier{{Above: 10_000, Factor: 5}}}}
	actual := builder.replay(t, Options{Defaults: settings.Defaults{Models: tieredTable}})
	const secondRequestUnits = 5 * (10_000*0.1 + 1000*1.25)
	checkNear(t, "simulated cost", actual.Baseline.Cost, (10_000*1.25+secondRequestUnits)*dollarsPerToken, 1e-9)
	checkNear(t, "recorded cost", actual.RecordedUsage.Cost, (10_000+secondRequestUnits)*dollarsPerToken, 1e-9)
}
