package pipeline_test

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/pipeline"
)

// incrementalGateway simulates a gateway that sends only new messages, in pages, and accumulates the edits.
type incrementalGateway struct {
	*testSession
	random      *rand.Rand
	sentHistory [][]byte
	lastAnswer  wire.Answer
	edits       []wire.Edit
}

func (g *incrementalGateway) requestView(history [][]byte) ([][]byte, wire.Reason) {
	commonPrefixLength := 0
	for commonPrefixLength < min(len(history), len(g.sentHistory)) && bytes.Equal(history[commonPrefixLength], g.sentHistory[commonPrefixLength]) {
		commonPrefixLength++
	}
	request := g.requestTemplate
	request.ID, request.TimestampMs, request.Epoch, request.Version = fmt.Sprint(g.random.Int()), g.nowMs, g.lastAnswer.Epoch, new(g.lastAnswer.Version)
	request.IsIncremental = len(g.edits) == 0 || g.edits[len(g.edits)-1].Index < commonPrefixLength
	startIndex := commonPrefixLength
	if g.random.IntN(4) == 0 {
		startIndex = g.random.IntN(commonPrefixLength + 1)
	}
	for {
		endIndex := len(history)
		if g.random.IntN(3) == 0 {
			endIndex = startIndex + g.random.IntN(endIndex-startIndex+1)
		}
		request.Base, request.Messages, request.HasMore = computeBase(history[:startIndex]), history[startIndex:endIndex], endIndex < len(history)
		requestHash := g.random.Uint64()
		g.simulateWriteConflict(request)
		g.lastAnswer, startIndex = g.commitStep(g.engine.DecideRequest(g.state, &request, requestHash, firstRequestMs)), endIndex
		if g.random.IntN(5) == 0 {
			g.reloadState()
		}
		if request.HasMore {
			continue
		}
		if retryStep, err := g.engine.DecideRequest(g.state, &request, requestHash, firstRequestMs); err != nil || retryStep.Record != nil || !reflect.DeepEqual(retryStep.Answer, g.lastAnswer) {
			g.Fatalf("retry returned an error, a record or a different answer; error: %v", err)
		}
		break
	}
	if !g.lastAnswer.IsIncremental {
		g.edits = nil
	}
	g.edits = append(g.edits, g.lastAnswer.Edits...)
	slices.SortStableFunc(g.edits, func(a, b wire.Edit) int { return a.Index - b.Index })
	g.sentHistory = slices.Clone(history)
	view, err := wire.ApplyEdits(history, g.edits)
	if err != nil {
		g.Fatal(err)
	}
	return view, g.lastAnswer.Reason
}

// simulateWriteConflict decides a different request and discards the step, as a worker does whose compare-and-set
// fails.
func (g *incrementalGateway) simulateWriteConflict(request wire.Request) {
	initialSnapshot := g.encodeSnapshot(g.state)
	keepCount := g.random.IntN(len(g.sentHistory) + 1)
	request.Base, request.Messages, request.HasMore, request.TimestampMs = computeBase(g.sentHistory[:keepCount]), buildSingleReadHistory(), false, g.nowMs+longPauseMs
	_, err := g.engine.DecideRequest(g.state, &request, 0, firstRequestMs)
	if rejection, ok := errors.AsType[*wire.Error](err); ok && rejection.Code != wire.CodeBaseMismatch {
		g.Fatal(err)
	}
	if !bytes.Equal(initialSnapshot, g.encodeSnapshot(g.state)) {
		g.Fatal("DecideRequest modified its input state")
	}
}

// historyEntry is a message of the generated conversation. The resultText of a tool result is unique and constant.
type historyEntry struct {
	message    []byte
	resultText string
}

func mutateConversation(random *rand.Rand, entries []historyEntry, requestIndex int) []historyEntry {
	entryIndex := random.IntN(len(entries))
	switch choice := random.IntN(20); {
	case choice < 11:
		id, text := fmt.Sprint("call", random.IntN(3)), strings.Repeat(fmt.Sprint(requestIndex, "é "), 1+random.IntN(2500))
		return append(entries, historyEntry{message: buildToolCall(id)}, historyEntry{buildToolResult(id, text), text})
	case choice < 14:
		return append(entries, historyEntry{message: buildAssistantMessage("done")}, historyEntry{message: buildUserMessage("go on")})
	case choice < 15:
		return append(entries, historyEntry{message: buildAssistantMessage("show me")}, historyEntry{message: buildImageMessage(fmt.Sprint(requestIndex))})
	case choice < 17:
		return slices.Insert(entries, entryIndex, historyEntry{message: buildUserMessage("note")})
	case choice < 19 && entries[entryIndex].resultText != "":
		entries[entryIndex].message = buildToolResult(fmt.Sprint("renamed", requestIndex), entries[entryIndex].resultText)
	case choice == 19:
		return append([]historyEntry{{message: buildUserMessage(fmt.Sprint("summary ", requestIndex))}}, entries[entryIndex:]...)
	}
	return entries
}

func TestPipeline_IncrementalEqualsFullAndReplayEqualsLive(t *testing.T) {
	roundCount := 0
	for seed := range uint64(40) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 1))
			fullSession, pagedGateway := newTestSession(t), &incrementalGateway{testSession: newTestSession(t), random: random}
			entries, viewTextByResult := []historyEntry{{message: buildUserMessage("start")}}, map[string]string{}
			for requestIndex := range 60 {
				entries = mutateConversation(random, entries, requestIndex)
				if requestIndex%15 == 0 {
					fullSession.requestTemplate.ContextWindow = new(int64(5000 + random.IntN(20_000)))
					fullSession.requestTemplate.Config = &wire.Config{
						Mode:                 []string{"cache-ttl", "cache-ttl", "payback", "off"}[random.IntN(4)],
						ImageCleanup:         []string{"every-turn", "with-rounds"}[random.IntN(2)],
						SoftTrim:             &wire.SoftTrim{HeadChars: new(random.IntN(1500))},
						KeepLastAssistants:   new(1 + random.IntN(4)),
						MinPrunableToolChars: new(int64(8000)),
					}
				}
				fullSession.nowMs += []int64{1000, 1000, 1000, longPauseMs}[random.IntN(4)]
				fullSession.history, pagedGateway.nowMs, pagedGateway.requestTemplate = nil, fullSession.nowMs, fullSession.requestTemplate
				for _, entry := range entries {
					fullSession.history = append(fullSession.history, entry.message)
				}
				expected := fullSession.sendHistory()
				if view, reason := pagedGateway.requestView(fullSession.history); reason != expected.Reason || !slices.EqualFunc(view, expected.Messages, bytes.Equal) {
					t.Fatalf("request %d: incremental view (reason %s) differs from the full view (reason %s)", requestIndex, reason, expected.Reason)
				}
				for i, entry := range entries {
					if entry.resultText == "" {
						continue
					}
					text := extractResultText(t, expected.Messages[i])
					previousText, wasSeen := viewTextByResult[entry.resultText]
					if wasSeen && text != previousText && (expected.Reason != wire.ReasonPruned || text == entry.resultText) {
						t.Fatalf("request %d (reason %s): result %d changed from %d to %d bytes, expected only a round to prune it", requestIndex, expected.Reason, i, len(previousText), len(text))
					}
					viewTextByResult[entry.resultText] = text
				}
				if random.IntN(5) > 0 {
					fullSession.reportSuccess(wire.Outcome{})
					pagedGateway.reportSuccess(wire.Outcome{Version: new(pagedGateway.lastAnswer.Version)})
				}
			}
			fullSession.checkReplay()
			pagedGateway.checkReplay()
			roundCount += len(fullSession.events)
		})
	}
	if roundCount < 100 {
		t.Errorf("round count = %d, expected at least 100", roundCount)
	}
}

// FuzzStoredBytes checks that corrupt records and snapshots either return an error or leave a state that can be
// encoded, decoded and summarized.
func FuzzStoredBytes(f *testing.F) {
	session := newTestSession(new(testing.T), buildSingleReadHistory()...)
	session.sendAfterCacheExpiry()
	session.history[0] = buildUserMessage("rewritten")
	snapshot := session.encodeSnapshot(session.state)
	session.sendHistory()
	for _, record := range session.records {
		f.Add(snapshot, record)
	}
	f.Fuzz(func(t *testing.T, snapshot, encodedRecord []byte) {
		var state pipeline.State
		var record pipeline.Record
		if state.UnmarshalBinary(snapshot) != nil || record.UnmarshalBinary(encodedRecord) != nil || state.Apply(&record) != nil {
			return
		}
		newSnapshot, err := state.MarshalBinary()
		if err != nil {
			t.Fatal(err)
		}
		if err := new(pipeline.State).UnmarshalBinary(newSnapshot); err != nil {
			t.Fatalf("decode snapshot after applying a record: %v", err)
		}
		state.Summarize()
	})
}
