package main

import (
	"bytes"
	"fmt"
	"image"
	"image/png"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/secateur/secateur/internal/testkit/fakeprovider"
	"github.com/secateur/secateur/internal/testkit/testenv"
)

// setupSession runs OpenClaw with the two files that docs/setups.md shows, and compares it with a direct run.
type setupSession struct {
	name, model string
	// hasModelEntry gives the provider a models list with a contextWindow, in place of the set-up's empty list.
	hasModelEntry bool
	// listsAllTools disables OpenClaw's Tool Search, so that recall is called directly.
	listsAllTools bool
}

var setupSessions = []setupSession{
	{name: "openclaw-setup-defaults", model: "claude-sonnet-4-6"},
	{name: "openclaw-setup-own-window", model: "claude-sonnet-4-6", hasModelEntry: true, listsAllTools: true},
	{name: "openclaw-setup-bound-thinking", model: "claude-opus-5-5"},
}

// userConfig is what a user has before the set-up. Its arguments are the home directory, the model and the tools object.
const userConfig = `{
  $include: "./setup.json5",
  update: {checkOnStart: false}, telemetry: {enabled: false}, logging: {file: "%[1]s/openclaw.log"},
  models: {catalogRefresh: {enabled: false}},
  agents: {defaults: {workspace: "%[1]s/project", skipBootstrap: true,
    model: {primary: "anthropic/%[2]s"}, models: {"anthropic/%[2]s": {params: {cacheRetention: "long"}}}}},
  tools: %[3]s,
}`

const (
	setupLogCount = 9
	// setupIdleStepCount is the number of steps with small results, during which the reread cost of the logs reaches
	// the cost of a round.
	setupIdleStepCount = 40
	// The denied tool prints deniedLineCount lines of a log, which is enough for a stub to replace.
	deniedLogIndex, deniedLineCount = 9, 3
	// recallPageCount is the number of pages of one log, at the set-up's pageBytes.
	recallPageCount = 2
	recallToolName  = "secateur__recall"
)

var json5BlockPattern = regexp.MustCompile("(?s)```json5\n(.*?)```")

func (s setupSession) run(opts options) (summary string, problems []string, err error) {
	pagePath := filepath.Join(testenv.ModuleRoot(), "docs", "setups.md")
	page, err := os.ReadFile(pagePath)
	if err != nil {
		return "", nil, err
	}
	blocks := json5BlockPattern.FindAllStringSubmatch(string(page), -1)
	if len(blocks) != 2 {
		return "", nil, fmt.Errorf("%s has %d json5 blocks, expected the proxy's file and OpenClaw's", pagePath, len(blocks))
	}
	modelList := "models: []"
	if s.hasModelEntry {
		modelList = fmt.Sprintf(`models: [{id: %[1]q, name: %[1]q, reasoning: true, input: ["text", "image"], contextWindow: 200000, maxTokens: 24000}]`, s.model)
	}
	proxyConfig := strings.Replace(blocks[0][1], "deny: []", `deny: ["exec"]`, 1)
	setupConfig := strings.Replace(blocks[1][1], "models: []", modelList, 1)

	script := new(runSession)
	directProvider, proxiedProvider := &fakeprovider.Provider{Script: script.buildReply}, &fakeprovider.Provider{Script: script.buildReply}
	directServer, proxiedServer := httptest.NewServer(directProvider), httptest.NewServer(proxiedProvider)
	defer directServer.Close()
	defer proxiedServer.Close()
	directory := filepath.Join(opts.workDir, s.name)
	stopProxy, err := startProxy(opts.secateurPath, directory, proxiedServer.URL, proxyConfig)
	if err != nil {
		return "", nil, err
	}
	defer stopProxy()

	runTurn := func(homeName, setupConfig string, turnIndex int) error {
		homeDir := filepath.Join(directory, homeName)
		agent := agentDriver{program: openClawProgram, buildLaunchConfig: func(agentEnvironment, turn) launchConfig { return s.newLaunchConfig(homeDir, setupConfig) }}
		err := agent.runTurn(opts, agentEnvironment{homeDir: homeDir}, turn{}, fmt.Sprintf("%s-turn-%d.log", homeDir, turnIndex))
		if err == nil && len(script.steps) > 0 {
			err = fmt.Errorf("%d scripted tool calls were not requested", len(script.steps))
		}
		return err
	}
	script.enqueueCalls(newReadCall("picture.png"))
	directConfig := fmt.Sprintf(`{models: {providers: {anthropic: {baseUrl: %q, apiKey: %q, %s}}}}`, directServer.URL, anthropicKey, modelList)
	if err := runTurn("direct", directConfig, 0); err != nil {
		return "", nil, fmt.Errorf("direct run: %w", err)
	}

	script.enqueueCalls(newReadCall("picture.png"), newCall("exec", `{"command":"head -n %d %d.log"}`, deniedLineCount, deniedLogIndex))
	for logIndex := range setupLogCount {
		script.enqueueCalls(newReadCall(formatLogPath(".", logIndex)))
	}
	for stepIndex := range setupIdleStepCount {
		script.enqueueCalls(newCall("write", `{"path":"note-%d.txt","content":"checked"}`, stepIndex))
	}
	err = runTurn("proxied", setupConfig, 0)
	if err == nil {
		for range recallPageCount {
			script.steps = append(script.steps, s.recallFirstLog)
		}
		err = runTurn("proxied", setupConfig, 1)
	}
	var requestLog []byte
	for _, exchange := range proxiedProvider.Exchanges() {
		requestLog = fmt.Appendf(requestLog, "%s\n", exchange.Body)
	}
	if err := os.WriteFile(filepath.Join(directory, "requests.jsonl"), requestLog, 0o600); err != nil {
		return "", nil, err
	}
	if err != nil {
		return "", []string{fmt.Sprint("a turn did not finish: ", err)}, nil
	}
	auditOutput, err := exec.Command(opts.secateurPath, "audit", "--from-start", "--no-follow", "--json").Output()
	if err != nil {
		return "", nil, fmt.Errorf("read the audit events: %w", err)
	}
	summary, problems, err = checkSetupRequests(directProvider.Exchanges(), proxiedProvider.Exchanges())
	if windowTokens := gjson.GetBytes(auditOutput, "payback.contextWindow").Int(); windowTokens != 200_000 {
		problems = append(problems, fmt.Sprintf("the first round used a context window of %d, expected the set-up's 200000", windowTokens))
	}
	return summary, problems, err
}

func (s setupSession) newLaunchConfig(homeDir, setupConfig string) launchConfig {
	tools := "{}"
	if s.listsAllTools {
		tools = "{toolSearch: false}"
	}
	config := newOpenClawLaunchConfig(taskPrompt, fmt.Sprintf(userConfig, homeDir, s.model, tools))
	config.env = append(config.env, "ANTHROPIC_API_KEY="+anthropicKey)
	config.files[".openclaw/.env"] = "SECATEUR_RECALL_SECRET=a-secret-for-this-test\n"
	var picture bytes.Buffer
	_ = png.Encode(&picture, image.NewGray(image.Rect(0, 0, 64, 64))) // writing to a buffer cannot fail
	config.files[".openclaw/setup.json5"], config.files["project/picture.png"], config.files["tmp/.keep"] = setupConfig, picture.String(), ""
	for logIndex := range logCount {
		config.files[formatLogPath("project", logIndex)] = buildSetupLog(logIndex)
	}
	return config
}

// recallFirstLog uses the handle in the log's stub, or its path where the provider has cleared the result.
// It continues at the offset that the previous page names.
func (s setupSession) recallFirstLog(request fakeprovider.Request) fakeprovider.Call {
	selector, offset := `"query":"0.log"`, "0"
	for _, result := range extractToolResults(gjson.ParseBytes(request.Body)) {
		if match := firstLogHandlePattern.FindStringSubmatch(result); match != nil {
			selector = fmt.Sprintf(`"id":%q`, match[1])
		} else if match := nextOffsetPattern.FindStringSubmatch(result); match != nil {
			offset = match[1]
		}
	}
	arguments := fmt.Sprintf(`{%s,"offset":%s}`, selector, offset)
	if s.listsAllTools {
		return newCall(recallToolName, "%s", arguments)
	}
	return newCall("tool_call", `{"id":%q,"args":%s}`, recallToolName, arguments)
}

var (
	firstLogHandlePattern = regexp.MustCompile(`0\.log\); recall\("([\w-]+)"\)`)
	nextOffsetPattern     = regexp.MustCompile(`repeat this call with \\?"offset\\?": (\d+)`)
)

// extractPageText returns the text of a recalled page, without the JSON envelope of tool_call or the note on the next page.
func extractPageText(result string) string {
	if _, envelope, isWrapped := strings.Cut(result, "\n---\n"); isWrapped {
		return gjson.Get(envelope, "result.content.0.text").Str
	}
	text, _, _ := strings.Cut(result, "\n[For the rest")
	return text
}

func buildSetupLog(logIndex int) string { return strings.Repeat(buildLogText(logIndex), 2) }

func checkSetupRequests(directExchanges, proxiedExchanges []fakeprovider.Exchange) (summary string, problems []string, err error) {
	isSideRequest := func(exchange fakeprovider.Exchange) bool { return !exchange.HasTools }
	directExchanges, proxiedExchanges = slices.DeleteFunc(directExchanges, isSideRequest), slices.DeleteFunc(proxiedExchanges, isSideRequest)
	if len(directExchanges) < 2 || len(proxiedExchanges) < 2 {
		return "", nil, fmt.Errorf("got %d direct and %d proxied requests with tools, expected at least 2 of each", len(directExchanges), len(proxiedExchanges))
	}
	requireCondition := func(condition bool, format string, args ...any) {
		if problem := fmt.Sprintf(format, args...); !condition && !slices.Contains(problems, problem) {
			problems = append(problems, problem)
		}
	}
	const imagePath = `messages.#.content.#.content.#(type=="image")#.source.data|@flatten:{"deep":true}|0`
	expectedImage, expectedMaxTokens := gjson.GetBytes(directExchanges[1].Body, imagePath).Str, gjson.GetBytes(directExchanges[1].Body, "max_tokens").Int()
	requireCondition(expectedImage != "" && gjson.GetBytes(proxiedExchanges[1].Body, imagePath).Str == expectedImage, "the image of the direct run was not sent")
	for _, exchange := range proxiedExchanges {
		requireCondition(exchange.Rejection == "" && exchange.DroppedThinkingCount == 0, "the provider rejected a request or dropped thinking: %s", exchange.Rejection)
		maxTokens := gjson.GetBytes(exchange.Body, "max_tokens").Int()
		requireCondition(maxTokens == expectedMaxTokens, "max_tokens is %d, expected %d", maxTokens, expectedMaxTokens)
		requireCondition(exchange.Usage.ShortWriteTokens == 0 && bytes.Contains(exchange.Body, []byte(`"ttl":"1h"`)), "a request did not use the 1-hour cache")
	}

	lastExchange := proxiedExchanges[len(proxiedExchanges)-1]
	results := extractToolResults(gjson.ParseBytes(lastExchange.Body))
	if len(results) < setupLogCount {
		return "", append(problems, fmt.Sprintf("the last request has %d tool results, expected at least the first turn's %d", len(results), setupLogCount)), nil
	}
	deniedResult, firstLog, recalledText := results[1], results[2], ""
	for _, page := range results[len(results)-recallPageCount:] {
		recalledText += extractPageText(page)
	}
	if lastExchange.ClearedResultCount > 0 {
		requireCondition(strings.Contains(gjson.GetBytes(lastExchange.Body, "context_management.edits.0.exclude_tools").Raw, `"exec"`), "the denied tool is not excluded from clearing")
	} else {
		requireCondition(firstLogHandlePattern.MatchString(firstLog), "the first log is not a stub with a handle: %.200q", firstLog)
	}
	requireCondition(strings.Count(deniedResult, fmt.Sprintf("log %d: ", deniedLogIndex)) == deniedLineCount, "the denied tool's result is incomplete: %.200q", deniedResult)
	requireCondition(recalledText == buildSetupLog(0), "recall returned %d bytes, expected the first log's %d: %.300q", len(recalledText), len(buildSetupLog(0)), recalledText)
	stubCount := len(slices.DeleteFunc(results, func(result string) bool { return !strings.HasPrefix(result, "[Removed ") }))
	return fmt.Sprintf("%d requests with max_tokens %d, %d stubs, %d results cleared by the provider", len(proxiedExchanges), expectedMaxTokens, stubCount, lastExchange.ClearedResultCount), problems, nil
}
