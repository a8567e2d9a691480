package settings_test

import (
	"strings"
	"testing"

	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/wire"
)

func TestResolve_SessionOverridesFilePerKey(t *testing.T) {
	file := settings.Defaults{
		Mode: "cache-ttl", TTL: "1h", Tools: &wire.ToolPolicy{Allow: []string{"read"}, Deny: []string{"exec"}},
		HardClear: &wire.HardClear{Enabled: new(false), Placeholder: new("gone")},
	}
	actual := file.Resolve(
		&wire.Config{TTL: "2m", Tools: &wire.ToolPolicy{Deny: []string{}}, HardClear: &wire.HardClear{Enabled: new(true)}},
		&wire.Request{Format: wire.FormatOpenClaw, CacheTTL: "5m"})
	if actual.Mode != "cache-ttl" || actual.TTLMs != 2*settings.MinuteMs || len(actual.Tools.Allow) != 1 || len(actual.Tools.Deny) != 0 || !actual.IsHardClearEnabled || actual.Placeholder != "gone" {
		t.Errorf("Resolve() = %+v, expected the session's ttl, tools.deny and hardClear.enabled, and the file's other keys", actual)
	}
}

func TestResolve_SideDependsOnConfigAndRoute(t *testing.T) {
	ollamaRoute := &wire.Route{Provider: "ollama", API: "openai-completions"}
	directRoute := &wire.Route{Provider: "anthropic", API: "anthropic-messages", Auth: "api-key"}
	for _, testCase := range []struct {
		config   wire.Config
		request  wire.Request
		expected string
	}{
		{wire.Config{}, wire.Request{Format: wire.FormatOpenClaw, Route: ollamaRoute}, ""},
		{wire.Config{Side: "client"}, wire.Request{Format: wire.FormatOpenClaw, Route: ollamaRoute}, "client"},
		{wire.Config{}, wire.Request{Format: wire.FormatOpenAIChat, Route: ollamaRoute}, "client"},
		{wire.Config{Side: "server"}, wire.Request{Format: wire.FormatOpenAIChat}, "client"},
		{wire.Config{Side: "server"}, wire.Request{Format: wire.FormatAnthropic}, "server"},
		{wire.Config{Mode: "payback", Side: "server"}, wire.Request{Format: wire.FormatAnthropic, Route: directRoute}, "client"},
		{wire.Config{}, wire.Request{Format: wire.FormatAnthropic, Route: directRoute, CallerEdits: &wire.CallerEdits{}}, "client"},
		{wire.Config{}, wire.Request{Format: wire.FormatAnthropic, CallerEdits: &wire.CallerEdits{Types: []string{wire.EditClearToolUses}}}, "server"},
	} {
		if actual := new(settings.Defaults).Resolve(&testCase.config, &testCase.request).Side; actual != testCase.expected {
			t.Errorf("Resolve(%+v, %+v).Side = %q, expected %q", testCase.config, testCase.request, actual, testCase.expected)
		}
	}
}

func TestDescribeConflicts_ReportsIneffectiveSettings(t *testing.T) {
	proxiedRoute := &wire.Route{Provider: "anthropic", Auth: "api-key", BaseURL: "https://proxy.example.com"}
	for _, testCase := range []struct {
		config   wire.Config
		expected string
	}{
		{wire.Config{}, ""},
		{wire.Config{Heartbeat: &wire.Heartbeat{Every: "55m"}}, "a heartbeat every 55m"},
		{wire.Config{Mode: "payback", TTL: "5m"}, "shorter than the cache TTL of 1h"},
		{wire.Config{Mode: "cache-ttl", TTL: "0"}, "prevents every round"},
	} {
		resolvedSettings := new(settings.Defaults).Resolve(&testCase.config, &wire.Request{Format: wire.FormatAnthropic, Route: proxiedRoute, CacheTTL: "1h"})
		if actual := strings.Join(resolvedSettings.DescribeConflicts(), "; "); !strings.Contains(actual, testCase.expected) || testCase.expected == "" && actual != "" {
			t.Errorf("DescribeConflicts() for config %+v = %q, expected %q", testCase.config, actual, testCase.expected)
		}
	}
}

func TestLookup_MatchesResellerIDs(t *testing.T) {
	for id, bindsThinking := range map[string]bool{
		"claude-opus-5-5": true, "anthropic/Claude-Opus-5.5": true, "us.anthropic.claude-fable-5-2-v1:0": true, "claude-opus-5": false,
	} {
		if model := settings.Table(nil).Lookup(id); model.BindsThinking != bindsThinking || !model.HasKnownPrice {
			t.Errorf("Lookup(%q) = %+v, expected a known price and BindsThinking %t", id, model, bindsThinking)
		}
	}
	customTable := settings.Table{"*": {ReadPrice: new(0.5)}, "qwen": {ContextWindow: new(int64(96_000))}}
	if model := customTable.Lookup("qwen3-coder"); model.HasKnownPrice || model.ContextWindow != 96_000 || customTable.Lookup("claude-opus-5-5").ReadPrice != 0.5 {
		t.Errorf("Lookup(qwen3-coder) in a custom table = %+v, expected an unknown price, a window of 96000 and a wildcard ReadPrice of 0.5", model)
	}
}

func TestValidate_ErrorNamesInvalidKey(t *testing.T) {
	for expected, defaults := range map[string]settings.Defaults{
		`mode is "on"; it must be one of "off"`:    {Config: wire.Config{Mode: "on"}},
		`ttl is "1 hour"; it must be a duration`:   {Config: wire.Config{TTL: "1 hour"}},
		`keepLastAssistants is 0; it must be from`: {Config: wire.Config{KeepLastAssistants: new(0)}},
		`modelTable."m".readPrice is 2`:            {Models: settings.Table{"m": {ReadPrice: new(2.0)}}},
	} {
		if err := defaults.Validate(); err == nil || !strings.Contains(err.Error(), expected) {
			t.Errorf("Validate() = %v, expected an error containing %s", err, expected)
		}
	}
}

func FuzzParseDuration(f *testing.F) {
	f.Add("1h30m")
	f.Add("1.5")
	f.Fuzz(func(t *testing.T, text string) {
		if durationMs, ok := settings.ParseDuration(wire.Duration(text)); durationMs < 0 || durationMs > wire.MaxSafeInteger || ok && !strings.ContainsAny(text, "0123456789") {
			t.Errorf("ParseDuration(%q) = %d, %v; expected 0 to wire.MaxSafeInteger, and success only for input with a digit", text, durationMs, ok)
		}
	})
}
