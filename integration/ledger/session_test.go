// Package ledger tests the ledger against the costs that the fake provider reports. A fixture holds the pool and the
// provider, and each step is one request of a session.
package ledger

import (
	"encoding/json"
	"flag"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"github.com/secateur/secateur/internal/agentlog"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
)

var shouldRunLongTests = flag.Bool("long", false, "also replay the sample sessions, which takes about a minute")

func TestMain(m *testing.M) { testenv.Main(m) }

const model = "claude-sonnet-4-5"

// block is the JSON of a content block without its closing brace, so that a cache breakpoint can be appended.
type block = string

type message struct {
	role   string
	blocks []block
}

func quoteJSON(text string) []byte { return check.Must(json.Marshal(text)) }

func newTextBlock(text string) block { return fmt.Sprintf(`{"type":"text","text":%s`, quoteJSON(text)) }

func newCallBlock(id, toolName, input string) block {
	return fmt.Sprintf(`{"type":"tool_use","id":%s,"name":%s,"input":%s`, quoteJSON(id), quoteJSON(toolName), input)
}

func newResultBlock(id, text string) block {
	return fmt.Sprintf(`{"type":"tool_result","tool_use_id":%s,"content":%s`, quoteJSON(id), quoteJSON(text))
}

// buildBody returns a Messages request with cache breakpoints on the system prompt and the last block, where agents set
// them.
func buildBody(sessionID string, history []message) []byte {
	const breakpoint = `,"cache_control":{"type":"ephemeral"}`
	systemBlock := newTextBlock(sessionID + string(slices.Repeat([]byte(" Be brief and exact."), 800)))
	body := fmt.Appendf(nil, `{"model":%q,"max_tokens":1000,"stream":true,"tools":[{"name":"read","input_schema":{"type":"object"}}],"system":[%s%s}],"messages":[`, model, systemBlock, breakpoint)
	for i, historyMessage := range history {
		body = fmt.Appendf(body, `{"role":%q,"content":[`, historyMessage.role)
		for j, contentBlock := range historyMessage.blocks {
			if body = append(body, contentBlock...); i == len(history)-1 && j == len(historyMessage.blocks)-1 {
				body = append(body, breakpoint...)
			}
			body = append(body, "},"...)
		}
		body = append(body[:len(body)-1], "]},"...)
	}
	return append(body[:len(body)-1], "]}"...)
}

// step is one request of a session and the pause before it.
type step struct {
	pause   time.Duration
	history []message
}

// loadSampleSessions returns up to maxRequests initial requests of each of sessionCount Claude Code sessions in the
// sample corpus. It drops images, and thinking blocks, whose signatures the fake provider would reject.
func loadSampleSessions(t *testing.T, sessionCount, maxRequests int) (sessions [][]step) {
	files, _ := agentlog.Find(testenv.FindCorpusFile(t, "sample"))
	for _, file := range files {
		recordedSession := check.Must(agentlog.Read(file))[0]
		if recordedSession.Format != "anthropic" || len(recordedSession.Requests) < maxRequests/2 {
			continue
		}
		var steps []step
		messagesByAddress, previousStartMs := map[*byte]message{}, recordedSession.Requests[0].StartedAtMs
		for request, messages := range recordedSession.Histories() {
			var history []message
			for _, rawMessage := range messages {
				convertedMessage, found := messagesByAddress[&rawMessage[0]]
				if !found {
					convertedMessage = convertMessage(gjson.ParseBytes(rawMessage))
					messagesByAddress[&rawMessage[0]] = convertedMessage
				}
				history = append(history, convertedMessage)
			}
			if steps, previousStartMs = append(steps, step{time.Duration(request.StartedAtMs-previousStartMs)*time.Millisecond + time.Second, history}), request.StartedAtMs; len(steps) == maxRequests {
				break
			}
		}
		if sessions = append(sessions, steps); len(sessions) == sessionCount {
			return sessions
		}
	}
	t.Fatalf("the sample corpus has %d Anthropic sessions with at least %d requests, expected %d", len(sessions), maxRequests/2, sessionCount)
	return nil
}

func convertMessage(recordedMessage gjson.Result) message {
	convertedMessage := message{role: recordedMessage.Get("role").Str}
	for _, contentBlock := range recordedMessage.Get("content").Array() {
		switch blockType := contentBlock.Get("type").Str; {
		case blockType == "tool_use":
			convertedMessage.blocks = append(convertedMessage.blocks, newCallBlock(contentBlock.Get("id").Str, contentBlock.Get("name").Str, contentBlock.Get("input").Raw))
		case blockType == "tool_result":
			var text string
			for _, part := range contentBlock.Get("content").Array() {
				text += part.Str + part.Get("text").Str
			}
			convertedMessage.blocks = append(convertedMessage.blocks, newResultBlock(contentBlock.Get("tool_use_id").Str, text))
		case contentBlock.Type == gjson.String || blockType == "text":
			convertedMessage.blocks = append(convertedMessage.blocks, newTextBlock(contentBlock.Str+contentBlock.Get("text").Str+"."))
		}
	}
	if len(convertedMessage.blocks) == 0 {
		convertedMessage.blocks = []block{newTextBlock("...")}
	}
	return convertedMessage
}
