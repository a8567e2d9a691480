package report

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/secateur/secateur/internal/simulate"
)

const (
	toolNameWithMarkup = "<script>"
	markupModel        = `"><img src=x>`
)

// simulateSampleLog simulates a log with two pauses and a compaction. The tool, model and session names contain HTML
// markup.
func simulateSampleLog(t *testing.T) *simulate.Result {
	t.Helper()
	var log bytes.Buffer
	log.WriteString(`{"type":"session","version":1}` + "\n" + `{"type":"message","message":{"role":"user","content":"Go."}}` + "\n")
	timestampMs, promptTokens := int64(1_800_000_000_000), 12_000
	for i := range 120 {
		timestampMs, promptTokens = timestampMs+20_000, promptTokens+2000
		switch i {
		case 55, 100:
			timestampMs += 40 * 60_000
		case 70:
			promptTokens = 15_000
			log.WriteString(`{"type":"compaction","summary":"So far."}` + "\n" + `{"type":"message","message":{"role":"user","content":"On."}}` + "\n")
		}
		fmt.Fprintf(&log, `{"type":"message","message":{"role":"assistant","model":%q,"timestamp":%d,"usage":{"input":%d},"content":[{"type":"toolCall","id":"c%d","name":%q,"arguments":{}}]}}`+"\n",
			markupModel, timestampMs, promptTokens, i, toolNameWithMarkup)
		fmt.Fprintf(&log, `{"type":"message","message":{"role":"toolResult","toolCallId":"c%d","toolName":%q,"content":[{"type":"text","text":"%s"}]}}`+"\n",
			i, toolNameWithMarkup, strings.Repeat("private ", 725))
	}
	path := filepath.Join(t.TempDir(), "log.jsonl")
	if err := os.WriteFile(path, log.Bytes(), 0o644); err != nil {
		t.Fatal(err)
	}
	result, err := simulate.Run(t.Context(), []string{path}, simulate.Options{IncludePoints: true})
	if err != nil || len(result.Sessions) != 1 {
		t.Fatalf("simulate.Run() error = %v, result = %+v, expected one session", err, result)
	}
	result.Sessions[0].Name, result.Errors = "<b>\x1b[2J\xff.jsonl", []string{"<iframe>: the file is empty"}
	return result
}

func renderReport(t *testing.T, writeReport func(io.Writer, *simulate.Result) error, result *simulate.Result) string {
	t.Helper()
	var output strings.Builder
	if err := writeReport(&output, result); err != nil {
		t.Fatal(err)
	}
	return output.String()
}

func TestSimulationReports_OmitContentAndEscapeControlCharacters(t *testing.T) {
	result := simulateSampleLog(t)
	for name, writeReport := range map[string]func(io.Writer, *simulate.Result) error{"text": WriteSimulationText, "JSON": WriteSimulationJSON, "HTML": WriteSimulationHTML} {
		if output := renderReport(t, writeReport, result); strings.Contains(output, "private") || strings.Contains(output, "\x1b") || !strings.Contains(output, `\u001b[2J`) {
			t.Errorf("%s report: expected no message content and an escaped control character, got:\n%s", name, output)
		}
	}
}

func TestSimulationJSON_IncludesCostPerPolicy(t *testing.T) {
	type policyCosts struct {
		None     struct{ Cost float64 } `json:"none"`
		CacheTTL struct{ Cost float64 } `json:"cache-ttl"`
		Payback  struct{ Cost float64 } `json:"payback"`
	}
	var actual struct {
		Total    policyCosts
		Sessions []policyCosts
	}
	if err := json.Unmarshal([]byte(renderReport(t, WriteSimulationJSON, simulateSampleLog(t))), &actual); err != nil {
		t.Fatal(err)
	}
	total := actual.Total
	if len(actual.Sessions) != 1 || actual.Sessions[0] != total || total.Payback.Cost <= 0 || total.Payback.Cost >= total.CacheTTL.Cost || total.CacheTTL.Cost >= total.None.Cost {
		t.Errorf("decoded report = %+v, expected one session equal to the total, with costs 0 < payback < cache-ttl < none", actual)
	}
}

func TestSimulationText_AggregatesSmallSessions(t *testing.T) {
	result := &simulate.Result{DistributionByMode: map[string]simulate.SavingDistribution{"auto": {Median: 0.125, Over2PercentShare: 0.07, Over5PercentShare: 0.03}}, BestMode: "payback", Settings: []byte(`{"mode": "payback"}`)}
	for i := range maxSessionRows + 2 {
		session := simulate.Session{Name: filepath.Join("logs", fmt.Sprint("day", i)), Notes: []string{"no times"}}
		cost := float64(100 * (i + 1))
		session.Add(simulate.Totals{RequestCount: 5, Baseline: simulate.CostTotals{Cost: cost}, CacheTTL: simulate.CostTotals{Cost: cost * 1.1, NetCost: cost * 1.2},
			Payback: simulate.CostTotals{Cost: cost / 4, NetCost: cost / 2}, Auto: simulate.CostTotals{Cost: cost * 0.6, NetCost: cost * 0.7, MissCount: 2},
			ServerClearing: simulate.ServerClearingTotals{RequestCount: 5, Sticky: simulate.CostTotals{NetCost: cost * 0.9, RoundCount: 1}, Sliding: simulate.CostTotals{NetCost: cost * 3}},
		})
		result.Sessions = append(result.Sessions, session)
		result.Total.Add(session.Totals)
	}
	output := strings.Join(strings.Fields(renderReport(t, WriteSimulationText, result)), " ")
	for _, expected := range []string{
		">5% costlier auto 30.0% 40.0% $17,710.00 44 12.5% 7.0% 3.0% payback 50.0%",
		"session 5 $2,200.00 30.0% 40.0% 50.0% 75.0% -20.0% -10.0% day21 ",
		"day2 10 $300.00 30.0% 40.0% 50.0% 75.0% -20.0% -10.0% 2 smaller sessions 110 $25,300.00",
		"day21 and 21 others: no times",
		"payback would have saved $12,650.00 of $25,300.00 (50.0%) net; gross, 75.0%.",
		"saved 10.0% net if Anthropic persists a clearing, and cost 200.0% more if",
		`{"mode": "payback"}`,
	} {
		if !strings.Contains(output, expected) {
			t.Errorf("text report does not contain %q: %s", expected, output)
		}
	}
}
