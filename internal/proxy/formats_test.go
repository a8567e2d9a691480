package proxy

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"github.com/secateur/secateur/client"
	"github.com/secateur/secateur/internal/gateway/provider"
	"github.com/secateur/secateur/internal/gateway/sessionid"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/wire"
)

func TestFormats_AllSixArePrunedIdentically(t *testing.T) {
	const callCount = 40
	fixture := newProxyFixture(t, wire.Config{}, withCloudUpstreams)
	gateway := client.New(fixture.pool.Connect(), client.Options{Deadline: fixture.options.Deadline})
	poolRequest := client.Request{
		Session: "openclaw", Messages: buildHistory(wire.FormatOpenClaw, callCount), At: fixture.now(),
		Config: &fixture.options.Settings.Config, ContextWindow: fixture.options.ContextWindow,
	}
	check.NoError(t, gateway.Report(t.Context(), gateway.Project(t.Context(), poolRequest), client.Outcome{Success: true}))
	poolRequest.At = poolRequest.At.Add(time.Hour)
	var expected []string
	for _, message := range gateway.Project(t.Context(), poolRequest).Messages() {
		if text := gjson.GetBytes(message, "content.0.text"); text.Exists() {
			expected = append(expected, text.Str)
		}
	}
	joinedText := strings.Join(expected, "")
	trimmedCount, clearedCount := strings.Count(joinedText, "Tool result trimmed"), strings.Count(joinedText, "content cleared")
	if t.Logf("of %d results, %d trimmed and %d cleared", len(expected), trimmedCount, clearedCount); trimmedCount == 0 || clearedCount == 0 {
		t.Fatal("trimmed or cleared count is 0, expected both to be positive")
	}

	for format, resultsPath := range map[wire.Format]string{
		wire.FormatAnthropic:       "messages.#.content.0.content",
		wire.FormatOpenAIChat:      `messages.#(role=="tool")#.content`,
		wire.FormatOpenAIResponses: "input.#.output",
		wire.FormatGemini:          "contents.#.parts.0.functionResponse.response.output",
		wire.FormatBedrockConverse: "messages.#.content.0.toolResult.content.0.text",
	} {
		body := buildRequestBody(format, "", buildHistory(format, callCount))
		fixture.postAndExpect("no-clock", pathByFormat[format], body, sessionid.SessionHeader, string(format), "Authorization", "Bearer dummy")
		fixture.advanceClock(time.Hour)
		var actual []string
		for _, text := range gjson.GetBytes(fixture.postAndExpect("pruned", pathByFormat[format], body, sessionid.SessionHeader, string(format), "Authorization", "Bearer dummy").upstream.Body, resultsPath).Array() {
			actual = append(actual, text.Str)
		}
		check.Equal(t, string(format)+" results equal the openclaw results", slices.Equal(actual, expected), true)
	}
}

func TestRealTranscripts_BytesOutsideResultsAreUnchanged(t *testing.T) {
	for name, format := range map[string]wire.Format{
		"openai-chat/airline-a": wire.FormatOpenAIChat, "openai-chat/codebase-questions": wire.FormatOpenAIChat,
		"openai-chat/swe-agent-marshmallow": wire.FormatOpenAIChat, "openai-responses/mini-swe-a": wire.FormatOpenAIResponses,
	} {
		t.Run(name, func(t *testing.T) {
			transcript := testenv.ReadGzipJSONLines[json.RawMessage](t, testenv.FindCorpusFile(t, "transcripts/"+name+".json.gz"))[0]
			var messages [][]byte
			for _, message := range gjson.GetBytes(transcript, "[messages,input].0").Array() {
				messages = append(messages, []byte(message.Raw))
			}
			fixture := newProxyFixture(t, wire.Config{MinPrunableToolChars: new(int64(1000))}, func(options *Options) { options.ContextWindow = 4000 })
			body := buildRequestBody(format, "", messages)
			check.Equal(t, "warm body", string(fixture.postAndExpect("no-clock", pathByFormat[format], body).upstream.RawBody), body)
			fixture.advanceClock(time.Hour)
			sentBody := string(fixture.postAndExpect("pruned", pathByFormat[format], body).upstream.RawBody)
			t.Logf("pruned the body from %d to %d bytes", len(body), len(sentBody))
			check.Equal(t, "pruned body is shorter", len(sentBody) < len(body), true)
			check.Equal(t, "bytes outside results", stripToolResults(sentBody), stripToolResults(body))
		})
	}
}

func stripToolResults(body string) string {
	var remainder strings.Builder
	offset := 0
	for _, listKey := range []string{"messages", "input"} {
		gjson.Get(body, listKey).ForEach(func(_, message gjson.Result) bool {
			result := message.Get("output")
			if message.Get("role").Str == "tool" {
				result = message.Get("content")
			}
			if result.Exists() {
				remainder.WriteString(body[offset:result.Index])
				offset = result.Index + len(result.Raw)
			}
			return true
		})
	}
	return remainder.String() + body[offset:]
}

// withCloudUpstreams points Gemini and Bedrock at the fake provider. Without an upstream URL, their paths are only
// passed through.
func withCloudUpstreams(options *Options) {
	*options.FindURLOption(provider.Gemini), *options.FindURLOption(provider.Bedrock) = options.OpenAIURL, options.OpenAIURL
}
