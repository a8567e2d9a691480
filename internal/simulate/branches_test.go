package simulate

import (
	"bytes"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/secateur/secateur/internal/agentlog"
	"github.com/secateur/secateur/internal/testkit/check"
)

// buildInterleavedLog returns a pi log in which branchCount branches start from one user message and add tool calls in
// round-robin order.
func buildInterleavedLog(branchCount, requestCount int) []byte {
	log := bytes.NewBufferString(`{"type":"message","id":"u","parentId":null,"message":{"role":"user","content":"Go."}}` + "\n")
	for i := range requestCount {
		parentID := "u"
		if i >= branchCount {
			parentID = fmt.Sprint("r", i-branchCount)
		}
		fmt.Fprintf(log, `{"type":"message","id":"a%d","parentId":%q,"message":{"role":"assistant","model":%q,"timestamp":%d,"usage":{"input":%d},"content":[{"type":"toolCall","id":"c%[1]d","name":"read","arguments":{}}]}}`+"\n",
			i, parentID, sonnetModel, 1_800_000_000_000+i*1000, 1000+i/branchCount*100)
		fmt.Fprintf(log, `{"type":"message","id":"r%d","parentId":"a%[1]d","message":{"role":"toolResult","toolCallId":"c%[1]d","toolName":"read","content":[{"type":"text","text":"%06[1]d%s"}]}}`+"\n",
			i, strings.Repeat("x", 282))
	}
	return log.Bytes()
}

func decodeAndReplay(t testing.TB, log []byte) Session {
	sessions, err := agentlog.Decode("log", bytes.NewReader(log))
	check.NoError(t, err)
	session, err := Replay(t.Context(), &sessions[0], &Options{})
	check.NoError(t, err)
	return session
}

func TestReplay_InterleavedBranchesKeepTheirCaches(t *testing.T) {
	for _, branchCount := range []int{2, 100} { // 100 exceeds the pool's branch limit
		actual := decodeAndReplay(t, buildInterleavedLog(branchCount, 300))
		check.Equal(t, "baseline write tokens", actual.Baseline.WriteTokens, int64(1000+(300-branchCount)*100))
		check.Equal(t, "payback write tokens", actual.Payback.WriteTokens, actual.Baseline.WriteTokens)
	}
}

func TestReplay_AllocationsScaleLinearly(t *testing.T) {
	countAllocations := func(branchCount, requestCount int) float64 {
		log := buildInterleavedLog(branchCount, requestCount)
		return testing.AllocsPerRun(1, func() { decodeAndReplay(t, log) })
	}
	if requestRatio, branchRatio := countAllocations(2, 600)/countAllocations(2, 60), countAllocations(80, 800)/countAllocations(8, 80); requestRatio > 13 || branchRatio > 16 {
		t.Errorf("allocation ratio = %.1f for 10x requests and %.1f for 10x branches, expected at most 13 and 16", requestRatio, branchRatio)
	}
}

func BenchmarkBranches(b *testing.B) {
	for _, size := range [][2]int{{2, 200}, {2, 2000}, {2, 20_000}, {20, 200}, {200, 2000}, {2000, 20_000}} {
		b.Run(fmt.Sprintf("%d branches, %d requests", size[0], size[1]), func(b *testing.B) {
			log := buildInterleavedLog(size[0], size[1])
			b.ReportAllocs()
			for b.Loop() {
				decodeAndReplay(b, log)
			}
		})
	}
}

func TestRun_ResumedSessionCountsOnlyNewRequests(t *testing.T) {
	dir := t.TempDir()
	resumedPath := writeFile(t, filepath.Join(dir, "a-resumed.jsonl"), buildInterleavedLog(1, 12))
	writeFile(t, filepath.Join(dir, "b-parent.jsonl"), buildInterleavedLog(1, 10))
	writeFile(t, filepath.Join(dir, "c-copy.jsonl"), buildInterleavedLog(1, 10))
	actual, expected := mustRun(t, Options{}, dir), mustRun(t, Options{}, resumedPath)
	check.Equal(t, "request counts", []int{actual.Sessions[0].RequestCount, actual.Sessions[1].RequestCount, actual.Sessions[2].RequestCount}, []int{2, 10, 0})
	checkNear(t, "cost", actual.Total.Baseline.Cost, expected.Total.Baseline.Cost, 1e-9)
	checkNear(t, "recorded cost", actual.Total.RecordedUsage.Cost, expected.Total.RecordedUsage.Cost, 1e-9)
	checkNote(t, actual.Sessions[0], "10 of its 12 requests repeat those of "+filepath.Join(dir, "b-parent.jsonl"))

	writeFile(t, filepath.Join(dir, "d-later-run.jsonl"), bytes.ReplaceAll(buildInterleavedLog(1, 10), []byte(":18000"), []byte(":18001")))
	check.Equal(t, "request count with another run of the same task", mustRun(t, Options{}, dir).Total.RequestCount, 22)
}
