package proxy

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"github.com/secateur/secateur/internal/synthetic"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/wire"
)

// convertToAnthropic converts messages from the openclaw format to the Anthropic format.
func convertToAnthropic(messages [][]byte) (convertedMessages [][]byte) {
	for _, message := range messages {
		var blocks [][]byte
		for _, block := range gjson.GetBytes(message, "content").Array() {
			switch block.Get("type").Str {
			case "toolCall":
				blocks = append(blocks, fmt.Appendf(nil, `{"type":"tool_use","id":%s,"name":%s,"input":%s}`,
					block.Get("id").Raw, block.Get("name").Raw, block.Get("arguments").Raw))
			case "image":
				blocks = append(blocks, fmt.Appendf(nil, `{"type":"image","source":{"type":"base64","data":%s}}`, block.Get("data").Raw))
			case "":
				blocks = append(blocks, fmt.Appendf(nil, `{"type":"text","text":%s}`, block.Raw))
			default:
				blocks = append(blocks, []byte(block.Raw))
			}
		}
		role, content := gjson.GetBytes(message, "role").Str, bytes.Join(blocks, []byte(","))
		if role == "toolResult" {
			role, content = "user", fmt.Appendf(nil, `{"type":"tool_result","tool_use_id":%s,"content":[%s]}`, gjson.GetBytes(message, "toolCallId").Raw, content)
		}
		convertedMessages = append(convertedMessages, fmt.Appendf(nil, `{"role":%q,"content":[%s]}`, role, content))
	}
	return convertedMessages
}

// BenchmarkFirstUpstreamByte sends each turn of a warm session with active edits directly to a server and then through
// the proxy. It reports the median time until that server receives the first byte of the body. The pool runs in the
// same process and stores every turn.
func BenchmarkFirstUpstreamByte(b *testing.B) {
	for _, megabytes := range []int{1, 10} {
		b.Run(fmt.Sprint(megabytes, "MB"), func(b *testing.B) {
			arrivalTimes := make(chan time.Time, 1)
			sink := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
				_, _ = r.Body.Read(make([]byte, 1))
				arrivalTimes <- time.Now()
				_, _ = io.Copy(io.Discard, r.Body)
			}))
			defer sink.Close()
			fixture := newProxyFixture(b, wire.Config{}, func(options *Options) {
				options.AnthropicURL, options.OpenAIURL, options.ContextWindow = sink.URL, sink.URL, int64(megabytes*1e6/5)
			})
			measureLatency := func(url string, body []byte, expectedReason string) time.Duration {
				startTime := time.Now()
				response, err := plainClient.Post(url+messagesPath, "application/json", bytes.NewReader(body))
				check.NoError(b, err)
				check.NoError(b, response.Body.Close())
				check.Equal(b, "reason", response.Header.Get("X-Secateur-Reason"), expectedReason)
				return (<-arrivalTimes).Sub(startTime)
			}
			generator := synthetic.New(1)
			const bodySuffix = " ] }\n"
			body := []byte(buildRequestBody(wire.FormatAnthropic, "", convertToAnthropic(generator.GenerateHistory(megabytes*1e6))))
			measureLatency(fixture.server.URL, body, "no-clock")
			fixture.advanceClock(time.Hour)
			measureLatency(fixture.server.URL, body, "pruned")

			var directLatencies, proxiedLatencies []time.Duration
			for b.Loop() {
				body = fmt.Appendf(body[:len(body)-len(bodySuffix)], ",%s%s", bytes.Join(convertToAnthropic(generator.GenerateTurn()), []byte(",")), bodySuffix)
				directLatencies = append(directLatencies, measureLatency(sink.URL, body, ""))
				proxiedLatencies = append(proxiedLatencies, measureLatency(fixture.server.URL, body, "warm"))
			}
			computeMedianMs := func(latencies []time.Duration) float64 {
				slices.Sort(latencies)
				return latencies[len(latencies)/2].Seconds() * 1000
			}
			b.ReportMetric(computeMedianMs(directLatencies), "direct-ms")
			b.ReportMetric(computeMedianMs(proxiedLatencies)-computeMedianMs(directLatencies), "added-ms")
		})
	}
}
