package settings_test

import (
	"strings"
	"testing"

	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/testkit/check"
)

var builtinTable settings.Table

func BenchmarkLookup(b *testing.B) {
	for name, table := range map[string]settings.Table{
		"built in": nil, "custom rows": {"*": {ReadPrice: new(0.5)}, "qwen": {}, "llama-3.3": {}, "opus": {}},
	} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				table.Lookup("claude-opus-5-6")
			}
		})
	}
}

func TestLookup_ClaudeBindsThinkingExceptOlderVersions(t *testing.T) {
	for bindsThinking, ids := range map[bool]string{
		true: `claude-opus-5-5 claude-opus-5-6 claude-opus-5-7 claude-opus-5-10 claude-opus-50 claude-opus-6 claude-sonnet-5-6 claude-sonnet-6
			claude-haiku-5-5 claude-haiku-6 claude-fable-5-1 claude-mythos-5-2 claude-mythos-preview claude-saga-1 claude-opus-latest`,
		false: `claude-opus-5 claude-opus-5-0 claude-sonnet-5 claude-fable-5 claude-mythos-5 claude-opus-4 claude-opus-4-8 claude-sonnet-4-6
			claude-haiku-4-5 claude-3-7-sonnet claude-3-haiku claude-4-5-sonnet claude-2-1 gpt-6-3-astra qwen3-coder`,
	} {
		for id := range strings.FieldsSeq(ids) {
			dottedID := strings.NewReplacer("-5-", "-5.", "-4-", "-4.").Replace(id)
			for _, idVariant := range []string{
				id, id + "-20260701", id + "[1m]", id + "-1m", id + "@20260701", "us.anthropic." + id + "-v1:0", "anthropic/" + dottedID + ":thinking",
			} {
				check.Equal(t, idVariant, builtinTable.Lookup(idVariant).BindsThinking, bindsThinking)
			}
			check.Equal(t, id+" overridden", settings.Table{id: {BindsThinking: new(!bindsThinking)}}.Lookup(id).BindsThinking, !bindsThinking)
		}
	}
}

func TestLookup_ReturnsBuiltinWindowsAndPrices(t *testing.T) {
	type modelProperties struct {
		windowTokens          int64
		inputPrice, readPrice float64
	}
	for id, expected := range map[string]modelProperties{
		"claude-3-5-haiku": {200_000, 0.8, 0.1}, "claude-haiku-4-5": {200_000, 1, 0.1}, "claude-haiku-5-5": {1_000_000, 0.1, 0.1},
		"claude-sonnet-4-5": {200_000, 3, 0.1}, "claude-sonnet-4-6": {1_000_000, 3, 0.1}, "claude-sonnet-5-5": {1_000_000, 2, 0.05},
		"claude-opus-4-20250514": {200_000, 15, 0.1}, "claude-opus-4@20250514": {200_000, 15, 0.1}, "claude-opus-4-0": {200_000, 15, 0.1},
		"claude-opus-4-1": {200_000, 15, 0.1}, "claude-opus-4-5": {200_000, 5, 0.1}, "claude-opus-4-6": {1_000_000, 5, 0.1},
		"claude-opus-5-6": {1_000_000, 4, 0.05}, "claude-fable-5-1": {1_000_000, 10, 0.025}, "claude-fable-5-2": {1_000_000, 8, 0.025},
		"gpt-4.1-2025-04-14": {1_000_000, 2, 0.25}, "gpt-4-1106-preview": {0, 3, 0.1},
		"gpt-5.5": {272_000, 5, 0.1}, "gpt-5.6-sol": {272_000, 4, 0.1}, "gpt-5.6-terra": {272_000, 2, 0.1}, "gpt-5.6-luna": {272_000, 0.2, 0.1},
		"gpt-6-sol": {1_050_000, 2, 0.1}, "gpt-6-luna": {1_050_000, 0.1, 0.1}, "gpt-6.3-astra": {1_050_000, 8, 0.05},
		"gemini-3.1-pro": {1_000_000, 2, 0.1}, "gemini-4-pro": {1_000_000, 3, 0.05},
	} {
		model := builtinTable.Lookup(id)
		check.Equal(t, id, modelProperties{model.ContextWindow, model.InputPrice, model.ReadPrice}, expected)
	}
}

func TestSelectWritePrice_OnlyBilledLongTTLCostsMore(t *testing.T) {
	ttlsMs := []int64{30 * settings.MinuteMs, settings.HourMs, 12 * settings.HourMs, 24 * settings.HourMs}
	for id, expected := range map[string][]float64{
		"gpt-5.6": {1.25, 1.25, 2.5, 1.25}, "gpt-5.5": {1, 1, 1, 1}, "claude-opus-5-6": {1.25, 2, 2, 1.25}, "unknown": {1.25, 2, 2, 1.25},
	} {
		var actual []float64
		for _, ttlMs := range ttlsMs {
			actual = append(actual, builtinTable.Lookup(id).SelectWritePrice(ttlMs))
		}
		check.Equal(t, id, actual, expected)
	}
}

func TestComputeInputPrice_AppliesHighestReachedTier(t *testing.T) {
	customTable := settings.Table{
		"mine":      {InputPrice: new(1.0), PriceTiers: []settings.PriceTier{{Above: 200, Factor: 3}, {Above: 100, Factor: 2}}},
		"gpt-6-sol": {PriceTiers: []settings.PriceTier{}},
	}
	for _, testCase := range []struct {
		id           string
		promptTokens int64
		expected     float64
	}{
		{"claude-haiku-5-5", 100_000, 0.1}, {"claude-haiku-5-5", 100_001, 0.5}, {"gpt-6.3-astra", 272_000, 8}, {"gpt-6.3-astra", 272_001, 16},
		{"mine", 150, 2}, {"mine", 250, 3}, {"gpt-6-sol", 500_000, 2},
	} {
		check.Equal(t, testCase.id, customTable.Lookup(testCase.id).ComputeInputPrice(testCase.promptTokens), testCase.expected)
	}
}

func TestLookup_AliasRequiresExactMatch(t *testing.T) {
	customTable := settings.Table{"Sonnet": {AliasOf: "claude-sonnet-4-6"}, "sonnet-4-6": {InputPrice: new(7.0)}}
	check.NoError(t, (&settings.Defaults{Models: customTable}).Validate())
	expected := builtinTable.Lookup("claude-sonnet-4-6")
	expected.InputPrice = 7
	check.Equal(t, "model of the alias", customTable.Lookup("sonnet"), expected)
	check.Equal(t, "model of an ID that contains the alias", customTable.Lookup("claude-sonnet-5-6"), builtinTable.Lookup("claude-sonnet-5-6"))
}

func TestValidate_ErrorNamesInvalidModelRow(t *testing.T) {
	for expected, table := range map[string]settings.Table{
		`"a".aliasOf must be the only field`: {"a": {AliasOf: "m", InputPrice: new(1.0)}},
		`"b", which is also an alias`:        {"a": {AliasOf: "b"}, "b": {AliasOf: "m"}},
		`"A".aliasOf is also given as "a"`:   {"a": {AliasOf: "m"}, "A": {AliasOf: "n"}},
		`"a".priceTiers.factor is 0`:         {"a": {PriceTiers: []settings.PriceTier{{Above: 1}}}},
		`"a".priceTiers.above is 0`:          {"a": {PriceTiers: []settings.PriceTier{{Factor: 1}}}},
		`"a".longCacheTtl is "long"`:         {"a": {LongCacheTTL: "long"}},
	} {
		if err := (&settings.Defaults{Models: table}).Validate(); err == nil || !strings.Contains(err.Error(), expected) {
			t.Errorf("Validate() = %v, expected an error containing %s", err, expected)
		}
	}
}
