package simulate

import (
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/zeebo/xxh3"

	"github.com/secateur/secateur/internal/agentlog"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/wire"
)

const (
	largeReadArguments = `{"path":"large"}`
	prunedName         = "reconcileLedgerRows"
	prunedLine         = "if len(rows) == 0 { return nil }"
)

// buildPrunedSession builds a session in format. Only the first tool result contains prunedName and prunedLine, and the
// round after a pause prunes that result. The model then makes one tool call per element of arguments.
func buildPrunedSession(format wire.Format, firstMessage string, arguments ...string) *sessionBuilder {
	builder := newSessionBuilder(30_000)
	builder.Format, builder.Requests[0].NewMessages[0] = string(format), fmt.Appendf(nil, `{"role":"user","content":[{"type":"text","text":%q}],"parts":[{"text":%[1]q}]}`, firstMessage)
	addToolCall := func(delay time.Duration, input, text string) {
		id, templates := fmt.Sprint("c", len(builder.Requests)), recallTemplatesByFormat[format]
		call := strings.NewReplacer(`{"id":"`+id+`"}`, input, `"{\"id\":\"`+id+`\"}"`, fmt.Sprintf("%q", input)).Replace(fmt.Sprintf(templates[0], id, "read", ""))
		builder.promptTokens += len(text) * 10 / 29
		builder.addRequest(delay, call, fmt.Sprintf(templates[1], id, "read", fmt.Sprintf("%q", text)))
	}
	filler := strings.Repeat("x ", 7250)
	addToolCall(time.Second, "{}", filler+"\n"+prunedName+"\n   12\t  "+prunedLine+"\n"+filler)
	for i := range 4 {
		addToolCall(time.Duration(i/3)*time.Hour, "{}", "ok")
	}
	for _, input := range arguments {
		if input == largeReadArguments {
			addToolCall(time.Second, input, filler+filler)
		} else {
			addToolCall(time.Second, input, "ok")
		}
	}
	return builder
}

func TestMisses_CountedInEveryFormat(t *testing.T) {
	nameArguments, editArguments := `{"pattern":"`+prunedName+`"}`, `{"old_string":"`+prunedLine+`"}`
	for format := range recallTemplatesByFormat {
		for caseName, test := range map[string]struct {
			firstMessage string
			arguments    []string
			missCount    int
		}{
			"name":                        {"Go.", []string{nameArguments}, 1},
			"edited line":                 {"Go.", []string{editArguments}, 1},
			"patched line":                {"Go.", []string{`{"patch":"*** Begin Patch\n-` + prunedLine + `"}`}, 1},
			"content already recalled":    {"Go.", []string{nameArguments, editArguments}, 1},
			"name also in a user message": {"See " + prunedName, []string{nameArguments}, 0},
			"inserted line":               {"Go.", []string{`{"new_string":"` + prunedLine + `"}`}, 0},
			"name in no result":           {"Go.", []string{`{"pattern":"somethingElseEntirely"}`}, 0},
		} {
			actual := buildPrunedSession(format, test.firstMessage, test.arguments...).replay(t, Options{KeepLastAssistants: new(3)})
			if costTotals := actual.Payback; costTotals.RoundCount != 1 || costTotals.MissCount != test.missCount || (costTotals.NetCost > costTotals.Cost) != (test.missCount > 0) || actual.Baseline.MissCount != 0 {
				t.Errorf("%s, %s: Payback = %+v, expected 1 round and %d misses", format, caseName, costTotals, test.missCount)
			}
		}
	}
}

func TestMisses_ChargeOneRequestAndRecalledContent(t *testing.T) {
	actual := buildPrunedSession(wire.FormatAnthropic, "Go.", `{"pattern":"`+prunedName+`"}`).replay(t, Options{KeepLastAssistants: new(3)})
	// The 30k prompt is read once more. The result's 10k tokens and the call's 100 tokens are written, and then read by
	// the last request.
	checkNear(t, "miss cost", actual.Payback.NetCost-actual.Payback.Cost, (500+30_000*0.1+10_100*(1.25+0.1))*dollarsPerToken, 0.01)
}

func TestMisses_OldRecalledResultIsPrunedAgain(t *testing.T) {
	arguments := slices.Concat([]string{`{"pattern":"` + prunedName + `"}`, largeReadArguments}, slices.Repeat([]string{"{}"}, 30), []string{`{"old_string":"` + prunedLine + `"}`})
	builder := buildPrunedSession(wire.FormatAnthropic, "Go.", arguments...)
	// Two rounds are needed, because a recently recalled result is not pruned by the next round.
	for i := range builder.Requests {
		builder.Requests[i].StartedAtMs += int64(i/15) * time.Hour.Milliseconds()
	}
	check.Equal(t, "miss count", builder.replay(t, Options{KeepLastAssistants: new(3)}).Payback.MissCount, 2)
}

func TestDependencies_IncludeLastReplyAndIgnoreOtherBranches(t *testing.T) {
	builder := buildPrunedSession(wire.FormatOpenClaw, "Go.")
	replyWithName := `{"role":"assistant","content":[{"type":"text","text":"` + prunedName + `"}]}`
	builder.addRequest(time.Second, replyWithName, `{"role":"user","content":"No."}`)
	builder.messageCount -= 2
	builder.addRequest(time.Second, `{"role":"user","content":"Again."}`).Reply = [][]byte{[]byte(replyWithName)}
	prepared, err := newPreparedSession(&builder.Session, nil, &Options{})
	check.NoError(t, err)
	check.Equal(t, "dependency count", len(prepared.calls[len(prepared.calls)-1].dependencies), 1)
}

func TestReplay_UnrecognizedMessageFormatIsRejected(t *testing.T) {
	for _, log := range []string{
		`{"type":"user","message":{"body":"Go."}}` + "\n" + `{"type":"assistant","message":{"body":"Done."}}`,
		`[{"role":"user","content":"Go."},{"role":"assistant","content":"Yes."},{"role":"user","content":[{"type":"tool-result","value":"x"}]}]`,
	} {
		sessions, err := agentlog.Decode("log", strings.NewReader(log))
		check.NoError(t, err)
		if _, err := Replay(t.Context(), &sessions[0], &Options{}); err == nil || !strings.Contains(err.Error(), "may be another agent's") {
			t.Errorf("Replay(%s) error = %v, expected an unrecognized format error", log, err)
		}
	}
}

var gutterPattern = regexp.MustCompile(`^(?: *\d+[→\t]|(?:[^\x00- ]+[:-])?\d+[:-]|[+-])`)

func checkGutter(t *testing.T, line string) {
	if actual, expected := measureGutter([]byte(line)), len(gutterPattern.FindString(line)); actual != expected {
		t.Fatalf("measureGutter(%q) = %d, expected %d", line, actual, expected)
	}
}

func TestMeasureGutter_MatchesRegexp(t *testing.T) {
	random, fragments := rand.New(rand.NewPCG(1, 2)), []string{" ", "1", "23", ":", "-", "+", "a", "→", "\t"}
	for range 20_000 {
		line := ""
		for range random.IntN(8) {
			line += fragments[random.IntN(len(fragments))]
		}
		checkGutter(t, line)
	}
}

func TestScanNames_FindsFileNamesAndLongIdentifiers(t *testing.T) {
	var actual, expected []rareToken
	scanNames([]byte("see src/my-module.go, main.go; parseHeaderLine(snake_case_name) x-9fa31bc0d2e1 ordinarywords shortName archive.targz"), func(token rareToken) { actual = append(actual, token) })
	for _, name := range []string{"my-module.go", "parseHeaderLine", "snake_case_name", "9fa31bc0d2e1"} {
		expected = append(expected, rareToken(xxh3.HashString(name)))
	}
	check.Equal(t, "names", actual, expected)
}

func FuzzRareTokens(f *testing.F) {
	f.Add("a.go:12: parseHeaderLine in my-module.go")
	f.Add(`{"role":"assistant","content":[{"type":"tool_use","input":{"old_string":"x","p":"{\"a\":\"@@\\n-b\"}"}}]}`)
	f.Fuzz(func(t *testing.T, text string) {
		checkGutter(t, text)
		scanNames([]byte(text), func(rareToken) {})
		if parsedMessage, err := newMessageParser(wire.FormatAnthropic).parseMessage([]byte(text)); err == nil {
			parsedMessage.scanNonResultTokens(func(rareToken) {})
			parsedMessage.scanUsedTokens(func(rareToken) {})
		}
	})
}
