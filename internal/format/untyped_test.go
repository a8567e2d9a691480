package format_test

import (
	"bytes"
	"encoding/json"
	"strings"
	"testing"

	"github.com/secateur/secateur/internal/descriptor"
	"github.com/secateur/secateur/internal/format"
	"github.com/secateur/secateur/internal/jsonspan"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/wire"
)

const (
	trimNote       = `\n\n[Tool result trimmed: kept first 2 chars and last 2 chars of `
	agedImageBlock = `{"text":"[image data removed - already processed by model]"}`
	inlinePNG      = `{"inlineData":{"mimeType":"image/png","data":"AA=="}}`
)

func buildGeminiMessage(parts string) string    { return `{"role":"user","parts":[` + parts + `]}` }
func buildConverseMessage(blocks string) string { return `{"role":"user","content":[` + blocks + `]}` }

// untypedEditCases has a message of each shape, with its expected view after a trim that keeps 2 head and 2 tail
// characters.
var untypedEditCases = []struct {
	name            string
	format          wire.Format
	input, expected string
}{
	{"an error keeps its key", wire.FormatGemini,
		buildGeminiMessage(`{"functionResponse":{"name":"a","response":{ "error" : "012345678" }}}`),
		buildGeminiMessage(`{"functionResponse":{"name":"a","response":{ "error" : "01\n...\n78` + trimNote + `9 chars.]" }}}`)},
	{"snake case, no role, another key", wire.FormatGemini,
		`{"parts":[{"function_response":{"response":{"result":"012345678"},"name":"a"}}]}`,
		`{"parts":[{"function_response":{"response":{"output":"01\n...\n78` + trimNote + `9 chars.]"},"name":"a"}}]}`},
	{"a structured response", wire.FormatGemini,
		buildGeminiMessage(`{"functionResponse":{"name":"a","response":{"rows": [1, 2, 3]}}}`),
		buildGeminiMessage(`{"functionResponse":{"name":"a","response":{"output":"{\"\n...\n]}` + trimNote + `16 chars.]"}}}`)},
	{"a response with files", wire.FormatGemini,
		buildGeminiMessage(`{"functionResponse":{"id":"1","parts":[` + inlinePNG + `],"name":"a","response":{"output":"ok"}}}`),
		buildGeminiMessage(`{"functionResponse":{"response":{"output":"ok\n...\ng]` + trimNote + `41 chars.]"},"id":"1","name":"a"}}`)},
	{"a response that is not an object", wire.FormatGemini,
		buildGeminiMessage(`{"functionResponse":{"name":"a","response":"012345678"}}`),
		buildGeminiMessage(`{"functionResponse":{"name":"a","response":"012345678"}}`)},
	{"an image", wire.FormatGemini, buildGeminiMessage(inlinePNG + `,{"text":"see"}`), buildGeminiMessage(agedImageBlock + `,{"text":"see"}`)},
	{"a status and a cache point", wire.FormatBedrockConverse,
		buildConverseMessage(`{"toolResult":{"content":[{"text":"abcde"},{"json":[1,2]}],"status":"error"}},{"cachePoint":{"type":"default"}}`),
		buildConverseMessage(`{"toolResult":{"content":[{"text":"ab\n...\n2]` + trimNote + `11 chars.]"}],"status":"error"}},{"cachePoint":{"type":"default"}}`)},
	{"a document", wire.FormatBedrockConverse,
		buildConverseMessage(`{"toolResult":{"content":[{"text":"a"},{"document":{"format":"pdf","source":{"bytes":"AA=="}}}]}}`),
		buildConverseMessage(`{"toolResult":{"content":[{"text":"a\n[Removed during context pruning, but for any text above: document]"}]}}`)},
	{"a search result that is cited", wire.FormatBedrockConverse,
		buildConverseMessage(`{"toolResult":{"content":[{"searchResult":{"content":[{"text":"0123456789"}],"citations":{"enabled":true}}}]}}`),
		buildConverseMessage(`{"toolResult":{"content":[{"searchResult":{"content":[{"text":"0123456789"}],"citations":{"enabled":true}}}]}}`)},
	{"an image", wire.FormatBedrockConverse, buildConverseMessage(`{"image":{"format":"png"}}`), buildConverseMessage(agedImageBlock)},
}

func newSmallTrimConfig() wire.Config {
	return wire.Config{Mode: "cache-ttl", SoftTrimRatio: new(0.0), SoftTrim: &wire.SoftTrim{MaxChars: new(8), HeadChars: new(2), TailChars: new(2)}}
}

// embedInFormatHistory is like embedInHistory, but uses Gemini's model messages for that format.
func embedInFormatHistory(formatName wire.Format, messages ...string) []string {
	history := embedInHistory(messages...)
	for i := range history {
		if formatName == wire.FormatGemini && history[i] == assistantMessage {
			history[i] = `{"role":"model","parts":[{"text":"ok"}]}`
		}
	}
	return history
}

func TestPrune_EditsUntypedBlocks(t *testing.T) {
	for _, testCase := range untypedEditCases {
		check.Equal(t, testCase.name, string(mustPrune(t, testCase.format, newSmallTrimConfig(), 1000, embedInFormatHistory(testCase.format, testCase.input)...).Answer.Messages[1]), testCase.expected)
	}
}

func TestPrune_GeminiMatchesResultsByNameAndOrder(t *testing.T) {
	buildReadCall := func(path string) string { return `{"functionCall":{"name":"read","args":{"path":"` + path + `"}}}` }
	responsePart := `{"functionResponse":{"name":"read","response":{"output":"` + strings.Repeat("x", 9000) + `"}}}`
	history := embedInFormatHistory(wire.FormatGemini,
		`{"role":"model","parts":[`+buildReadCall("first.log")+`]}`, `{"role":"model","parts":[`+buildReadCall("second.log")+`]}`, buildGeminiMessage(responsePart+","+responsePart))
	view := mustPrune(t, wire.FormatGemini, wire.Config{Mode: "payback", KeepLastAssistants: new(3)}, 1000, history...).Answer.Messages[3]
	if firstOffset, secondOffset := bytes.Index(view, []byte("first.log")), bytes.Index(view, []byte("second.log")); firstOffset < 0 || secondOffset < firstOffset {
		t.Errorf("view = %.600s, expected stubs that name first.log and then second.log", view)
	}
}

func TestKey_UntypedBlocksIgnoreOnlyMetadata(t *testing.T) {
	buildCallMessage := func(args, signature string) string {
		return `{"role":"model","parts":[{"functionCall":{"name":"a","args":` + args + `},"thoughtSignature":"` + signature + `"}]}`
	}
	for _, testCase := range []struct {
		format                    wire.Format
		leftMessage, rightMessage string
		hasSameKey                bool
	}{
		{wire.FormatGemini, buildCallMessage(`{}`, "c2ln"), buildCallMessage(`{}`, "skip_thought_signature_validator"), true},
		{wire.FormatGemini, buildCallMessage(`{"name":"x","id":1}`, ""), buildCallMessage(`{"name":"x","id":2}`, ""), false},
		{wire.FormatBedrockConverse, buildConverseMessage(`{"text":"a"}`), buildConverseMessage(`{"text":"a"},{"cachePoint":{"type":"default"}}`), true},
		{wire.FormatBedrockConverse, buildConverseMessage(`{"toolResult":{"content":[{"json":{"ok":false}}]}}`), buildConverseMessage(`{"toolResult":{"content":[{"json":{}}]}}`), false},
	} {
		check.Equal(t, testCase.rightMessage, mustDescribe(testCase.format, testCase.leftMessage).Key == mustDescribe(testCase.format, testCase.rightMessage).Key, testCase.hasSameKey)
	}
}

func TestStructuredResult_IsRecallableAndNotInDescriptor(t *testing.T) {
	data := `{"a":"` + strings.Repeat("SECRET", 50) + `","error":1}`
	for formatName, message := range map[wire.Format]string{
		wire.FormatGemini:          buildGeminiMessage(`{"functionResponse":{"name":"a","response":` + data + `}}`),
		wire.FormatBedrockConverse: buildConverseMessage(`{"toolResult":{"status":"error","content":[{"json":` + data + `}]}}`),
	} {
		parser := format.Parser{Format: formatName, TrimSizes: []descriptor.TrimSizes{{Max: 8, Head: 90}}, OmitTargets: true}
		messageDescriptor := check.Must(parser.Describe([]byte(message)))
		check.Equal(t, "slots", len(messageDescriptor.Slots), 1)
		check.Equal(t, "content in the descriptor", bytes.Contains(check.Must(wire.Msgpack.Marshal(messageDescriptor)), []byte("SECRET")), false)
		_, text, err := format.ExtractResultText([]byte(message), 0)
		check.NoError(t, err)
		check.Equal(t, "recalled", text, data)
	}
}

func FuzzGemini(f *testing.F) {
	fuzzUntyped(f, wire.FormatGemini, "parts", "functionResponse", "response")
}

func FuzzConverse(f *testing.F) {
	fuzzUntyped(f, wire.FormatBedrockConverse, "content", "toolResult", "content")
}

// fuzzUntyped checks that an edit preserves JSON validity, the block count and the JSON kind of each result's content.
func fuzzUntyped(f *testing.F, formatName wire.Format, blocksKey, resultKey, contentKey string) {
	for _, testCase := range untypedEditCases {
		if testCase.format == formatName {
			f.Add(testCase.input, false)
			f.Add(testCase.input, true)
		}
	}
	listContentKinds := func(message []byte) (kinds string) {
		for block := range jsonspan.ParseRoot(message).Get(blocksKey).Elements() {
			kinds += string(block.Get(resultKey).Get(contentKey).Kind())
		}
		return kinds
	}
	f.Fuzz(func(t *testing.T, message string, shouldClear bool) {
		config := newSmallTrimConfig()
		if shouldClear {
			config.MinPrunableToolChars, config.HardClearRatio = new(int64(0)), new(0.0)
		}
		step, err := sendColdRequest(formatName, config, 100, embedInFormatHistory(formatName, message)...)
		if err != nil {
			return
		}
		if editedMessage := step.Answer.Messages[1]; !json.Valid(editedMessage) || listContentKinds(editedMessage) != listContentKinds([]byte(message)) {
			t.Fatalf("edited message = %s, expected valid JSON with unchanged content kinds", editedMessage)
		}
	})
}
