// Package browser controls one Tab of headless Chromium through the DevTools protocol, over a pair of pipes.
package browser

import (
	"bufio"
	"cmp"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
)

const readTimeout = 2 * time.Minute

// Tab is a browser tab. It is not safe for concurrent use.
type Tab struct {
	// RequestedURLs lists every URL that a page has requested.
	RequestedURLs []string
	// PageErrors lists uncaught exceptions, JavaScript dialogs and violations of a page's security policy.
	PageErrors []string

	t           testing.TB
	commandPipe *os.File
	replyPipe   *os.File
	reader      *bufio.Reader
	sessionID   string
	lastCallID  int64
	loadCount   int
}

// Start launches the browser, or skips the test if none is installed. SECATEUR_TEST_BROWSER overrides the default
// executable, chromium.
func Start(t testing.TB) *Tab {
	t.Helper()
	browserPath := testenv.FindTool(t, cmp.Or(os.Getenv("SECATEUR_TEST_BROWSER"), "chromium"))
	// Chromium's child processes may still write to profileDir during its removal, which t.TempDir would report as a
	// test failure.
	profileDir := check.Must(os.MkdirTemp("", "secateur-browser-"))
	args := []string{
		"--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-component-update",
		"--disable-sync", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--hide-scrollbars",
		"--user-data-dir=" + profileDir, "--remote-debugging-pipe",
	}
	if os.Geteuid() == 0 {
		args = append(args, "--no-sandbox")
	}
	childCommandPipe, commandPipe, err := os.Pipe()
	check.NoError(t, err)
	replyPipe, childReplyPipe, err := os.Pipe()
	check.NoError(t, err)
	cmd := exec.Command(browserPath, args...)
	cmd.ExtraFiles = []*os.File{childCommandPipe, childReplyPipe}
	check.NoError(t, cmd.Start())
	childCommandPipe.Close()
	childReplyPipe.Close()
	t.Cleanup(func() {
		commandPipe.Close() // the browser exits when this pipe closes
		defer time.AfterFunc(10*time.Second, func() { _ = cmd.Process.Kill() }).Stop()
		_ = cmd.Wait()
		replyPipe.Close()
		os.RemoveAll(profileDir)
	})
	tab := &Tab{t: t, commandPipe: commandPipe, replyPipe: replyPipe, reader: bufio.NewReader(replyPipe)}
	targetID := tab.callMethod("Target.createTarget", `{"url":"about:blank"}`).Get("targetId").Raw
	tab.sessionID = tab.callMethod("Target.attachToTarget", `{"flatten":true,"targetId":`+targetID+`}`).Get("sessionId").Str
	for _, domain := range []string{"Page", "Network", "Runtime", "Log"} {
		tab.callMethod(domain+".enable", "{}")
	}
	tab.callMethod("Emulation.setFocusEmulationEnabled", `{"enabled":true}`)
	return tab
}

func quoteJSON(text string) string { return string(check.Must(json.Marshal(text))) }

// callMethod sends a DevTools command and reads messages until the reply with its id arrives. It fails the test on a
// protocol error or a JavaScript exception.
func (tab *Tab) callMethod(method, parameters string) gjson.Result {
	tab.t.Helper()
	tab.lastCallID++
	_, err := fmt.Fprintf(tab.commandPipe, `{"id":%d,"sessionId":%q,"method":%q,"params":%s}`+"\x00", tab.lastCallID, tab.sessionID, method, parameters)
	check.NoError(tab.t, err)
	for {
		if reply := tab.readMessage(); reply.Get("id").Int() == tab.lastCallID {
			if errorDetails := reply.Get("[error,result.exceptionDetails].0"); errorDetails.Exists() {
				tab.t.Fatalf("DevTools call %s with parameters %s failed: %s", method, parameters, errorDetails)
			}
			return reply.Get("result")
		}
	}
}

// readMessage reads one NUL-terminated DevTools message, and records page loads, requests and page errors.
func (tab *Tab) readMessage() gjson.Result {
	tab.t.Helper()
	check.NoError(tab.t, tab.replyPipe.SetReadDeadline(time.Now().Add(readTimeout)))
	rawMessage, err := tab.reader.ReadString(0)
	check.NoError(tab.t, err)
	message := gjson.Parse(rawMessage[:len(rawMessage)-1])
	switch eventName, params := message.Get("method").Str, message.Get("params"); {
	case eventName == "Page.loadEventFired":
		tab.loadCount++
	case eventName == "Network.requestWillBeSent":
		tab.RequestedURLs = append(tab.RequestedURLs, params.Get("request.url").Str)
	case eventName == "Runtime.exceptionThrown", eventName == "Page.javascriptDialogOpening", params.Get("entry.source").Str == "security":
		tab.PageErrors = append(tab.PageErrors, params.Raw)
	}
	return message
}

// WaitForLoad runs action, which must trigger a navigation, and blocks until the next page load event.
func (tab *Tab) WaitForLoad(action func()) {
	tab.t.Helper()
	initialLoadCount := tab.loadCount
	for action(); tab.loadCount == initialLoadCount; {
		tab.readMessage()
	}
}

// Open navigates to url and waits for the page to load.
func (tab *Tab) Open(url string) {
	tab.t.Helper()
	tab.WaitForLoad(func() { tab.callMethod("Page.navigate", `{"url":`+quoteJSON(url)+`}`) })
}

// Eval returns the value of a JavaScript expression. The page's security policy does not apply to it.
func (tab *Tab) Eval(expression string) gjson.Result {
	tab.t.Helper()
	return tab.callMethod("Runtime.evaluate", `{"returnByValue":true,"awaitPromise":true,"expression":`+quoteJSON(expression)+`}`).Get("result.value")
}

// ReadText returns the rendered text of the page body.
func (tab *Tab) ReadText() string { return tab.Eval("document.body.innerText").Str }

// ClickLink clicks the first link in the main element whose text contains text, and waits for the page to load.
func (tab *Tab) ClickLink(text string) {
	tab.t.Helper()
	tab.WaitForLoad(func() {
		tab.Eval(`[...document.querySelectorAll("main a")].find(a => a.innerText.includes(` + quoteJSON(text) + `)).click()`)
	})
}

// PressKey presses and releases key, which must be "Tab" or "Enter".
func (tab *Tab) PressKey(key string) {
	tab.t.Helper()
	keyParameters := map[string]string{"Tab": `"windowsVirtualKeyCode":9`, "Enter": `"windowsVirtualKeyCode":13,"text":"\r"`}[key]
	for _, eventType := range []string{"keyDown", "keyUp"} {
		tab.callMethod("Input.dispatchKeyEvent", fmt.Sprintf(`{"type":%q,"key":%q,%s}`, eventType, key, keyParameters))
	}
}

// TypeText inserts text into the focused element.
func (tab *Tab) TypeText(text string) {
	tab.callMethod("Input.insertText", `{"text":`+quoteJSON(text)+`}`)
}

// SetViewport sets the viewport size, and the preferred colorScheme to "light" or "dark".
func (tab *Tab) SetViewport(width, height int, colorScheme string) {
	tab.callMethod("Emulation.setDeviceMetricsOverride", fmt.Sprintf(`{"width":%d,"height":%d,"deviceScaleFactor":1,"mobile":false}`, width, height))
	tab.callMethod("Emulation.setEmulatedMedia", fmt.Sprintf(`{"features":[{"name":"prefers-color-scheme","value":%q}]}`, colorScheme))
}

// CaptureScreenshot returns a PNG of the top maxHeight pixels of the page.
func (tab *Tab) CaptureScreenshot(maxHeight int64) []byte {
	pageSize := tab.Eval("[innerWidth, document.documentElement.scrollHeight]").Array()
	captureParameters := fmt.Sprintf(`{"captureBeyondViewport":true,"clip":{"x":0,"y":0,"scale":1,"width":%d,"height":%d}}`, pageSize[0].Int(), min(pageSize[1].Int(), maxHeight))
	return check.Must(base64.StdEncoding.DecodeString(tab.callMethod("Page.captureScreenshot", captureParameters).Get("data").Str))
}
