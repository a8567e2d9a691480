package client_test

import (
	"maps"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/secateur/secateur/client"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

func TestDegradedView_EditsFollowMovedMessages(t *testing.T) {
	gateway := newTestGateway(t, 300_000)
	view := gateway.runFirstRound()
	history, prunedMessages := gateway.Messages, view.Messages()
	var editedIndexes []int
	for i := range view.Edited() {
		editedIndexes = append(editedIndexes, i)
	}
	firstIndex, middleIndex := editedIndexes[0], editedIndexes[len(editedIndexes)/2]
	newMessages, duplicate := [][]byte{gateway.generator.GenerateUserMessage(100)}, history[middleIndex:middleIndex+1]
	gateway.pool.RestartWorkers(0)

	for name, rewriteHistory := range map[string]func(messages [][]byte) [][]byte{
		"unchanged": func(messages [][]byte) [][]byte { return messages },
		"appended":  func(messages [][]byte) [][]byte { return slices.Concat(messages, newMessages) },
		"truncated": func(messages [][]byte) [][]byte { return messages[:middleIndex] },
		"shifted":   func(messages [][]byte) [][]byte { return slices.Concat(newMessages, messages) },
		"compacted": func(messages [][]byte) [][]byte { return slices.Concat(newMessages, messages[middleIndex:]) },
		"edited message replaced": func(messages [][]byte) [][]byte {
			return slices.Concat(messages[:firstIndex], newMessages, messages[firstIndex+1:])
		},
		"duplicate":               func(messages [][]byte) [][]byte { return slices.Concat(messages, duplicate) },
		"duplicate after a shift": func(messages [][]byte) [][]byte { return slices.Concat(newMessages, messages, duplicate) },
		"duplicate of a compacted message": func(messages [][]byte) [][]byte {
			return slices.Concat(newMessages, messages[middleIndex+1:], duplicate)
		},
		"empty": func([][]byte) [][]byte { return nil },
	} {
		t.Run(name, func(t *testing.T) {
			gateway := *gateway
			gateway.t, gateway.Messages = t, rewriteHistory(history)
			assertMessages(t, gateway.mustProject(client.ReasonDegraded), rewriteHistory(prunedMessages))
		})
	}
}

func TestAppend_DetectsRewriteDuringOutage(t *testing.T) {
	gateway := newTestGateway(t, 200_000)
	view := gateway.runFirstRound()
	expected := view.Messages()
	for i := range view.Edited() {
		gateway.Messages[i] = gateway.generator.GenerateUserMessage(10)
		expected[i] = gateway.Messages[i]
		break
	}
	gateway.pool.RestartWorkers(0)
	gateway.mustProject(client.ReasonDegraded)
	gateway.pool.RestartWorkers(1)
	assertMessages(t, gateway.mustAppend(client.ReasonWarm), expected)
}

func TestDegradedView_SubAgentRejectionKeepsParentEdits(t *testing.T) {
	for name, testCase := range map[string]struct {
		stepCount          int
		rejectedViewReason client.Reason
	}{"immediately": {0, client.ReasonWarm}, "after three steps": {3, client.ReasonWarm}, "during the outage": {0, client.ReasonDegraded}} {
		t.Run(name, func(t *testing.T) {
			parent := newTestGateway(t, 200_000)
			parent.Branches = &client.Branches{Cache: "model"}
			prunedMessages := parent.runFirstRound().Messages()
			subAgent := *parent
			subAgent.Messages = append(slices.Clone(parent.Messages), subAgent.generator.GenerateUserMessage(50))
			for range testCase.stepCount {
				subAgent.reportSuccess(subAgent.mustProject(client.ReasonWarm))
				subAgent.addMessages(subAgent.generator.GenerateToolCall(100)...)
			}
			if testCase.rejectedViewReason == client.ReasonDegraded {
				parent.pool.RestartWorkers(0)
			}
			check.NoError(t, subAgent.client.Report(t.Context(), subAgent.mustProject(testCase.rejectedViewReason), client.Outcome{Success: true, Refused: true}))
			parent.pool.RestartWorkers(0)

			stepMessages := parent.generator.GenerateToolCall(100)
			parent.addMessages(stepMessages...)
			assertMessages(t, parent.mustProject(client.ReasonDegraded), prunedMessages, stepMessages)
			subAgent.addMessages(subAgent.generator.GenerateToolCall(100)...)
			assertMessages(t, subAgent.mustProject(client.ReasonDegraded), subAgent.Messages)
		})
	}
}

func TestDegradedView_OldRetryDoesNotRestoreRejectedEdits(t *testing.T) {
	gateway := newTestGateway(t, 200_000)
	gateway.Branches = &client.Branches{Cache: "model"}
	gateway.reportSuccess(gateway.runFirstRound())
	retry := *gateway
	retry.Messages = slices.Clone(gateway.Messages)
	gateway.addMessages(gateway.generator.GenerateToolCall(100)...)
	check.NoError(t, gateway.client.Report(t.Context(), gateway.mustProject(client.ReasonWarm), client.Outcome{Success: true, Refused: true}))
	fork := *gateway
	fork.Messages = slices.Clone(gateway.Messages)
	for range 2 {
		fork.addMessages(fork.generator.GenerateToolCall(100)...)
		fork.reportSuccess(fork.mustProject(wire.ReasonEditsRejected))
	}
	check.Equal(t, "the retry is edited", len(maps.Collect(retry.mustProject(wire.ReasonEditsRejected).Edited())) > 0, true)

	gateway.pool.RestartWorkers(0)
	gateway.addMessages(gateway.generator.GenerateToolCall(100)...)
	assertMessages(t, gateway.mustProject(client.ReasonDegraded), gateway.Messages)
}

func TestDegradedView_KeepsProviderFields(t *testing.T) {
	gateway := newTestGateway(t, 100_000)
	gateway.Route = &client.Route{Provider: "anthropic", API: "anthropic-messages", Model: "claude-sonnet-4-6", Auth: "api-key"}
	poolView := gateway.mustProject("server-route")
	gateway.pool.RestartWorkers(0)
	view := gateway.mustProject(client.ReasonDegraded)
	if view.ContextManagement == nil || !reflect.DeepEqual(view.ContextManagement, poolView.ContextManagement) ||
		view.BetaHeader("mine") != "mine,"+wire.BetaContextManagement {
		t.Errorf("ContextManagement = %+v, BetaHeader() = %q; expected the values of the last answer", view.ContextManagement, view.BetaHeader("mine"))
	}
	gateway.CallerEdits = &client.CallerEdits{}
	if gateway.mustProject(client.ReasonDegraded).ContextManagement != nil {
		t.Error("ContextManagement is set with CallerEdits, expected nil so that the caller's context_management is kept")
	}
	gateway.CallerEdits, gateway.Route = nil, &client.Route{Provider: "openai", API: "openai-responses"}
	if view := gateway.mustProject(client.ReasonDegraded); view.ContextManagement != nil || view.Betas != nil {
		t.Errorf("ContextManagement = %+v, Betas = %q on an OpenAI route, expected nil for both", view.ContextManagement, view.Betas)
	}
}

func TestDegradedView_KeepsDropBlock(t *testing.T) {
	gateway := newTestGateway(t, 100_000)
	gateway.Route = &client.Route{Provider: "anthropic", API: "anthropic-messages", Model: "claude-opus-5-5"}
	gateway.Config.Side, gateway.Config.BoundThinking = "client", "drop"
	gateway.addMessages([]byte(`{"role":"assistant","content":[{"type":"thinking","thinking":"hm","thinkingSignature":"c2ln"}]}`), gateway.generator.GenerateUserMessage(10))
	gateway.runFirstRound()
	gateway.pool.RestartWorkers(0)
	if view := gateway.mustProject(client.ReasonDegraded); !view.DropBlock || !slices.Contains(view.Betas, wire.BetaThinkingBinding) {
		t.Errorf("DropBlock = %v, Betas = %q; expected true and the thinking-binding beta", view.DropBlock, view.Betas)
	}
}

func TestReport_UndeliveredOutcomeIsSentWithNextRequest(t *testing.T) {
	gateway := newTestGateway(t, 100_000)
	olderView := gateway.mustProject("no-clock")
	gateway.advanceClock(time.Minute)
	newerView := gateway.mustProject("no-clock")
	gateway.pool.RestartWorkers(0)
	for _, view := range []*client.View{newerView, olderView} {
		if err := gateway.client.Report(t.Context(), view, client.Outcome{Success: true}); err == nil {
			t.Fatal("Report without workers returned nil, expected an error")
		}
	}
	gateway.pool.RestartWorkers(1)
	var view *client.View
	bytesWithOutcome, _ := gateway.measureTraffic(func() { view = gateway.mustProject(client.ReasonWarm) })
	if !view.ColdAt.Equal(gateway.At.Add(5 * time.Minute)) {
		t.Errorf("ColdAt = %v, expected 5 minutes after the newest success", view.ColdAt)
	}
	if nextRequestBytes, _ := gateway.measureTraffic(func() { gateway.mustProject(client.ReasonWarm) }); nextRequestBytes >= bytesWithOutcome {
		t.Errorf("the next request sent %d bytes, expected fewer than the %d of the request that included the outcome", nextRequestBytes, bytesWithOutcome)
	}
}

func TestProject_InvalidAnswerDegradesView(t *testing.T) {
	gateway := newTestGateway(t, 100_000)
	prunedMessages := gateway.runFirstRound().Messages()
	gateway.pool.RestartWorkers(0)
	validEdit := wire.Edit{Size: len(gateway.Messages[0]), Parts: []wire.Part{{To: 1}}}
	corruptions := make(chan func(*wire.Answer), 1)
	gateway.subscribe(subjects.AnySession.PreRequest(), func(msg *nats.Msg) {
		var request wire.Request
		if err := wire.Msgpack.Unmarshal(msg.Data, &request); err != nil {
			t.Error(err)
		}
		answer := wire.Answer{Reason: wire.ReasonWarm, Epoch: request.Epoch, Digest: request.Base.Digest}
		(<-corruptions)(&answer)
		body, _ := wire.JSON.Marshal(&answer)
		_ = msg.Respond(body)
	})
	for expected, corruptAnswer := range map[string]func(*wire.Answer){
		"history digest mismatch":  func(answer *wire.Answer) { answer.Digest = wire.Digest(1).String() },
		"is for 1 bytes":           func(answer *wire.Answer) { answer.Edits = []wire.Edit{{Size: 1}} },
		"outside a history":        func(answer *wire.Answer) { answer.Edits = []wire.Edit{{Index: len(prunedMessages)}} },
		"out of order":             func(answer *wire.Answer) { answer.Edits = []wire.Edit{validEdit, validEdit} },
		"no matching cached edits": func(answer *wire.Answer) { answer.IsIncremental, answer.Epoch = true, answer.Epoch+1 },
	} {
		corruptions <- corruptAnswer
		view := gateway.mustProject(client.ReasonDegraded)
		if !strings.Contains(view.Degraded.Error(), expected) {
			t.Errorf("Degraded = %v, expected it to contain %q", view.Degraded, expected)
		}
		assertMessages(t, view, prunedMessages)
	}
}
