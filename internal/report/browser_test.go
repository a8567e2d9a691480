package report

import (
	"cmp"
	"context"
	"encoding/json"
	"html"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/textfmt"
)

// probePage inspects the report from a parent frame, because the report's content security policy blocks scripts.
const probePage = `<iframe src="/page" width="1100" height="2000" onload="
	const page = this.contentDocument, count = selector => page.querySelectorAll(selector).length;
	document.querySelector('pre').textContent = JSON.stringify({
		text: page.body.innerText,
		injectedElementCount: count('script, img, iframe, b, link, [src]'),
		fetchCount: this.contentWindow.performance.getEntriesByType('resource').length,
		hasOverflow: page.documentElement.scrollWidth > page.documentElement.clientWidth,
		lineCount: [...page.querySelectorAll('polyline')].filter(line => line.getBBox().width > 800 && line.getBBox().height > 20).length,
		colourCount: new Set([...page.querySelectorAll('polyline')].map(line => this.contentWindow.getComputedStyle(line).stroke)).size,
		pauseCount: count('.pause'), compactionCount: count('.compaction'), roundCount: count('.round'),
	})"></iframe><pre></pre>`

func dumpDOM(t *testing.T, url string) string {
	t.Helper()
	browserPath, err := exec.LookPath(cmp.Or(os.Getenv("SECATEUR_TEST_BROWSER"), "chromium"))
	if err != nil {
		testenv.SkipMissing(t, err)
	}
	// t.TempDir is not used: the browser's child processes can write to the profile during removal, which would fail
	// the test.
	profileDir, err := os.MkdirTemp("", "secateur-browser-")
	if err != nil {
		t.Fatal(err)
	}
	defer os.RemoveAll(profileDir)
	args := []string{
		"--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
		"--disable-component-update", "--disable-sync", "--user-data-dir=" + profileDir, "--dump-dom",
	}
	if os.Geteuid() == 0 {
		args = append(args, "--no-sandbox")
	}
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	var stderr strings.Builder
	command := exec.CommandContext(ctx, browserPath, append(args, url)...)
	command.Stderr, command.WaitDelay = &stderr, 10*time.Second
	dom, err := command.Output()
	if err != nil {
		t.Fatalf("run browser: %v\n%s", err, &stderr)
	}
	return string(dom)
}

func TestSimulationHTML_RendersInBrowser(t *testing.T) {
	result := simulateSampleLog(t)
	pageByPath := map[string]string{"/": probePage, "/page": renderReport(t, WriteSimulationHTML, result)}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "text/html")
		_, _ = w.Write([]byte(pageByPath[r.URL.Path]))
	}))
	defer server.Close()

	type elementCounts struct{ InjectedElementCount, FetchCount, LineCount, ColourCount, PauseCount, CompactionCount, RoundCount int }
	var actual struct {
		elementCounts
		Text        string
		HasOverflow bool
	}
	dom := dumpDOM(t, server.URL)
	match := regexp.MustCompile(`<pre>(.+)</pre>`).FindStringSubmatch(dom)
	if match == nil || json.Unmarshal([]byte(html.UnescapeString(match[1])), &actual) != nil {
		t.Fatalf("probe result is missing or not valid JSON in DOM:\n%s", dom)
	}
	expected := elementCounts{LineCount: 4, ColourCount: 4, PauseCount: 2, CompactionCount: 1, RoundCount: result.Total.CacheTTL.RoundCount + result.Total.Payback.RoundCount + result.Total.Auto.RoundCount}
	if actual.elementCounts != expected || actual.HasOverflow || expected.RoundCount < 3 {
		t.Errorf("element counts = %+v, overflow = %v, expected %+v with at least 3 rounds and no overflow", actual.elementCounts, actual.HasOverflow, expected)
	}
	for _, text := range []string{toolNameWithMarkup, markupModel, "<b>", "<iframe>", textfmt.FormatMoney(result.Total.Payback.Cost), `"mode": "` + result.BestMode} {
		if !strings.Contains(actual.Text, text) {
			t.Errorf("page text does not contain %s:\n%s", text, actual.Text)
		}
	}
}
