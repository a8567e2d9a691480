package pipeline_test

import (
	"errors"
	"testing"

	"github.com/vmihailenco/msgpack/v5"

	"github.com/secateur/secateur/internal/codec"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/pipeline"
)

// mutateEncoded returns the msgpack data with mutateValue applied to the value at path, a sequence of map keys and
// array indexes.
func mutateEncoded(data []byte, mutateValue func(any) any, path ...any) []byte {
	var root any
	if err := msgpack.Unmarshal(data, &root); err != nil {
		panic(err)
	}
	var mutateNode func(node any, path []any) any
	mutateNode = func(node any, path []any) any {
		if len(path) == 0 {
			return mutateValue(node)
		}
		if key, isKey := path[0].(string); isKey {
			node.(map[string]any)[key] = mutateNode(node.(map[string]any)[key], path[1:])
		} else {
			node.([]any)[path[0].(int)] = mutateNode(node.([]any)[path[0].(int)], path[1:])
		}
		return node
	}
	return check.Must(msgpack.Marshal(mutateNode(root, path)))
}

func TestDecode_UnknownDataReturnsErrNewerFormat(t *testing.T) {
	session := newTestSession(t, buildSingleReadHistory()...)
	session.assertAnswer(session.sendAfterCacheExpiry(), wire.ReasonPruned, 2)
	const unknownValue = 99
	setUnknown, appendUnknown := func(any) any { return unknownValue }, func(row any) any { return append(row.([]any), unknownValue) }
	type dataMutation struct {
		recordIndex int // -1 for the snapshot
		mutateValue func(any) any
		path        []any
	}
	loadMutatedState := func(mutation dataMutation) error {
		state := new(pipeline.State)
		if mutation.recordIndex < 0 {
			return state.UnmarshalBinary(mutateEncoded(session.encodeSnapshot(session.state), mutation.mutateValue, mutation.path...))
		}
		for i, data := range session.records {
			if i == mutation.recordIndex {
				data = mutateEncoded(data, mutation.mutateValue, mutation.path...)
			}
			var record pipeline.Record
			if err := record.UnmarshalBinary(data); err != nil {
				return err
			}
			if err := state.Apply(&record); err != nil {
				return err
			}
		}
		return nil
	}
	for _, recordIndex := range []int{-1, 0, 2} {
		check.NoError(t, loadMutatedState(dataMutation{recordIndex, func(value any) any { return value }, nil}))
	}
	for name, mutation := range map[string]dataMutation{
		"a record's field":      {0, setUnknown, []any{"later"}},
		"a setting":             {0, setUnknown, []any{"config", "later"}},
		"a decision's field":    {0, setUnknown, []any{"decision", "later"}},
		"a message's field":     {0, appendUnknown, []any{"history", 2, 0}},
		"a role":                {0, setUnknown, []any{"history", 2, 0, 5}},
		"a shape":               {0, setUnknown, []any{"history", 2, 2, 6, 0, 3}},
		"a form":                {0, setUnknown, []any{"history", 2, 2, 6, 0, 8, 0, 0}},
		"an action":             {2, setUnknown, []any{"round", 2, 0, 1, 0}},
		"a replacement's field": {2, appendUnknown, []any{"round", 2, 0, 1}},
		"a snapshot's field":    {-1, setUnknown, []any{"later"}},
		"a snapshot's shape":    {-1, setUnknown, []any{"slots", 0, 3}},
		"a snapshot's call":     {-1, appendUnknown, []any{"calls", 0}},
		"a snapshot's message":  {-1, setUnknown, []any{"messages", 0}},
	} {
		if err := loadMutatedState(mutation); !errors.Is(err, codec.ErrNewerFormat) {
			t.Errorf("%s: error = %v, expected ErrNewerFormat", name, err)
		}
	}
}

func TestCompaction_ExcludesEarlierHistory(t *testing.T) {
	compactedMessages := append([][]byte{[]byte(`{"role":"assistant","content":[{"type":"compaction","content":"A summary."}]}`), buildUserMessage("on")}, buildProtectedTail()...)
	session := newTestSession(t, append(buildSingleReadHistory(), compactedMessages...)...)
	answer := session.sendAfterCacheExpiry()
	session.assertAnswer(answer, wire.ReasonBelowRatio)
	session.reloadState()
	check.Equal(t, "size after a restart", session.sendHistory().CharsAfter, answer.CharsAfter)

	session.history = append(append(session.history, buildToolCall("b"), buildToolResult("b", buildLongText("beta"))), buildProtectedTail()...)
	session.assertAnswer(session.sendHistory(), wire.ReasonPruned, 12)
	session.history = buildSingleReadHistory()
	session.assertAnswer(session.sendAfterCacheExpiry(), wire.ReasonPruned, 2)
	session.checkReplay()
}

func TestUsage_DuplicateIsCountedOnce(t *testing.T) {
	session := newTestSession(t, buildSingleReadHistory()...)
	session.requestTemplate.ID = "r1"
	session.sendHistory()
	var countedTokens int64
	for _, usage := range []*wire.Usage{nil, {PromptTokens: 7}, {PromptTokens: 7}} {
		step, err := session.engine.DecideOutcome(session.state, &wire.Outcome{ID: "r1", Success: new(true), Usage: usage}, session.nowMs)
		if session.commitStep(step, err); step.Usage != nil {
			countedTokens += step.Usage.PromptTokens
		}
		session.reloadState()
	}
	check.Equal(t, "counted tokens", countedTokens, 7)
}
