package clouds

import (
	"net/http"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/secateur/secateur/internal/testkit/check"
)

// route holds the templates for a tool loop on one API. The placeholder MARK shows where the last message has its cache
// breakpoint.
type route struct {
	name, pathTemplate, bodyTemplate, firstMessage, resultTemplate, breakpoint string
	// replyPath and callIDPath are gjson paths into a response.
	replyPath, callIDPath string
}

func newClaudeRoute(name, path, extraMembers string) route {
	return route{
		name: name, pathTemplate: path, bodyTemplate: `{` + extraMembers + `,"max_tokens":9,"thinking":{"type":"adaptive"},"tools":[{"name":"read","input_schema":{}}],"messages":[HISTORY]}`,
		firstMessage:   `{"role":"user","content":[{"type":"text","text":"Read the logs."MARK}]}`,
		resultTemplate: `{"role":"user","content":[{"type":"tool_result","tool_use_id":ID,"content":TEXT MARK}]}`,
		breakpoint:     `,"cache_control":{"type":"ephemeral"}`, replyPath: `{"role":!"assistant",content}`, callIDPath: `content.#(type=="tool_use").id`,
	}
}

var (
	vertexRoute   = newClaudeRoute("vertex", "/v1/projects/p/locations/l/publishers/anthropic/models/MODEL:rawPredict", `"anthropic_version":"vertex-2023-10-16"`)
	invokeRoute   = newClaudeRoute("invoke", "/model/us.anthropic.MODEL/invoke", `"anthropic_version":"bedrock-2023-05-31"`)
	messagesRoute = newClaudeRoute("messages", "/anthropic/v1/messages", `"model":"anthropic.MODEL"`)
	converseRoute = route{
		name: "converse", pathTemplate: "/model/us.anthropic.MODEL/converse", bodyTemplate: `{"toolConfig":{"tools":[{"toolSpec":{"name":"read"}}]},"messages":[HISTORY]}`,
		firstMessage:   `{"role":"user","content":[{"text":"Read the logs."}MARK]}`,
		resultTemplate: `{"role":"user","content":[{"toolResult":{"toolUseId":ID,"content":[{"text":TEXT}]}}MARK]}`,
		breakpoint:     `,{"cachePoint":{"type":"default"}}`, replyPath: "output.message", callIDPath: "output.message.content.1.toolUse.toolUseId",
	}
	geminiRoute = route{
		name: "gemini", pathTemplate: "/v1beta/models/" + geminiModel + ":generateContent?key=dummy", bodyTemplate: `{"tools":[{"functionDeclarations":[{"name":"read"}]}],"contents":[HISTORY]}`,
		firstMessage:   `{"role":"user","parts":[{"text":"Read the logs."}]}`,
		resultTemplate: `{"role":"user","parts":[{"functionResponse":{"name":"read","response":{"output":TEXT}}}]}`,
		replyPath:      "candidates.0.content",
	}
	claudeRoutes = []route{vertexRoute, invokeRoute, messagesRoute, converseRoute}
	allRoutes    = append(slices.Clone(claudeRoutes), geminiRoute)
)

// conversation is the message history of one session on a route.
type conversation struct {
	route            route
	model, sessionID string
	history          []string
}

func newConversation(testRoute route, model string) *conversation {
	return &conversation{route: testRoute, model: model, sessionID: "30425a6a-9503-4f34-8963-ba541d8138bd", history: []string{testRoute.firstMessage}}
}

func (c *conversation) buildPath() string {
	return strings.Replace(c.route.pathTemplate, "MODEL", c.model, 1)
}

func (c *conversation) buildBody() string {
	history := slices.Clone(c.history)
	history[len(history)-1] = strings.Replace(history[len(history)-1], "MARK", c.route.breakpoint, 1)
	return strings.NewReplacer("MODEL", c.model, "HISTORY", strings.ReplaceAll(strings.Join(history, ","), "MARK", "")).Replace(c.route.bodyTemplate)
}

// appendResponse appends the model's reply in response, and a result for its tool call, to the history.
func (c *conversation) appendResponse(response string) {
	replacer := strings.NewReplacer("ID", gjson.Get(response, c.route.callIDPath).Raw, "TEXT", quoteJSON(buildLogText(len(c.history)/2)))
	c.history = append(c.history, gjson.Get(response, c.route.replyPath).Raw, replacer.Replace(c.route.resultTemplate))
}

func (c *conversation) send(testFixture *fixture, headers ...string) proxyResponse {
	return testFixture.post(c.buildPath(), c.buildBody(), append([]string{"X-Secateur-Session", c.sessionID}, headers...)...)
}

func (c *conversation) runStep(testFixture *fixture) proxyResponse {
	testFixture.t.Helper()
	response := c.send(testFixture)
	check.Equal(testFixture.t, "status with rejection "+testFixture.lastExchange().Rejection, response.status, http.StatusOK)
	c.appendResponse(response.body)
	return response
}
