package settings

import (
	"fmt"
	"testing"

	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/wire"
)

func parseDefaults(t *testing.T, text string) *Defaults {
	t.Helper()
	source := new(Defaults)
	check.NoError(t, wire.JSON.Unmarshal([]byte(text), source))
	check.NoError(t, source.Validate())
	return source
}

func TestResolve_LayerPrecedence(t *testing.T) {
	const paybackConfig, offConfig = `{"mode":"payback"}`, `{"mode":"off"}`
	for _, testCase := range []struct{ name, pool, file, request, expected string }{
		{"command default applies", `{}`, `{}`, `{}`, "cache-ttl false 4000 1500"},
		{"pool overrides command default", paybackConfig, `{}`, `{}`, "payback false 4000 1500"},
		{"file overrides pool tenant section", `{"tenants":{"acme":{"mode":"auto"}}}`, paybackConfig, `{}`, "payback false 4000 1500"},
		{"request overrides file tenant section", `{}`, `{"tenants":{"acme":` + offConfig + `}}`, paybackConfig, "payback false 4000 1500"},
		{"pool mode off is enforced", `{"tenants":{"acme":` + offConfig + `}}`, paybackConfig, paybackConfig, "off false 4000 1500"},
		{"tenant section overrides global mode off", `{"mode":"off","tenants":{"acme":` + paybackConfig + `}}`, `{}`, `{}`, "payback false 4000 1500"},
		{"mode off of another tenant is ignored", `{"tenants":{"other":` + offConfig + `}}`, paybackConfig, `{}`, "payback false 4000 1500"},
		{"pool observe true is enforced", `{"observe":true}`, `{}`, `{"observe":false}`, "cache-ttl true 4000 1500"},
		{"pool observe false is not enforced", `{"observe":false}`, `{"observe":true}`, `{}`, "cache-ttl true 4000 1500"},
		{"tenant section disables observe", `{"observe":true,"tenants":{"acme":{"observe":false}}}`, `{}`, `{}`, "cache-ttl false 4000 1500"},
		{"objects merge", `{"softTrim":{"maxChars":9,"headChars":8}}`, `{}`, `{"softTrim":{"headChars":0}}`, "cache-ttl false 9 0"},
	} {
		file := parseDefaults(t, testCase.file)
		file.Pool = parseDefaults(t, testCase.pool)
		resolvedSettings := file.Resolve(&parseDefaults(t, testCase.request).Config, &wire.Request{Tenant: "acme", GatewayDefaults: &wire.GatewayDefaults{Mode: ModeCacheTTL}})
		check.Equal(t, testCase.name, fmt.Sprint(resolvedSettings.Mode, " ", resolvedSettings.IsObserveOnly, resolvedSettings.TrimSizes.Max, resolvedSettings.TrimSizes.Head), testCase.expected)
		check.Equal(t, testCase.name+": pool settings after Resolve", file.Pool, parseDefaults(t, testCase.pool))
	}
}

func TestResolve_PoolModeOffDisablesImageCleanup(t *testing.T) {
	file := parseDefaults(t, `{"mode":"payback"}`)
	file.Pool = parseDefaults(t, `{"mode":"off"}`)
	check.Equal(t, "imageCleanup", file.Resolve(nil, &wire.Request{Format: wire.FormatOpenClaw}).ImageCleanup, ImagesOff)
}

func TestResolve_GatewayRowsAndDefaultsMergeWithPoolTable(t *testing.T) {
	gatewayTable := parseDefaults(t, `{"modelTable":{"*":{"readPrice":0},"qwen":{"inputPrice":2,"priceTiers":[]},"llama":{"inputPrice":9},"q":{"aliasOf":"x"}}}`).Models
	sentRequest := wire.Request{
		Route: &wire.Route{Model: "qwen3-coder"}, ModelTable: gatewayTable.FilterByModel("qwen3-coder"),
		CacheTTL: "5m", ContextWindow: new(int64(272_000)), GatewayDefaults: &wire.GatewayDefaults{CacheTTL: true, ContextWindow: true},
	}
	var receivedRequest wire.Request
	check.NoError(t, wire.Msgpack.Unmarshal(check.Must(wire.Msgpack.Marshal(&sentRequest)), &receivedRequest))
	check.Equal(t, "transmitted row count", len(receivedRequest.ModelTable), 2)
	workerDefaults := Defaults{Pool: parseDefaults(t, `{"modelTable":{"qwen3-coder":{"inputPrice":1,"writePrice":3,"cacheTtl":"1h","contextWindow":64000,"priceTiers":[{"above":1,"factor":2}]}}}`)}
	workerDefaults.OverrideGatewayDefaults(&receivedRequest)
	resolvedSettings := workerDefaults.Resolve(nil, &receivedRequest)
	check.Equal(t, "prices", []float64{resolvedSettings.Model.ComputeInputPrice(10), resolvedSettings.Model.ReadPrice, resolvedSettings.Model.WritePrice}, []float64{2, 0, 3})
	check.Equal(t, "cache TTL and context window", []int64{resolvedSettings.CacheTTLMs, resolvedSettings.WindowTokens}, []int64{HourMs, 64_000})
}

func TestCompare_ListsShadowedAndChangedKeys(t *testing.T) {
	pool := parseDefaults(t, `{"mode":"auto","ttl":"1h","modelTable":{"qwen3":{"inputPrice":1}},"tenants":{"a":{"mode":"off"},"b":{"holdout":0.1},"c":{}}}`)
	file := parseDefaults(t, `{"mode":"payback","ttl":"1h","holdout":0,"modelTable":{"qwen":{"inputPrice":2}}}`)
	check.Equal(t, "shadowed keys", DescribeShadowedKeys(pool, file), []string{
		`mode is "auto" in the pool, and shadowed by "payback"`,
		`modelTable.qwen3.inputPrice is 1 in the pool, and shadowed by 2`,
		`tenants.b.holdout is 0.1 in the pool, and shadowed by 0`,
	})
	check.Equal(t, "changes", DescribeChanges(parseDefaults(t, `{"ttl":"1h","tools":{"deny":[]}}`), parseDefaults(t, `{"ttl":"1h","tenants":{"a":{"observe":false}}}`)),
		[]string{"tenants.a.observe: unset -> false", "tools.deny: [] -> unset"})
}
