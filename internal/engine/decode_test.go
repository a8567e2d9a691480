package engine_test

import (
	"encoding/json/v2"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/vmihailenco/msgpack/v5"

	"github.com/secateur/secateur/internal/engine"
	"github.com/secateur/secateur/internal/synthetic"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/wire"
)

const spacedMessage = `{ "role": "user", "content": "hi" }`

// encodeRequest returns a request with one message and the given JSON members.
func encodeRequest(encoding wire.Encoding, members string) []byte {
	if encoding == wire.JSON {
		return []byte(`{` + members + `,"messages":[` + spacedMessage + `]}`)
	}
	var request map[string]any
	if err := json.Unmarshal([]byte(`{`+members+`}`), &request); err != nil {
		panic(err)
	}
	request["messages"] = [][]byte{[]byte(spacedMessage)}
	var body strings.Builder
	encoder := msgpack.NewEncoder(&body)
	encoder.UseCompactFloats(true)
	if err := encoder.Encode(request); err != nil {
		panic(err)
	}
	return []byte(body.String())
}

func runInBothEncodings(t *testing.T, name string, test func(*testing.T, wire.Encoding)) {
	t.Run(name+"/json", func(t *testing.T) { test(t, wire.JSON) })
	t.Run(name+"/msgpack", func(t *testing.T) { test(t, wire.Msgpack) })
}

func TestDecodeRequest_ConfigShapesAndWarnings(t *testing.T) {
	t.Setenv("PRUNE_TTL", "7m")
	includePath := filepath.Join(t.TempDir(), "included.json")
	check.NoError(t, os.WriteFile(includePath, []byte(`{"mode":"payback","contextPruning":{"mode":"payback"}}`), 0o600))
	includeMember := fmt.Sprintf(`"$include":%q`, includePath)

	const plainConfig = `{"mode":"cache-ttl","ttl":"1h","tools":{"allow":[],"deny":["memory_*"]},"softTrim":{"maxChars":9000},"softTrimRatio":0.25}`
	const offConfig = `{"mode":"off"}`
	for _, testCase := range []struct {
		name, config, expectedConfig string
		expectedWarning              string
	}{
		{"plain", plainConfig, plainConfig, ""},
		{"wrapped", `{"contextPruning":` + plainConfig + `}`, plainConfig, ""},
		{"openclaw.json", `{"gateway":{"auth":{"token":"secret"}},"tools":{"deny":["exec"],"allow":{"$include":"x"}},"models":{` + includeMember + `},
			"agents":{"defaults":{"workspace":"${HOME}","contextPruning":` + plainConfig + `}}}`, plainConfig, ""},
		{"openclaw.json without pruning", `{"tools":{"deny":["exec"]},"agents":{}}`, `{}`, "has no agents.defaults.contextPruning"},
		{"setting outside the wrapper", `{"agents":{"defaults":{"ttl":"1h","contextPruning":` + offConfig + `}}}`, offConfig, `"config.agents.defaults.ttl"`},
		{"key next to the wrapper", `{"tols":{},"contextPruning":` + offConfig + `}`, offConfig, `"config.tols"`},
		{"null wrapper", `{"contextPruning":null}`, `{}`, ""},
		{"heartbeat beside", `{"agents":{"defaults":{"heartbeat":{"every":"55m","to":"x"},"contextPruning":` + offConfig + `}}}`, `{"mode":"off","heartbeat":{"every":"55m"}}`, ""},
		{"schema reference", `{"$schema":"x","mode":"off"}`, offConfig, ""},
		{"null", `null`, `null`, ""},
		{"variable", `{"contextPruning":{"ttl":"${PRUNE_TTL}"}}`, `{"ttl":"${PRUNE_TTL}"}`, ""},
		{"misspelled key", `{"mode":"off","tools":{"denny":["read"]}}`, `{"mode":"off","tools":{}}`, `"config.tools.denny" is ignored; valid keys are allow, deny`},
		{"misspelled wrapped key", `{"contextPruning":{"Mode":"off"}}`, `{}`, `"config.Mode"`},
		{"misspelled wrapper", `{"contextPrunning":` + offConfig + `}`, `{}`, `"config.contextPrunning"`},
		{"misspelled nested wrapper", `{"agents":{"defaults":{"context_pruning":` + offConfig + `}}}`, `{}`, `"config.agents.defaults.context_pruning"`},
		{"misplaced wrapper", `{"agents":{"contextPruning":` + offConfig + `}}`, `{}`, `"config.agents.contextPruning"`},
		{"wrapper beside plain keys", `{"mode":"off","contextPruning":{"mode":"auto"}}`, offConfig, `"config.contextPruning"`},
		{"tools beside wrapper", `{"tools":{"deny":["read"]},"contextPruning":` + offConfig + `}`, offConfig, `"config.tools"`},
		{"file-only key", `{"contextPruning":` + offConfig + `,"modelTable":{"m":{"contextWindow":9}}}`, offConfig, `"config.modelTable"`},
		{"include at the root", `{` + includeMember + `}`, `{}`, `"config.$include"`},
		{"include in the wrapper", `{"contextPruning":{` + includeMember + `}}`, `{}`, `"config.$include"`},
		{"include on the path", `{"agents":{"defaults":{` + includeMember + `}}}`, `{}`, `"config.agents.defaults.$include"`},
	} {
		runInBothEncodings(t, testCase.name, func(t *testing.T, encoding wire.Encoding) {
			request, warnings, err := engine.DecodeRequest(encoding, encodeRequest(encoding, `"id":"r1","config":`+testCase.config))
			check.NoError(t, err)
			check.Equal(t, "config", string(check.Must(wire.JSON.Marshal(request.Config))), testCase.expectedConfig)
			check.Equal(t, "id", request.ID, "r1")
			check.Equal(t, "messages", request.Messages, wire.Messages{[]byte(spacedMessage)})
			if testCase.expectedWarning == "" {
				check.Equal(t, "warnings", warnings, nil)
			} else if len(warnings) != 1 || !strings.Contains(warnings[0], testCase.expectedWarning) {
				t.Errorf("warnings are %q, expected one with %s", warnings, testCase.expectedWarning)
			}
		})
	}
}

func TestDecodeRequest_UnknownKeysOutsideConfigAreNamed(t *testing.T) {
	for members, expectedKey := range map[string]string{
		`"mode":"cache-ttl"`:               "mode",
		`"contextwindow":8000`:             "contextwindow",
		`"route":{"baseURL":"http://x"}`:   "route.baseURL",
		`"modelTable":{"m":{"window":10}}`: "modelTable.m.window",
	} {
		runInBothEncodings(t, expectedKey, func(t *testing.T, encoding wire.Encoding) {
			request, warnings, err := engine.DecodeRequest(encoding, encodeRequest(encoding, members+`,"peek":true`))
			check.NoError(t, err)
			if !request.IsPeek || len(warnings) != 1 || !strings.Contains(warnings[0], fmt.Sprintf("%q", expectedKey)) {
				t.Errorf("peek is %t and warnings are %q, expected true and one that names %s", request.IsPeek, warnings, expectedKey)
			}
		})
	}
}

func TestDecodeRequest_IgnoredValuesAreNotDecoded(t *testing.T) {
	for _, value := range []any{map[int]int{1: 2}, math.Inf(1), msgpack.RawMessage("\xd4\x00\x00")} {
		plainConfig := map[string]any{"mode": "off", "x": value}
		for _, config := range []any{plainConfig, map[string]any{"channels": value, "agents": map[string]any{"defaults": map[string]any{"contextPruning": plainConfig}}}} {
			request, warnings, err := engine.DecodeRequest(wire.Msgpack, check.Must(msgpack.Marshal(map[string]any{"config": config})))
			if err != nil || request.Config.Mode != "off" || len(warnings) != 1 {
				t.Errorf("%v: error %v and warnings %q, expected mode off and one warning", config, err, warnings)
			}
		}
	}
}

func TestDecodeRequest_WarningsAreBounded(t *testing.T) {
	var members []string
	for index := range 1000 {
		members = append(members, fmt.Sprintf(`"%d\u001b%s":1`, index, strings.Repeat("k", 500)))
	}
	_, warnings, err := engine.DecodeRequest(wire.JSON, encodeRequest(wire.JSON, strings.Join(members, ",")))
	check.NoError(t, err)
	if text := strings.Join(warnings, "\n"); len(text) > 5000 || strings.Contains(text, "\x1b") || !strings.Contains(text, "more unknown keys") {
		t.Errorf("got %d warnings of %d bytes, expected at most 5000 bytes, no escape character and a count of the omitted keys: %.500q", len(warnings), len(text), text)
	}
}

func TestDecodeRequest_InvalidConfigNamesTheKey(t *testing.T) {
	for config, expected := range map[string]string{
		`"cache-ttl"`:                                                       "config must be an object",
		`{"keepLastAssistants":"3"}`:                                        "config.keepLastAssistants must be a whole number",
		`{"contextPruning":"off"}`:                                          "must be an object",
		`{"agents":{"defaults":true}}`:                                      "agents.defaults must be an object",
		`{"contextPruning":{"hardClear":{"enabled":"yes"}}}`:                "config.hardClear.enabled must be true or false",
		`{"contextPruning":{},"agents":{"defaults":{"contextPruning":{}}}}`: "remove one of the two",
	} {
		if _, _, err := engine.DecodeRequest(wire.JSON, encodeRequest(wire.JSON, `"config":`+config)); !strings.Contains(fmt.Sprint(err), expected) {
			t.Errorf("%s: error is %v, expected %q", config, err, expected)
		}
		if _, _, err := engine.DecodeRequest(wire.Msgpack, encodeRequest(wire.Msgpack, `"config":`+config)); !strings.HasPrefix(fmt.Sprint(err), "config") {
			t.Errorf("%s in msgpack: error is %v, expected one about config", config, err)
		}
	}
}

func FuzzDecodeRequest(f *testing.F) {
	for _, encoding := range []wire.Encoding{wire.JSON, wire.Msgpack} {
		f.Add(bool(encoding), encodeRequest(encoding, `"route":{"x":1},"config":{"mode":"off","tools":{"denny":[]}}`))
		f.Add(bool(encoding), encodeRequest(encoding, `"config":{"agents":{"defaults":{"heartbeat":{"every":5},"contextPruning":{"$include":"x"}}}}`))
	}
	f.Fuzz(func(t *testing.T, isMsgpack bool, body []byte) {
		encoding := wire.Encoding(isMsgpack)
		request, _, err := engine.DecodeRequest(encoding, body)
		var expectedRequest wire.Request
		if err != nil || encoding.Unmarshal(body, &expectedRequest) != nil {
			return
		}
		request.Config, expectedRequest.Config = nil, nil
		check.Equal(t, "fields other than config", fmt.Sprint(wire.JSON.Marshal(&request)), fmt.Sprint(wire.JSON.Marshal(&expectedRequest)))
	})
}

// BenchmarkDecodeRequest compares the two decoding paths on a request of 1 MB.
func BenchmarkDecodeRequest(b *testing.B) {
	history := wire.Messages(synthetic.GenerateSession(1, 1_000_000))
	plainConfig := map[string]any{"mode": "cache-ttl", "ttl": "5m"}
	for encodingName, encoding := range map[string]wire.Encoding{"json": wire.JSON, "msgpack": wire.Msgpack} {
		for shape, config := range map[string]any{"plain": plainConfig, "wrapped": map[string]any{"contextPruning": plainConfig}} {
			body := check.Must(encoding.Marshal(map[string]any{"config": config, "messages": history}))
			b.Run(encodingName+"/"+shape, func(b *testing.B) {
				for b.Loop() {
					_, _, err := engine.DecodeRequest(encoding, body)
					check.NoError(b, err)
				}
			})
		}
	}
}
