package verifier

import (
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/fakeprovider"
)

// step is a request with resultCount tool results. The mock proxy replaces the first result with edit, and reports
// reason.
type step struct {
	agentID     string
	resultCount int
	edit        string
	reason      string
}

// buildHistory returns a request body with a thinking block before each call. The signatures are "signed-a", "signed-b"
// and so on.
func buildHistory(model string, resultCount int) string {
	body := `{"model":"` + model + `","tools":[{"name":"read"}],"messages":[{"role":"user","content":"hi"}`
	for id := range strings.SplitSeq("abcdef"[:resultCount], "") {
		body += `,{"role":"assistant","content":[{"type":"thinking","thinking":"` + ThinkingText + `","signature":"signed-` + id + `"},` +
			`{"type":"tool_use","id":"` + id + `","name":"read","input":{}}]}` +
			`,{"role":"user","content":[{"type":"tool_result","tool_use_id":"` + id + `","content":"output ` + id + `"}]}`
	}
	return body + "]}"
}

func verifySteps(t *testing.T, model string, steps ...step) Result {
	provider := &fakeprovider.Provider{Script: func(fakeprovider.Request) fakeprovider.Reply { return fakeprovider.Reply{Thinking: ThinkingText} }}
	proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body := string(check.Must(io.ReadAll(r.Body)))
		if edit := r.Header.Get("Edit"); edit != "" {
			body = strings.Replace(body, "output a", edit, 1)
		}
		r.Body = io.NopCloser(strings.NewReader(body))
		w.Header().Set("X-Secateur-Reason", r.Header.Get("Reason"))
		provider.ServeHTTP(w, r)
	}))
	t.Cleanup(proxy.Close)
	var capture []Request
	for _, step := range steps {
		capture = append(capture, Request{
			Path: "/v1/messages", Body: buildHistory(model, step.resultCount), Signature: "signed-" + "abcdef"[step.resultCount:step.resultCount+1],
			Headers: map[string]string{"edit": step.edit, "reason": step.reason, "thread-id": step.agentID},
		})
	}
	recorder := &Recorder{Provider: provider, ProxyURL: proxy.URL}
	recorder.Replay(capture, func(Request) {})
	return Verify(recorder.ListEntries())
}

func TestVerify_PrefixChangesOnlyInRound(t *testing.T) {
	firstStep, roundStep := step{"main", 1, "", "warm"}, step{"main", 2, "cut", "pruned"}
	const changeMessage = "messages.2.content.0 differs from request 1 (reason warm)"
	for name, testCase := range map[string]struct {
		steps          []step
		violations     []string
		keptEditsCount int
	}{
		"edit kept":                 {[]step{{"main", 3, "cut", "warm"}}, nil, 1},
		"edit lost":                 {[]step{{"main", 3, "", "warm"}}, []string{"request 2: " + changeMessage}, 0},
		"edit altered":              {[]step{{"main", 3, "gone", "warm"}}, []string{"request 2: " + changeMessage}, 0},
		"edit lost in an old retry": {[]step{{"main", 1, "", "warm"}}, []string{"request 2: " + changeMessage}, 0},
		"edit not inherited":        {[]step{{"sub", 3, "", "warm"}}, []string{"request 2: " + changeMessage}, 0},
		"a fork's own round":        {[]step{{"sub", 3, "gone", "pruned"}, {"main", 3, "cut", "warm"}}, nil, 1},
		"edit copied from a fork":   {[]step{{"sub", 3, "gone", "pruned"}, {"main", 3, "gone", "warm"}}, []string{"request 3: " + changeMessage}, 0},
	} {
		result := verifySteps(t, "claude-sonnet-4-6", append([]step{firstStep, roundStep}, testCase.steps...)...)
		check.Equal(t, name+": violations", result.Violations, testCase.violations)
		check.Equal(t, name+": kept edits count", result.KeptEditsCount, testCase.keptEditsCount)
	}
}

func TestReplay_ThinkingIsBoundToHistory(t *testing.T) {
	steps := []step{{resultCount: 0}, {resultCount: 1}, {resultCount: 2}}
	check.Equal(t, "violations without edits", verifySteps(t, "claude-opus-5-6", steps...).Violations, nil)
	violations := verifySteps(t, "claude-opus-5-6", append(steps, step{resultCount: 3, edit: "cut", reason: "pruned"})...).Violations
	check.Equal(t, "an edit causes one binding violation", len(violations) == 1 && strings.Contains(violations[0], "bound to a different conversation"), true)
}

func TestListProblems_ReportsUnmetExpectations(t *testing.T) {
	result := verifySteps(t, "claude-sonnet-4-6", step{resultCount: 1}, step{resultCount: 2})
	check.Equal(t, "problems", result.ListProblems(Expectation{RequiresSubAgentAndCompaction: true, RequiresDroppedThinking: true}),
		[]string{"round count = 0, expected at least 1", "dropped thinking count = 0, expected at least 1", "session has no resumed turn", "session has no sub-agent", "session has no compaction"})
}
