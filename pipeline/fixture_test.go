package pipeline_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/secateur/secateur/internal/engine"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/pipeline"
)

const (
	firstRequestMs = 1_800_000_000_000
	longPauseMs    = 10 * 60_000
)

// testSession is one session in the Anthropic format, with a context window so small that any long result opens a
// round.
type testSession struct {
	*testing.T
	engine          engine.Engine
	state           *pipeline.State
	records         [][]byte
	events          []wire.Event
	nowMs           int64
	requestTemplate wire.Request
	history         [][]byte
}

func newTestSession(t *testing.T, messages ...[]byte) *testSession {
	return &testSession{T: t, state: new(pipeline.State), nowMs: firstRequestMs, history: messages, requestTemplate: wire.Request{
		Format: wire.FormatAnthropic, ContextWindow: new(int64(2000)), Config: &wire.Config{Mode: "cache-ttl"},
	}}
}

func (s *testSession) commitStep(step engine.Step, err error) wire.Answer {
	s.Helper()
	if err != nil {
		s.Fatal(err)
	}
	s.state, s.events = step.NextState, append(s.events, step.Events...)
	if step.Record != nil {
		record, err := step.Record.MarshalBinary()
		if err != nil {
			s.Fatal(err)
		}
		s.records = append(s.records, record)
	}
	return step.Answer
}

// buildFullRequest returns a request with the full history that asks for the view.
func (s *testSession) buildFullRequest() wire.Request {
	request := s.requestTemplate
	request.TimestampMs, request.Messages, request.IncludeView = s.nowMs, append([][]byte{}, s.history...), true
	return request
}

func (s *testSession) sendRequest(request wire.Request) wire.Answer {
	s.Helper()
	return s.commitStep(s.engine.DecideRequest(s.state, &request, 0, firstRequestMs))
}

func (s *testSession) sendHistory() wire.Answer {
	s.Helper()
	return s.sendRequest(s.buildFullRequest())
}

func (s *testSession) reportSuccess(outcome wire.Outcome) {
	s.Helper()
	if outcome.Success = new(true); outcome.StartedAtMs == 0 {
		outcome.StartedAtMs = s.nowMs
	}
	s.commitStep(s.engine.DecideOutcome(s.state, &outcome, firstRequestMs))
}

// sendAfterCacheExpiry sends the history, reports success, advances the clock by longPauseMs and sends the history
// again.
func (s *testSession) sendAfterCacheExpiry() wire.Answer {
	s.Helper()
	s.sendHistory()
	s.reportSuccess(wire.Outcome{})
	s.nowMs += longPauseMs
	return s.sendHistory()
}

func (s *testSession) assertAnswer(answer wire.Answer, expectedReason wire.Reason, expectedIndexes ...int) {
	s.Helper()
	var actualIndexes []int
	for _, edit := range answer.Edits {
		actualIndexes = append(actualIndexes, edit.Index)
	}
	if answer.Reason != expectedReason || !slices.Equal(actualIndexes, expectedIndexes) {
		s.Fatalf("got reason %s with edits at %v, expected %s with edits at %v", answer.Reason, actualIndexes, expectedReason, expectedIndexes)
	}
}

func (s *testSession) encodeSnapshot(state *pipeline.State) []byte {
	snapshot, err := state.MarshalBinary()
	if err != nil {
		s.Fatal(err)
	}
	return snapshot
}

func (s *testSession) reloadState() {
	snapshot := s.encodeSnapshot(s.state)
	s.state = new(pipeline.State)
	if err := s.state.UnmarshalBinary(snapshot); err != nil {
		s.Fatal(err)
	}
}

func (s *testSession) checkReplay() {
	s.Helper()
	replayedState := new(pipeline.State)
	for _, encodedRecord := range s.records {
		var record pipeline.Record
		if err := record.UnmarshalBinary(encodedRecord); err != nil {
			s.Fatal(err)
		}
		if err := replayedState.Apply(&record); err != nil {
			s.Fatal(err)
		}
	}
	if !bytes.Equal(s.encodeSnapshot(replayedState), s.encodeSnapshot(s.state)) || replayedState.Summarize().Chars != s.state.Summarize().Chars {
		s.Fatal("replayed state differs from the live state")
	}
}

func computeBase(history [][]byte) *wire.Base {
	var digest wire.Digest
	for _, message := range history {
		digest = digest.Extend(wire.ComputeDigest(message))
	}
	return &wire.Base{Count: len(history), Digest: digest.String()}
}

func buildUserMessage(text string) []byte {
	return fmt.Appendf(nil, `{"role":"user","content":%q}`, text)
}

func buildImageMessage(imageData string) []byte {
	return fmt.Appendf(nil, `{"role":"user","content":[{"type":"image","source":{"type":"base64","data":%q}}]}`, imageData)
}

func buildAssistantMessage(text string) []byte {
	return fmt.Appendf(nil, `{"role":"assistant","content":[{"type":"text","text":%q}]}`, text)
}

func buildThinkingMessage() []byte {
	return []byte(`{"role":"assistant","content":[{"type":"thinking","thinking":"hm","signature":"s"},{"type":"text","text":"so"}]}`)
}

func buildToolCall(id string) []byte {
	return fmt.Appendf(nil, `{"role":"assistant","content":[{"type":"tool_use","id":%q,"name":"read","input":{"path":"a.log"}}]}`, id)
}

func buildToolResult(id, text string) []byte {
	return fmt.Appendf(nil, `{"role":"user","content":[{"type":"tool_result","tool_use_id":%q,"content":%q}]}`, id, text)
}

func buildLongText(word string) string { return strings.Repeat(word+" ", 9000/(len(word)+1)) }

// buildProtectedTail returns enough assistant messages to leave the preceding messages unprotected.
func buildProtectedTail() [][]byte {
	return [][]byte{buildAssistantMessage("one"), buildAssistantMessage("two"), buildAssistantMessage("three")}
}

// buildSingleReadHistory returns a history whose message 2 is a long result that a round may prune.
func buildSingleReadHistory() [][]byte {
	return append([][]byte{buildUserMessage("go"), buildToolCall("a"), buildToolResult("a", buildLongText("alpha"))}, buildProtectedTail()...)
}

// extractResultText returns the text of the first result in message, whose content is a string or an array of blocks.
func extractResultText(t *testing.T, message []byte) string {
	t.Helper()
	var parsedMessage struct {
		Content []struct{ Content json.RawMessage }
	}
	if err := json.Unmarshal(message, &parsedMessage); err != nil {
		t.Fatal(err)
	}
	var text string
	if json.Unmarshal(parsedMessage.Content[0].Content, &text) == nil {
		return text
	}
	var blocks []struct{ Text string }
	if err := json.Unmarshal(parsedMessage.Content[0].Content, &blocks); err != nil {
		t.Fatal(err)
	}
	return blocks[0].Text
}
