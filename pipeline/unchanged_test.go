package pipeline_test

import (
	"bytes"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/secateur/secateur/internal/descriptor"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/wire"
)

const unchangedNotice = "File unchanged since last read. Refer to the earlier result."

// appendFileCall appends a call with a file_path argument and its result, and returns the result's index.
func (a *autoLoop) appendFileCall(tool, path, text string) int {
	id := fmt.Sprint("use", len(a.history))
	a.history = append(a.history,
		fmt.Appendf(nil, `{"role":"assistant","content":[{"type":"tool_use","id":%q,"name":%q,"input":{"file_path":%q}}]}`, id, tool, path),
		buildToolResult(id, text))
	return len(a.history) - 1
}

// isResultVisible reports whether the model receives the Read result at resultIndex unedited and not cleared by the
// server.
func (a *autoLoop) isResultVisible(resultIndex int) bool {
	serverClearing := a.answer.Branch.ServerClearing
	return bytes.Equal(a.view[resultIndex], a.history[resultIndex]) && (serverClearing == nil || serverClearing.Through < resultIndex)
}

func TestUnchangedNotice_RestoresFileUnlessStubOffersRecall(t *testing.T) {
	for _, model := range []string{unboundModel, boundModel} {
		for _, tools := range [][]string{nil, {descriptor.RecallTool}} {
			agent := newAutoLoop(t, model)
			agent.request.Tools = tools
			otherFileIndex, fileIndex := agent.appendFileCall("Read", "b.go", buildLongText("beta")), agent.appendFileCall("Read", "a.go", buildLongText("alpha"))
			if !agent.runUntilRound() || agent.isResultVisible(fileIndex) {
				t.Fatalf("%s: no round removed the file", model)
			}
			agent.appendFileCall("Read", "a.go", unchangedNotice)
			for range 2 {
				agent.sendRequest(time.Second)
				offersRecall := bytes.Contains(agent.view[fileIndex], []byte(`recall(\"`))
				check.Equal(t, "offers recall", offersRecall, tools != nil && model == unboundModel)
				check.Equal(t, "visibility of the file and the other file", [2]bool{agent.isResultVisible(fileIndex), agent.isResultVisible(otherFileIndex)}, [2]bool{!offersRecall, false})
			}
		}
	}
}

func TestUnchangedNotice_MatchesFileAmongEqualShortenedPaths(t *testing.T) {
	const dir = "/Users/someone/Library/Mobile Documents/com~apple~CloudDocs/project/"
	for _, model := range []string{unboundModel, boundModel} {
		for noticePath, isExactMatch := range map[string]bool{"a.go": true, "./a.go": false} {
			agent := newAutoLoop(t, model)
			otherFileIndex, fileIndex := agent.appendFileCall("Read", dir+"b.go", buildLongText("beta")), agent.appendFileCall("Read", dir+"a.go", buildLongText("alpha"))
			agent.appendFileCall("Read", dir+"c.go", buildLongText("gamma"))
			agent.runUntilRound()
			agent.appendFileCall("Read", dir+noticePath, unchangedNotice)
			agent.sendRequest(time.Second)
			check.Equal(t, "visibility of the file and the other file", [2]bool{agent.isResultVisible(fileIndex), agent.isResultVisible(otherFileIndex)}, [2]bool{true, !isExactMatch})
		}
	}
}

func TestUnchangedNotice_RestoresServerClearedFileWithModeOff(t *testing.T) {
	agent := newAutoLoop(t, boundModel)
	fileIndex := agent.appendFileCall("Read", "a.go", buildLongText("alpha"))
	agent.runUntilRound()
	agent.engine.Defaults.Mode = "off"
	agent.appendFileCall("Read", "a.go", unchangedNotice)
	agent.sendRequest(time.Second)
	check.Equal(t, "file is visible", agent.isResultVisible(fileIndex), true)
}

func TestUnchangedNotice_RoundKeepsReferencedFile(t *testing.T) {
	for _, model := range []string{unboundModel, boundModel} {
		agent := newAutoLoop(t, model)
		agent.appendReads(10, 8000)
		fileIndex := agent.appendFileCall("Read", "a.go", buildLongText("alpha"))
		agent.appendReads(20, 8000)
		noticeIndex := agent.appendFileCall("Read", "a.go", unchangedNotice)
		for range 2 {
			if !agent.runUntilRound() || agent.isResultVisible(noticeIndex) && !agent.isResultVisible(fileIndex) {
				t.Fatalf("%s: reason = %s, file is visible = %t; expected a round that keeps the file while its notice is visible", model, agent.answer.Reason, agent.isResultVisible(fileIndex))
			}
		}
	}
}

func TestRecalledResult_IsProtectedTwiceAsLong(t *testing.T) {
	const keepCount = 3
	agent := newAutoLoop(t, unboundModel)
	agent.runUntilRound()
	earlierIndex, recalledIndex := agent.appendFileCall("Read", "a.go", strings.Repeat(buildLongText("alpha"), 8)), agent.appendFileCall(descriptor.RecallTool, "", buildLongText("beta"))
	for i := range 2*keepCount - 1 {
		agent.appendFileCall("Read", fmt.Sprint(i, ".go"), strings.Repeat(buildLongText("gamma"), 4))
	}
	check.Equal(t, "reason", agent.sendRequest(2*time.Hour), wire.ReasonPruned)
	check.Equal(t, "visibility of the earlier and the recalled result", [2]bool{agent.isResultVisible(earlierIndex), agent.isResultVisible(recalledIndex)}, [2]bool{false, true})
	agent.runUntilRound()
	check.Equal(t, "recalled result is visible after the next round", agent.isResultVisible(recalledIndex), false)

	agent = newAutoLoop(t, boundModel)
	agent.request.Tools = []string{descriptor.RecallTool}
	agent.runUntilRound()
	check.Equal(t, "excluded tools", agent.answer.Branch.ServerClearing.ExcludeTools, agent.request.Tools)
}
