package dashboard

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/secateur/secateur/internal/testkit/browser"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/wire"
)

var screenshotDir = flag.String("screenshots", "", "run more sessions, and save a screenshot of each page in this `directory`")

var tabPaths = []string{"", "sessions", "experiment", "health"}

// pageViewer is a browser tab that checks the invariants of every page: no page errors, and no requests outside
// baseURL.
type pageViewer struct {
	*browser.Tab
	t       *testing.T
	baseURL string
}

func newPageViewer(t *testing.T, baseURL string) *pageViewer {
	viewer := &pageViewer{browser.Start(t), t, baseURL}
	viewer.SetViewport(1180, 700, "light")
	t.Cleanup(func() {
		check.Equal(t, "page errors", viewer.PageErrors, nil)
		for _, address := range viewer.RequestedURLs {
			if !strings.HasPrefix(address, baseURL) && address != "data:," {
				t.Errorf("page requested the external URL %s", address)
			}
		}
	})
	return viewer
}

// checkPage checks the open page in a narrow, a dark and a wide viewport for injected elements, overflow and the color
// scheme. It then checks that the page contains expectedTexts.
func (v *pageViewer) checkPage(name string, expectedTexts ...string) {
	v.t.Helper()
	for _, viewport := range []struct {
		name, scheme string
		width        int
	}{{"narrow", "light", 360}, {"dark", "dark", 1180}, {"wide", "light", 1180}} {
		v.SetViewport(viewport.width, 700, viewport.scheme)
		layout := v.Eval(`({
			foreign: document.querySelectorAll("body script, body img, iframe").length,
			overflows: [document.documentElement, ...document.querySelectorAll(".wide")].filter(e => e.scrollWidth > e.clientWidth + 1).length,
			dark: parseInt(getComputedStyle(document.body).backgroundColor.slice(4)) < 128})`)
		check.Equal(v.t, name+" "+viewport.name, layout.Raw, fmt.Sprintf(`{"foreign":0,"overflows":0,"dark":%v}`, viewport.scheme == "dark"))
		if *screenshotDir != "" {
			check.NoError(v.t, os.WriteFile(filepath.Join(*screenshotDir, name+"-"+viewport.name+".png"), v.CaptureScreenshot(2200), 0o600))
		}
	}
	assertContains(v.t, name, v.ReadText(), expectedTexts...)
}

func (v *pageViewer) waitForText(text string) {
	v.t.Helper()
	testenv.WaitUntil(v.t, "the page shows "+text, func() bool { return strings.Contains(v.ReadText(), text) })
}

// populateLedger runs two weeks of sessions for three tenants: two under a holdout, and one observed.
func (f *fixture) populateLedger() {
	sessionCount, callCount, random := 6, 12, rand.New(rand.NewPCG(1, 2))
	if *screenshotDir != "" {
		sessionCount, callCount = 70, 24
	}
	holdoutGateway, observingGateway := f.startGateway(wire.Config{Holdout: new(0.25)}), f.startGateway(wire.Config{Observe: new(true)})
	for sessionIndex := range sessionCount {
		scenario := scenario{
			tenant: []string{"checkout", "search"}[sessionIndex%2], model: []string{sonnetModel, "claude-opus-4-5"}[sessionIndex%3/2],
			id:       fmt.Sprintf("%08x-%04x-4000-8000-%012x", random.Uint32(), sessionIndex, random.Uint32()),
			startAge: time.Duration(5+random.IntN(13*24)) * time.Hour, calls: generateToolCalls(callCount/2+random.IntN(callCount), uint64(sessionIndex)),
		}
		if sessionIndex%6 == 5 {
			scenario.tenant = "mobile"
			observingGateway.runScenario(scenario)
		} else {
			holdoutGateway.runScenario(scenario)
		}
	}
	forkedCalls := generateToolCalls(26, 99)
	forkedCalls[1].path = "deploy/payments.yaml"
	forkedCalls[1].output += forkedCalls[1].output
	f.startGateway(wire.Config{}).runScenario(scenario{tenant: "checkout", id: "mend-the-build", model: sonnetModel, startAge: 4 * time.Hour, calls: forkedCalls, shouldFork: true})
	holdoutGateway.runScenario(scenario{tenant: "search", id: "short", model: sonnetModel, startAge: 5 * time.Hour, calls: generateToolCalls(1, 98)})
}

func TestPages_RenderWhenEmptyPopulatedAndPoolDown(t *testing.T) {
	t.Parallel()
	fixture := newFixture(t)
	viewer := newPageViewer(t, fixture.startDashboard(Options{ShowLevel: ShowContent, IsPrivate: true}))
	for i, text := range []string{"secateur run -- claude", "No requests yet", "holdout: 0.1", "No requests yet"} {
		viewer.Open(viewer.baseURL + tabPaths[i])
		viewer.checkPage("empty-"+pageByPath[tabPaths[i]].name, text)
	}
	viewer.Open(viewer.baseURL + buildSessionLink("none"))
	viewer.checkPage("empty-session", "No such session")

	fixture.populateLedger()
	for i, expectedTexts := range [][]string{
		{"Saved, estimated", "Observed sessions", "Would save, predicted", "mobile", sonnetModel},
		{"checkout/mend-the-build", "observed"},
		{"treated session", "repeated calls per 100 requests"},
		{"Workers, now\n1", "observed", "What to do:"},
	} {
		viewer.Open(viewer.baseURL + tabPaths[i])
		viewer.checkPage(pageByPath[tabPaths[i]].name, expectedTexts...)
	}
	viewer.Open(viewer.baseURL + "?tenant=mobile")
	viewer.checkPage("observed", "Would save, predicted")
	check.Equal(t, "observed tenant shows an actual saving", strings.Contains(viewer.ReadText(), "Saved, estimated"), false)
	viewer.ClickLink("mobile/")
	viewer.checkPage("observed-session", "with pruning, predicted")

	// Follows the links from the overview to a removed file, as a user would to learn why the agent forgot the file.
	viewer.Open(viewer.baseURL)
	if *screenshotDir != "" {
		check.NoError(t, os.WriteFile(filepath.Join(*screenshotDir, "dashboard.png"), viewer.CaptureScreenshot(850), 0o600))
	}
	viewer.ClickLink("mend-the-build")
	viewer.checkPage("session", "Round 1", "Its request was billed", "Branch 1", "The cache had expired")
	check.Equal(t, "visible chart line count", viewer.Eval(`[...document.querySelectorAll("polyline")].filter(l => l.getBBox().height > 20).length`).Int(), 2)
	viewer.ClickLink("deploy/payments.yaml")
	viewer.checkPage("result", "The model no longer sees all of this result", "Round 1", "replaced by a stub", "line of output 1 in session 99")
	resultURL := viewer.Eval("location.href").Str

	fixture.pool.Close()
	viewer.waitForText("The pool cannot be reached. This page is out of date")
	viewer.checkPage("stale", "deploy/payments.yaml")
	for _, path := range append([]string{buildSessionLink("checkout/mend-the-build"), strings.TrimPrefix(resultURL, viewer.baseURL)}, tabPaths...) {
		viewer.Open(viewer.baseURL + path)
		name, _, _ := strings.Cut(path, "?")
		viewer.checkPage("down-"+pageByPath[name].name, "The pool cannot be reached")
	}
}

func TestPages_EscapeMarkupAndPreserveFocusOnUpdate(t *testing.T) {
	t.Parallel()
	fixture := newFixture(t)
	gateway, calls := fixture.startGateway(wire.Config{}), generateToolCalls(9, 1)
	calls[0] = toolCall{scriptMarkup, scriptMarkup + "/path", strings.Repeat(scriptMarkup+"\n", 2000)}
	viewer := newPageViewer(t, fixture.startDashboard(Options{ShowLevel: ShowContent}))
	viewer.Open(viewer.baseURL)
	gateway.runScenario(scenario{tenant: scriptMarkup, id: scriptMarkup, model: scriptMarkup, startAge: 2 * time.Hour, calls: calls})
	viewer.waitForText("10 requests; set inputPrice")
	viewer.checkPage("markup-overview", scriptMarkup, "price unknown")
	viewer.ClickLink(scriptMarkup)
	viewer.checkPage("markup-tenant", "tenant "+scriptMarkup)
	viewer.ClickLink("%3Cscript")
	viewer.checkPage("markup-session", scriptMarkup+" "+scriptMarkup+"/path")
	viewer.ClickLink(scriptMarkup + "/path")
	viewer.checkPage("markup-result", scriptMarkup+"\n"+scriptMarkup)
	viewer.Open(viewer.baseURL + "health")
	viewer.checkPage("markup-health", "is used for "+scriptMarkup)

	viewer.SetViewport(1180, 200, "light")
	viewer.Open(viewer.baseURL + "sessions")
	focusByKeyboard := func(selector string) {
		for pressCount := 0; !viewer.Eval(`document.activeElement.matches("` + selector + `")`).Bool(); pressCount++ {
			if viewer.PressKey("Tab"); pressCount > 30 {
				t.Fatalf("Tab key does not focus %s", selector)
			}
		}
	}
	focusByKeyboard("input")
	viewer.TypeText("NEWC")
	focusByKeyboard("td a")
	const inputStateScript = `JSON.stringify([scrollY > 0, document.activeElement.innerText, document.querySelector("input").value])`
	expectedInputState, expectedScrollY := viewer.Eval(inputStateScript).Str, viewer.Eval("scrollY").Int()
	gateway.runScenario(scenario{tenant: "acme", id: "a-newcomer", model: sonnetModel})
	viewer.waitForText("a-newcomer")
	check.Equal(t, "focus and typed text after an update", viewer.Eval(inputStateScript).Str, expectedInputState)
	check.Equal(t, "scroll after an update", viewer.Eval("scrollY").Int(), expectedScrollY)
	viewer.Eval(`document.querySelector("input").focus()`)
	viewer.WaitForLoad(func() { viewer.PressKey("Enter") })
	assertContains(t, "search results", viewer.ReadText(), "1 session found", "acme/a-newcomer")
}
