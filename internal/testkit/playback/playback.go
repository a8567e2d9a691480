// Package playback replays a recorded session against a proxy or a provider over HTTP. An Agent sends the requests as
// the original agent would: with full histories and the agent's cache breakpoints, and with a Clock set to the recorded
// times.
package playback

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/tidwall/gjson"

	"github.com/secateur/secateur/internal/agentlog"
)

// maxSystemTokens is the simulator's upper bound on the size of a system prompt. Agent logs do not contain the system
// prompt.
const maxSystemTokens = 20_000

// Clock is a fake clock that is set to the start time of the current request. The zero value is ready to use.
type Clock struct{ unixMs atomic.Int64 }

// Now returns the simulated time, as the time source of the proxy and the provider.
func (c *Clock) Now() time.Time { return time.UnixMilli(c.unixMs.Load()) }

// Agent replays sessions in Anthropic's format.
type Agent struct {
	// URL is the base URL of the server, and Model replaces the recorded model.
	URL, Model string
	// CacheTTL is the TTL of the agent's cache breakpoints. The default is "5m".
	CacheTTL string
	// Header is added to each request, for example to set a session id.
	Header http.Header
	Clock  *Clock
	// WaitForOutcome, if set, is called after each response, and blocks until the proxy has reported the outcome.
	WaitForOutcome func()
}

// Play replays recordedSession and returns a copy with the messages as sent and the usage as billed. Recorded thinking
// is removed, because only the provider that issued a signature accepts it. A rejected request returns an error.
func (a *Agent) Play(ctx context.Context, recordedSession *agentlog.Session) (*agentlog.Session, error) {
	if recordedSession.Format != "anthropic" {
		return nil, fmt.Errorf("replay session %q: got format %q, expected anthropic", recordedSession.Name, recordedSession.Format)
	}
	replayedSession := *recordedSession
	replayedSession.Requests = slices.Clone(recordedSession.Requests)
	for i := range replayedSession.Requests {
		request := &replayedSession.Requests[i]
		request.Model, request.NewMessages, request.Reply = a.Model, removeThinking(request.NewMessages), removeThinking(request.Reply)
	}
	requestPrefix, requestNumber := a.buildRequestPrefix(recordedSession), 0
	for request, history := range replayedSession.Histories() {
		if requestNumber++; request.HasFailed {
			continue
		}
		a.Clock.unixMs.Store(request.StartedAtMs)
		usage, err := a.sendRequest(ctx, slices.Concat([]byte(requestPrefix), bytes.Join(history, []byte(",")), []byte("]}")))
		if err != nil {
			return nil, fmt.Errorf("replay session %q, request %d: %w", recordedSession.Name, requestNumber, err)
		}
		request.Usage = usage
	}
	return &replayedSession, nil
}

// buildRequestPrefix returns the request JSON that precedes the first message. It sets one cache breakpoint on the
// system prompt and a top-level breakpoint for the end of the history.
func (a *Agent) buildRequestPrefix(recordedSession *agentlog.Session) string {
	const fillerText, fillerTokens = "Be careful, and be very brief", 10
	breakpoint := fmt.Sprintf(`"cache_control":{"type":"ephemeral","ttl":%q}`, cmp.Or(a.CacheTTL, "5m"))
	systemPrompt := strings.Repeat(fillerText, min(cmp.Or(recordedSession.Requests[0].Usage.PromptTokens, maxSystemTokens), maxSystemTokens)/fillerTokens+1)
	return fmt.Sprintf(`{"model":%q,"max_tokens":100,%s,"system":[{"type":"text","text":%q,%[2]s}],`+
		`"tools":[{"name":"mcp__secateur__recall","input_schema":{"type":"object"}}],"messages":[`, a.Model, breakpoint, systemPrompt)
}

func (a *Agent) sendRequest(ctx context.Context, body []byte) (agentlog.Usage, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, a.URL+"/v1/messages", bytes.NewReader(body))
	if err != nil {
		return agentlog.Usage{}, err
	}
	request.Header = http.Header{"X-Api-Key": {"sk-ant-test"}, "Anthropic-Version": {"2023-06-01"}, "Content-Type": {"application/json"}}
	maps.Copy(request.Header, a.Header)
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return agentlog.Usage{}, err
	}
	defer response.Body.Close()
	responseBody, err := io.ReadAll(response.Body)
	if err != nil {
		return agentlog.Usage{}, err
	}
	if a.WaitForOutcome != nil {
		a.WaitForOutcome()
	}
	if response.StatusCode != http.StatusOK {
		return agentlog.Usage{}, fmt.Errorf("POST /v1/messages: got status %s, expected 200: %s", response.Status, responseBody)
	}
	readUsageField := func(name string) int { return int(gjson.GetBytes(responseBody, "usage."+name).Int()) }
	usage := agentlog.Usage{
		CacheReadTokens: readUsageField("cache_read_input_tokens"), CacheWriteTokens: readUsageField("cache_creation_input_tokens"),
		CacheWrite1hTokens: readUsageField("cache_creation.ephemeral_1h_input_tokens"), OutputTokens: readUsageField("output_tokens"),
	}
	usage.PromptTokens = readUsageField("input_tokens") + usage.CacheReadTokens + usage.CacheWriteTokens
	return usage, nil
}

// removeThinking returns a copy of messages without the thinking blocks and blank text blocks of assistant messages. A
// message with no remaining block gets the text ".".
func removeThinking(messages [][]byte) [][]byte {
	messages = slices.Clone(messages)
	for i, message := range messages {
		fields := gjson.ParseBytes(message).Map()
		if fields["role"].Str != "assistant" || !fields["content"].IsArray() {
			continue
		}
		var blocks []string
		for _, block := range fields["content"].Array() {
			blockType := block.Get("type").Str
			isBlankText := blockType == "text" && strings.TrimSpace(block.Get("text").Str) == ""
			if !strings.HasSuffix(blockType, "thinking") && !isBlankText {
				blocks = append(blocks, block.Raw)
			}
		}
		messages[i] = []byte(`{"role":"assistant","content":[` + cmp.Or(strings.Join(blocks, ","), `{"type":"text","text":"."}`) + `]}`)
	}
	return messages
}
