package usage

import (
	"bytes"
	"encoding/base64"
	"reflect"
	"testing"

	"github.com/aws/smithy-go/eventstream"

	"github.com/secateur/secateur/internal/wire"
)

func encodeFrame(messageType, event, payload string) string {
	var buf bytes.Buffer
	_ = eventstream.NewEncoder().Encode(&buf, eventstream.Message{Payload: []byte(payload), Headers: eventstream.Headers{
		{Name: ":message-type", Value: eventstream.StringValue(messageType)}, {Name: ":event-type", Value: eventstream.StringValue(event)},
	}}) // Writing to a bytes.Buffer cannot fail.
	return buf.String()
}

func encodeChunk(event string) string {
	return encodeFrame("event", "chunk", `{"bytes":"`+base64.StdEncoding.EncodeToString([]byte(event))+`"}`)
}

const (
	converseUsage    = `{"usage":{"inputTokens":5,"outputTokens":3,"cacheReadInputTokens":70,"cacheWriteInputTokens":25,"cacheDetails":[{"ttl":"5m","inputTokens":5},{"ttl":"1h","inputTokens":20}]}}`
	geminiFirstChunk = `{"candidates":[{}],"usageMetadata":{"promptTokenCount":100}}`
	geminiLastChunk  = `{"candidates":[{"finishReason":"STOP"}],"usageMetadata":{"promptTokenCount":100,"cachedContentTokenCount":70,"candidatesTokenCount":1,"thoughtsTokenCount":2}}`
)

var (
	expectedConverseUsage = &wire.Usage{PromptTokens: 100, CacheReadTokens: 70, CacheWriteTokens: 25, LongWriteTokens: new(int64(20)), OutputTokens: 3}
	expectedGeminiUsage   = &wire.Usage{PromptTokens: 100, CacheReadTokens: 70, OutputTokens: 3}
	startFrame            = encodeFrame("event", "messageStart", "{}")
)

var cloudResponses = map[string]struct {
	body                   string
	usage                  *wire.Usage
	isComplete, isRejected bool
}{
	"converse":                            {converseUsage, expectedConverseUsage, true, false},
	"converse stream":                     {startFrame + encodeFrame("event", "metadata", converseUsage), expectedConverseUsage, true, false},
	"corrupt frame":                       {startFrame + "\x00" + encodeFrame("event", "metadata", converseUsage), nil, false, false},
	"exception first":                     {encodeFrame("exception", "", "{}"), nil, false, true},
	"exception later":                     {startFrame + encodeFrame("exception", "", "{}"), nil, false, false},
	"invoke stream":                       {encodeChunk(startEvent[len("data: "):]) + encodeChunk(`{"type":"message_stop"}`), expectedUsage, true, false},
	"gemini":                              {geminiLastChunk, expectedGeminiUsage, true, false},
	"gemini events":                       {"data: " + geminiFirstChunk + "\r\n\r\ndata: " + geminiLastChunk + "\r\n\r\n", expectedGeminiUsage, true, false},
	"gemini array":                        {"[" + geminiFirstChunk + "\n,\r\n" + geminiLastChunk + "]", expectedGeminiUsage, true, false},
	"gemini truncated before cache count": {"data: " + geminiFirstChunk + "\n\n", nil, false, false},
	"gemini uncached":                     {`data: {"candidates":[{"finishReason":"STOP"}],"usageMetadata":{"promptTokenCount":100}}` + "\n\n", &wire.Usage{PromptTokens: 100}, true, false},
	"gemini blocked":                      {`{"promptFeedback":{"blockReason":"OTHER"},"usageMetadata":{"promptTokenCount":100}}`, &wire.Usage{PromptTokens: 100}, true, false},
	"gemini truncated after cache count":  {`data: {"usageMetadata":{"promptTokenCount":100,"cachedContentTokenCount":70}}` + "\n\n", &wire.Usage{PromptTokens: 100, CacheReadTokens: 70}, false, false},
}

func TestParser_ParsesBedrockAndGeminiResponses(t *testing.T) {
	for name, expected := range cloudResponses {
		for _, chunkBytes := range []int{1, 1 << 20} {
			if actual, _ := parseResponse("", []byte(expected.body), chunkBytes); !reflect.DeepEqual(actual.Usage, expected.usage) || actual.IsComplete != expected.isComplete || actual.IsRejected != expected.isRejected {
				t.Errorf("%s in chunks of %d bytes: report = %+v with usage %+v, expected usage %+v, complete %v, rejected %v", name, chunkBytes, actual, actual.Usage, expected.usage, expected.isComplete, expected.isRejected)
			}
		}
	}
}

// FuzzEventStream also wraps its input in valid frames, because the frame checksum would keep mutations from reaching
// the payload parser.
func FuzzEventStream(f *testing.F) {
	for _, response := range cloudResponses {
		f.Add(response.body)
	}
	f.Fuzz(func(t *testing.T, text string) {
		for _, body := range []string{text, encodeFrame("event", "metadata", text), encodeChunk(text)} {
			singleChunkReport, _ := parseResponse("", []byte(body), len(body)+1)
			if chunkedReport, _ := parseResponse("", []byte(body), 3); !reflect.DeepEqual(singleChunkReport, chunkedReport) {
				t.Errorf("report from one chunk = %+v, from small chunks = %+v, expected equal reports", singleChunkReport, chunkedReport)
			}
			if usage := singleChunkReport.Usage; usage != nil && (usage.PromptTokens <= 0 || usage.PromptTokens > wire.MaxSafeInteger || usage.OutputTokens < 0) {
				t.Errorf("Usage = %+v, expected counts in the range that the pool accepts", usage)
			}
		}
	})
}
