package conformance_test

import (
	"encoding/json"
	"reflect"
	"slices"
	"testing"

	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/wire"
)

// The sixth vector table, server-log, is checked by the tests of the proxy's response parsing.

func loadTable[Row any](t *testing.T, name string, expectedRowCount int) []Row {
	rows := testenv.ReadGzipJSONLines[Row](t, testenv.FindTestdata(t, "conformance/"+name+".jsonl.gz"))
	if len(rows) != expectedRowCount {
		t.Fatalf("table %q has %d rows, expected %d", name, len(rows), expectedRowCount)
	}
	return rows
}

// measureEffectiveTTL returns the TTL in milliseconds, derived from ColdAtMs in the answer to a warm request, and that
// answer. The TTL is -1 if pruning is off.
func measureEffectiveTTL(t *testing.T, body jsonObject) (int64, wire.Answer) {
	testSession := newInProcessSession()
	testSession.sendOutcome(t, jsonObject{"success": true, "startedAt": 1})
	body["at"], body["messages"] = 1, []any{}
	switch answer := testSession.sendRequest(t, body); answer.Reason {
	case wire.ReasonOff:
		return -1, answer
	case wire.ReasonTTLZero:
		return 0, answer
	default:
		return answer.ColdAtMs - 1, answer
	}
}

func TestCharEstimate_MatchesVectors(t *testing.T) {
	for _, row := range loadTable[struct {
		Name, JSON   string
		DropThinking bool
		Chars        int64
	}](t, "estimate", 188) {
		// Call the engine directly, because re-encoding the messages would change their bytes.
		request := wire.Request{DropThinking: row.DropThinking}
		check.NoError(t, wire.JSON.Unmarshal([]byte(row.JSON), &request.Messages))
		testSession := newInProcessSession()
		step, err := testSession.engine.DecideRequest(testSession.state, &request, 0, 1)
		if check.NoError(t, err); step.Answer.CharsBefore != row.Chars {
			t.Errorf("%s: CharsBefore = %d, expected %d", row.Name, step.Answer.CharsBefore, row.Chars)
		}
	}
}

func TestParseDuration_MatchesVectors(t *testing.T) {
	for _, row := range loadTable[struct {
		Input          string
		ExpectedMs     *int64 `json:"ms"`
		EffectiveTTLMs int64
	}](t, "durations", 54) {
		if durationMs, ok := settings.ParseDuration(wire.Duration(row.Input)); ok != (row.ExpectedMs != nil) || ok && durationMs != *row.ExpectedMs {
			t.Errorf("ParseDuration(%q) = %d, %v, expected %s", row.Input, durationMs, ok, marshalJSON(t, row.ExpectedMs))
		}
		ttlMs, answer := measureEffectiveTTL(t, jsonObject{"config": jsonObject{"mode": "cache-ttl", "ttl": row.Input}})
		if ttlMs != row.EffectiveTTLMs {
			t.Errorf("effective TTL for %q = %d ms, expected %d", row.Input, ttlMs, row.EffectiveTTLMs)
		}
		if row.ExpectedMs == nil && row.Input != "" && len(answer.Warnings) != 1 {
			t.Errorf("warnings for ttl %q = %q, expected exactly one", row.Input, answer.Warnings)
		}
	}
}

func TestToolPolicy_MatchesGlobVectors(t *testing.T) {
	for _, row := range loadTable[struct {
		Tools      settings.ToolPolicy
		ToolName   string
		IsPrunable bool `json:"prunable"`
	}](t, "globs", 418) {
		if actual := row.Tools.IsPrunable(row.ToolName); actual != row.IsPrunable {
			t.Errorf("IsPrunable(%q) with policy %q = %v, expected %v", row.ToolName, row.Tools, actual, row.IsPrunable)
		}
	}
}

func TestServerEdit_MatchesVectors(t *testing.T) {
	for _, row := range loadTable[struct {
		Name, BetaHeader            string
		Route, Config               jsonObject
		ContextWindow               int
		ToolNames, HistoryToolNames []string
		HasServerCompaction         bool `json:"serverCompaction"`
		CallerContextManagement     json.RawMessage
		Expected                    struct {
			Route, BetaHeader string
			ContextManagement any
		} `json:"expect"`
	}](t, "server-edit", 81) {
		if row.HasServerCompaction {
			continue
		}
		toolCalls := []jsonObject{}
		for _, name := range row.HistoryToolNames {
			toolCalls = append(toolCalls, jsonObject{"type": "toolCall", "name": name})
		}
		row.Route["model"] = row.Route["modelId"]
		if row.Config["mode"] == nil {
			row.Config["mode"] = "off"
		}
		body := jsonObject{
			"route": row.Route, "config": row.Config, "contextWindow": row.ContextWindow, "tools": row.ToolNames,
			"messages": []jsonObject{{"role": "assistant", "content": toolCalls}},
		}
		if row.CallerContextManagement != nil {
			var callerConfig struct{ Edits []struct{ Type string } }
			check.NoError(t, json.Unmarshal(row.CallerContextManagement, &callerConfig))
			edits := wire.CallerEdits{}
			for _, edit := range callerConfig.Edits {
				edits.Types = append(edits.Types, edit.Type)
			}
			body["callerEdits"] = edits
		}
		answer := newInProcessSession().sendRequest(t, body)

		sentConfig := row.CallerContextManagement
		if answer.ContextManagement != nil || sentConfig == nil {
			sentConfig = marshalJSON(t, answer.ContextManagement)
		}
		var actual any
		if check.NoError(t, json.Unmarshal(sentConfig, &actual)); !reflect.DeepEqual(actual, row.Expected.ContextManagement) {
			t.Errorf("%s: context_management = %s, expected %s", row.Name, sentConfig, marshalJSON(t, row.Expected.ContextManagement))
		}
		if header := wire.MergeBetas(row.BetaHeader, answer.Betas); header != row.Expected.BetaHeader {
			t.Errorf("%s: beta header = %q, expected %q", row.Name, header, row.Expected.BetaHeader)
		}
		route := map[wire.Reason]string{"off": "none", "ineligible-route": "none", "server-route": "server", "no-clock": "client"}[answer.Reason]
		if row.CallerContextManagement == nil && route != row.Expected.Route {
			t.Errorf("%s: reason = %s, expected a reason of the route %s", row.Name, answer.Reason, row.Expected.Route)
		}
	}
}

type authProfile struct{ Provider, Mode string }

// resolveAuthKind determines the credential kind as OpenClaw does, which is the gateway's job. In order of precedence
// it uses the first Anthropic profile in profileOrder, the only kind among all profiles, and the environment variables
// in envNames.
func resolveAuthKind(profiles []authProfile, profileOrder []int, envNames []string) string {
	classifyProfile := func(profile authProfile) string {
		switch {
		case profile.Provider != "anthropic" && profile.Provider != "claude-cli":
			return ""
		case profile.Provider == "anthropic" && profile.Mode == "api_key":
			return "api-key"
		}
		return "oauth"
	}
	for _, i := range profileOrder {
		if kind := classifyProfile(profiles[i]); kind != "" {
			return kind
		}
	}
	hasKind := map[string]bool{}
	for _, profile := range profiles {
		hasKind[classifyProfile(profile)] = true
	}
	switch {
	case hasKind["oauth"] && !hasKind["api-key"]:
		return "oauth"
	case hasKind["api-key"] && !hasKind["oauth"]:
		return "api-key"
	case slices.Contains(envNames, "ANTHROPIC_OAUTH_TOKEN"):
		return "oauth"
	case slices.Contains(envNames, "ANTHROPIC_API_KEY"):
		return "api-key"
	}
	return "none"
}

func TestDefaults_MatchVectors(t *testing.T) {
	type agentConfig struct {
		ContextPruning jsonObject
		Heartbeat      *wire.Heartbeat
	}
	for _, row := range loadTable[struct {
		Name           string
		Profiles       []authProfile
		Order          []int
		Env            []string
		InputConfig    agentConfig `json:"given"`
		Expected       agentConfig `json:"expect"`
		EffectiveTTLMs *int64
	}](t, "defaults", 60) {
		ttlMs, answer := measureEffectiveTTL(t, jsonObject{
			"config": row.InputConfig.ContextPruning, "heartbeat": row.InputConfig.Heartbeat,
			"route": jsonObject{
				"provider": "anthropic", "api": "anthropic-messages", "baseUrl": "https://proxy.example.com",
				"auth": resolveAuthKind(row.Profiles, row.Order, row.Env),
			},
		})
		expected := int64(-1)
		if row.EffectiveTTLMs != nil {
			expected = *row.EffectiveTTLMs
		}
		if ttlMs != expected || !reflect.DeepEqual(answer.Heartbeat, row.Expected.Heartbeat) {
			t.Errorf("%s with config %s: TTL = %d ms and heartbeat = %v, expected %d and %v", row.Name, marshalJSON(t, row.InputConfig), ttlMs, answer.Heartbeat, expected, row.Expected.Heartbeat)
		}
	}
}
