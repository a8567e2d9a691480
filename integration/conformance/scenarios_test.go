package conformance_test

import (
	"cmp"
	"encoding/json"
	"maps"
	"reflect"
	"runtime/debug"
	"slices"
	"testing"

	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
)

type scenarioSettings struct {
	Config        jsonObject
	ContextWindow int
	Route         string
	DropThinking  bool
}

type scenario struct {
	scenarioSettings
	Name, Family string
	Contents     []any
	Steps        []struct {
		scenarioSettings
		Op               string
		Messages         []json.RawMessage
		Message, Summary json.RawMessage
		TimestampMs      int64 `json:"at"`
		StartedAtMs      int64 `json:"startedAt"`
		IsSuccess        bool  `json:"success"`
		KeepFromIndex    int   `json:"keepFrom"`
		Index            int
		Expected         expectation `json:"expect"`
	}
}

type expectation struct {
	Changes []struct {
		Index        int
		ContentIndex int `json:"content"`
	} `json:"changed"`
	Reason                  string
	CharsBefore, CharsAfter int64
	ClockAfter              int64
	Quirks                  []string
}

var routesByName = map[string]jsonObject{
	"client": {"provider": "anthropic", "api": "anthropic-messages", "auth": "oauth"},
	"server": {"provider": "anthropic", "api": "anthropic-messages", "auth": "api-key"},
	"none":   {"provider": "ollama", "api": "openai-completions"},
}

func loadScenarios(t *testing.T) (allScenarios []scenario) {
	for _, family := range []string{"ladder", "images", "combined"} {
		allScenarios = append(allScenarios, testenv.ReadGzipJSONLines[scenario](t, testenv.FindTestdata(t, "conformance/"+family+".jsonl.gz"))...)
	}
	if len(allScenarios) != 276 {
		t.Fatalf("loaded %d scenarios, expected 276", len(allScenarios))
	}
	// Under the race detector, run one scenario in 8: they take ten times as long, and all exercise the same concurrent
	// code paths.
	if buildInfo, _ := debug.ReadBuildInfo(); slices.Contains(buildInfo.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		var sampledScenarios []scenario
		for chunk := range slices.Chunk(allScenarios, 8) {
			sampledScenarios = append(sampledScenarios, chunk[0])
		}
		return sampledScenarios
	}
	return allScenarios
}

func TestScenarios_MatchVectorsInProcess(t *testing.T) {
	for _, testScenario := range loadScenarios(t) {
		t.Run(testScenario.Name, func(t *testing.T) { testScenario.run(t, newInProcessSession()) })
	}
}

func (s scenario) run(t *testing.T, testSession session) {
	history, settings := []json.RawMessage{}, s.scenarioSettings
	for stepIndex, step := range s.Steps {
		switch step.Op {
		case "append":
			history = append(history, step.Messages...)
		case "compact":
			history = append([]json.RawMessage{step.Summary}, history[step.KeepFromIndex:]...)
		case "rewrite":
			history[step.Index] = step.Message
		case "config":
			settings = step.scenarioSettings
		case "outcome":
			testSession.sendOutcome(t, jsonObject{"success": step.IsSuccess, "startedAt": step.StartedAtMs})
		case "restart":
			testSession.restart(t)
		case "reset":
			history = []json.RawMessage{}
			testSession.reset(t)
		case "request":
			if len(step.Expected.Quirks) > 0 {
				return // from this step on, the vector records an OpenClaw defect that Secateur does not have
			}
			s.checkRequest(t, testSession, stepIndex, s.buildRequest(settings, step.TimestampMs, history), history, step.Expected)
		default:
			t.Fatalf("unknown op %q", step.Op)
		}
	}
}

func (s scenario) buildRequest(settings scenarioSettings, timestampMs int64, history []json.RawMessage) jsonObject {
	body := jsonObject{"at": timestampMs, "messages": history, "view": true}
	if s.Family == "images" {
		return body
	}
	config := jsonObject{"mode": "off", "ttl": "5m"}
	maps.Copy(config, settings.Config)
	if s.Family == "ladder" {
		config["imageCleanup"] = "off"
	}
	body["config"], body["contextWindow"], body["dropThinking"] = config, settings.ContextWindow, settings.DropThinking
	body["route"] = routesByName[cmp.Or(settings.Route, "client")]
	return body
}

func (s scenario) checkRequest(t *testing.T, testSession session, stepIndex int, body jsonObject, history []json.RawMessage, expected expectation) {
	answer := testSession.sendRequest(t, body)
	if s.Family != "images" {
		actual := []any{string(answer.Reason), answer.CharsBefore, answer.CharsAfter, testSession.readCacheClock(t)}
		if expectedValues := []any{expected.Reason, expected.CharsBefore, expected.CharsAfter, expected.ClockAfter}; !slices.Equal(actual, expectedValues) {
			t.Fatalf("step %d: reason, charsBefore, charsAfter and cache clock = %v, expected %v", stepIndex, actual, expectedValues)
		}
	}
	expectedView := make([]jsonObject, len(history))
	check.NoError(t, json.Unmarshal(marshalJSON(t, history), &expectedView))
	for _, change := range expected.Changes {
		expectedView[change.Index]["content"] = s.Contents[change.ContentIndex]
	}
	if len(answer.Messages) != len(expectedView) || len(answer.Edits) != len(expected.Changes) {
		t.Fatalf("step %d: got %d messages and %d edits, expected %d and %d", stepIndex, len(answer.Messages), len(answer.Edits), len(expectedView), len(expected.Changes))
	}
	for i, message := range answer.Messages {
		var actual jsonObject
		check.NoError(t, json.Unmarshal(message, &actual))
		if !reflect.DeepEqual(actual, expectedView[i]) {
			t.Fatalf("step %d: message %d is\n%.400s\nexpected\n%.400s", stepIndex, i, marshalJSON(t, actual), marshalJSON(t, expectedView[i]))
		}
	}
}
