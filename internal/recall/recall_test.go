package recall_test

import (
	"encoding/base64"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/secateur/secateur/client"
	"github.com/secateur/secateur/internal/bootstrap"
	"github.com/secateur/secateur/internal/mcpserver"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/store/replay"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testpool"
	"github.com/secateur/secateur/internal/wire"
)

const (
	secret     = "the-callers-secret"
	longPrefix = "cd /home/someone/projects/a/rather/deep/directory/of/sources && "
)

var stubHandlePattern = regexp.MustCompile(`recall\(\\"([a-z2-7]+)\\"\)\]"`)

// testAgent drives one session in auto mode against a real pool.
type testAgent struct {
	testing.TB
	client.Request
	pool   *testpool.Pool
	client *client.Client
	view   *client.View
}

func newTestAgent(t testing.TB, options bootstrap.Options) *testAgent {
	pool := testpool.Start(t, options)
	return &testAgent{TB: t, pool: pool, client: client.New(pool.Connect(), client.Options{Deadline: 20 * time.Second}),
		Session: "s", Tenant: "acme", Format: client.FormatAnthropic, At: time.Now(), ContextWindow: 10_000, CacheTTL: "5m",
		Config: &client.Config{Mode: "auto"}, Tools: []string{"bash", "secateur_recall"}, RecallSecret: secret,
		Branches: new(client.Branches), Messages: [][]byte{[]byte(`{"role":"user","content":"Go."}`)}}
}

// appendToolCall appends a tool call and its result. content is JSON.
func (a *testAgent) appendToolCall(command, content string) {
	id := len(a.Messages)
	a.Messages = append(a.Messages,
		fmt.Appendf(nil, `{"role":"assistant","content":[{"type":"tool_use","id":"c%d","name":"bash","input":{"command":%q}}]}`, id, command),
		fmt.Appendf(nil, `{"role":"user","content":[{"type":"tool_result","tool_use_id":"c%d","content":%s}]}`, id, content))
}

func (a *testAgent) sendRequest() {
	a.Helper()
	a.view = a.client.Project(a.Context(), a.Request)
	check.NoError(a, a.view.Degraded)
	check.NoError(a, a.client.Report(a.Context(), a.view, client.Outcome{Success: true}))
}

// pruneResults triggers a round that removes all results appended so far, and returns their handles.
func (a *testAgent) pruneResults() (handles []string) {
	a.Helper()
	for range 20 {
		a.appendToolCall("true", `"ok"`)
	}
	a.sendRequest()
	a.At = a.At.Add(3 * time.Hour)
	a.sendRequest()
	for _, message := range a.view.Messages() {
		if match := stubHandlePattern.FindSubmatch(message); match != nil {
			handles = append(handles, string(match[1]))
		}
	}
	if len(handles) == 0 {
		a.Fatalf("view has 0 stubs with a handle (reason %s), expected at least 1", a.view.Reason)
	}
	return handles
}

func (a *testAgent) mustRecall(request client.Recall) *client.Recalled {
	a.Helper()
	page, err := a.client.Recall(a.Context(), request)
	check.NoError(a, err)
	return page
}

func (a *testAgent) checkRecall(request client.Recall, status wire.RecallStatus, text string) {
	a.Helper()
	page := a.mustRecall(request)
	check.Equal(a, fmt.Sprintf("%+v", request), [2]string{string(page.Status), page.Text}, [2]string{string(status), text})
}

func (a *testAgent) openStore() *store.Store {
	return check.Must(store.Open(a.Context(), a.pool.Connect()))
}

// generateRandomBase64 returns sizeBytes of incompressible base64 text, determined by seed.
func generateRandomBase64(seed, sizeBytes int) string {
	data := make([]byte, sizeBytes/4*3)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8)}).Read(data)
	return base64.StdEncoding.EncodeToString(data)
}

func quoteText(text string) string { return `"` + text + `"` }

func TestRecall_HandleIsValidUntilSessionIsDeleted(t *testing.T) {
	agent := newTestAgent(t, bootstrap.Options{Shards: 3})
	observerConn := agent.pool.Connect()
	subscription := check.Must(observerConn.SubscribeSync("secateur.*.*.>"))
	check.NoError(t, observerConn.Flush())
	agent.appendToolCall("cat a", quoteText(generateRandomBase64(1, 20_000)))
	agent.appendToolCall("cat b", quoteText(generateRandomBase64(2, 20_000)))
	handles := agent.pruneResults()

	agent.pool.RestartWorkers(0)
	check.Must(replay.Run(t.Context(), agent.openStore(), replay.Options{}))
	agent.pool.RestartWorkers(2)
	agent.Messages = agent.Messages[:len(agent.Messages)-2]
	agent.appendToolCall("a fork", `"ok"`)
	check.Equal(t, "handles on the fork", agent.pruneResults(), handles)
	agent.checkRecall(client.Recall{ID: handles[0]}, client.RecallFound, generateRandomBase64(1, 20_000))
	agent.checkRecall(client.Recall{ID: handles[1], Tenant: "acme"}, client.RecallFound, generateRandomBase64(2, 20_000))
	agent.checkRecall(client.Recall{ID: handles[1], Tenant: "other"}, client.RecallUnknown, "")
	agent.checkRecall(client.Recall{ID: handles[0][1:] + "a!"}, client.RecallUnknown, "")

	eventCount := 0
	for msg, err := subscription.NextMsg(0); err == nil; msg, err = subscription.NextMsg(0) {
		isEvent, text := strings.Contains(msg.Subject, ".audit."), msg.Subject+string(msg.Data)
		if isEvent {
			eventCount++
		}
		if isEvent && strings.Contains(text, handles[0]) || !strings.Contains(msg.Subject, ".home.") && strings.Contains(text, secret) {
			t.Errorf("message on subject %s contains a handle or the recall secret, expected neither", msg.Subject)
		}
	}
	check.Equal(t, "audit event count", eventCount, 1)

	check.Must(agent.openStore().Forget(t.Context(), "s"))
	agent.checkRecall(client.Recall{Query: "cat a", Secret: secret}, client.RecallUnknown, "")
	agent.sendRequest() // resending the same history does not restore the old handles
	agent.checkRecall(client.Recall{ID: handles[0]}, client.RecallExpired, "")
	agent.checkRecall(client.Recall{Query: "cat a", Secret: secret}, client.RecallFound, generateRandomBase64(1, 20_000))
}

func TestRecall_PublishedRepliesContainNoHandle(t *testing.T) {
	agent := newTestAgent(t, bootstrap.Options{})
	observerConn := agent.pool.Connect()
	subscription := check.Must(observerConn.SubscribeSync("session.*.projected"))
	check.NoError(t, observerConn.Flush())
	agent.appendToolCall("cat log", fmt.Sprintf("%q", strings.Repeat("a line of the log ", 2000)))
	id := agent.pruneResults()[0]
	for replyText := ""; !strings.Contains(replyText, "recall("); {
		replyText = string(check.Must(subscription.NextMsg(20 * time.Second)).Data)
		check.Equal(t, "reply contains the handle", strings.Contains(replyText, id), false)
	}
}

func TestRecall_DiscardBodiesReturnsNeverStored(t *testing.T) {
	agent := newTestAgent(t, bootstrap.Options{DiscardBodies: true})
	agent.appendToolCall("cat a", quoteText(generateRandomBase64(1, 20_000)))
	agent.checkRecall(client.Recall{ID: agent.pruneResults()[0]}, client.RecallNeverStored, "")
	agent.checkRecall(client.Recall{Query: "cat a", Secret: secret}, client.RecallNeverStored, "")
}

func TestQuery_PrefersOriginalToAgentTruncatedCopy(t *testing.T) {
	agent := newTestAgent(t, bootstrap.Options{})
	agent.appendToolCall("cat a.go", quoteText(generateRandomBase64(1, 20_000)))
	agent.sendRequest()
	agent.Messages, agent.At = agent.Messages[:1], agent.At.Add(time.Second)
	agent.appendToolCall("cat a.go", quoteText(generateRandomBase64(1, 20_000)[:8000]))
	agent.pruneResults()
	agent.checkRecall(client.Recall{Query: "cat a.go", Secret: secret}, client.RecallFound, generateRandomBase64(1, 20_000))
}

func TestQuery_MatchesOnlyCallersConversations(t *testing.T) {
	agent := newTestAgent(t, bootstrap.Options{})
	for i, command := range []string{"cat a.go", "cat a.go", "cat a.go.orig", longPrefix + "make test", longPrefix + "make lint"} {
		agent.appendToolCall(command, quoteText(generateRandomBase64(i, 8000)))
	}
	agent.pruneResults()
	for request, expected := range map[client.Recall]int{
		{Query: "cat a.go"}: 1, {Query: "cat a.go", Match: 2}: 0, {Query: "go.orig"}: 2,
		{Query: longPrefix + "make test"}: 3, {Query: "make test"}: 3, {Query: "make lint", Tenant: "acme"}: 4,
	} {
		request.Secret = secret
		agent.checkRecall(request, client.RecallFound, generateRandomBase64(expected, 8000))
	}
	agent.checkRecall(client.Recall{Query: "make all", Secret: secret}, client.RecallUnknown, "")
	agent.checkRecall(client.Recall{Query: "cat a.go", Secret: secret, Tenant: "other"}, client.RecallUnknown, "")
	if _, err := agent.client.Recall(t.Context(), client.Recall{Query: "cat a.go", Secret: "${SECATEUR_RECALL_SECRET}"}); !store.HasCode(err, wire.CodeBadRequest) {
		t.Errorf("Recall with an unexpanded secret = %v, expected bad-request", err)
	}
	if _, err := agent.client.Recall(t.Context(), client.Recall{Query: "cat a.go"}); !store.HasCode(err, wire.CodeBadRequest) {
		t.Errorf("Recall without a secret = %v, expected bad-request", err)
	}

	// The session id alone grants no access. Sending the session's history, as a resumed agent does, grants access.
	history := agent.Messages
	agent.RecallSecret, agent.Messages = "another", [][]byte{[]byte(`{"role":"user","content":"Hello."}`)}
	agent.sendRequest()
	agent.checkRecall(client.Recall{Query: "cat a.go", Secret: "another"}, client.RecallUnknown, "")
	agent.Messages = history
	agent.sendRequest()
	agent.checkRecall(client.Recall{Query: "cat a.go", Secret: "another"}, client.RecallFound, generateRandomBase64(1, 8000))
}

func TestRecall_ReturnsLongTextAndLargeImageOverMCP(t *testing.T) {
	agent := newTestAgent(t, bootstrap.Options{})
	text, image := strings.Repeat("né ✓ 🌿 and so on and so on\n", 3000), generateRandomBase64(1, 2_000_000)
	agent.appendToolCall("shot", fmt.Sprintf(`[{"type":"text","text":%q},{"type":"image","source":{"type":"base64","media_type":"image/png","data":%q}}]`, text, image))
	handle := agent.pruneResults()[0]
	endpoint := mcpserver.NewHTTPHandler("test", mcpserver.Access{}, agent.client.Recall)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		r.Header.Set(mcpserver.SecretHeader, secret)
		endpoint.Serve(w, r, "acme")
	}))
	defer server.Close()
	session := check.Must(mcp.NewClient(&mcp.Implementation{Name: "test"}, nil).Connect(t.Context(), &mcp.StreamableClientTransport{Endpoint: server.URL}, nil))
	defer session.Close()

	for key, value := range map[string]string{"id": handle, "query": "shot"} {
		var actual string
		var images []string
		for offset, hasMore := 0, true; hasMore; {
			result := check.Must(session.CallTool(t.Context(), &mcp.CallToolParams{Name: "recall", Arguments: map[string]any{key: value, "offset": offset}}))
			page := result.Content[0].(*mcp.TextContent).Text
			if actual, hasMore = actual+page, false; result.IsError || len(page) > 38_000 {
				t.Fatalf("recall tool returned %d bytes: %.200s; expected no error and at most 38000 bytes", len(page), page)
			}
			for _, block := range result.Content[1:] {
				if imageBlock, ok := block.(*mcp.ImageContent); ok {
					images = append(images, imageBlock.MIMEType, base64.StdEncoding.EncodeToString(imageBlock.Data))
				} else {
					hasMore = check.Must(fmt.Sscanf(block.(*mcp.TextContent).Text, `[For the rest, repeat this call with "offset": %d`, &offset)) == 1
				}
			}
		}
		check.Equal(t, "text", actual, text)
		check.Equal(t, "images", images, []string{"image/png", image})
	}
}

// buildLargeSession builds a session of sizeBytes from 8 KB results, four per request. It returns the agent and recall
// requests for the middle result, by id and by query.
func buildLargeSession(t testing.TB, sizeBytes int) (*testAgent, map[string]client.Recall) {
	agent := newTestAgent(t, bootstrap.Options{})
	agent.Config, agent.Branches = &client.Config{Mode: "off"}, nil
	resultCount := sizeBytes / 8000
	for i := range resultCount {
		if agent.appendToolCall(fmt.Sprint("cat ", i, ".txt"), quoteText(generateRandomBase64(i, 8000))); i%4 == 3 {
			check.NoError(t, agent.client.Append(t.Context(), agent.Request).Degraded)
		}
	}
	agent.Config = &client.Config{Mode: "auto"}
	// The record of the middle result has the same size in every session. The last result may share a record with the
	// round.
	return agent, map[string]client.Recall{"id": {ID: agent.pruneResults()[resultCount/2]}, "query": {Query: fmt.Sprint("cat ", resultCount/2, ".txt"), Secret: secret}}
}

func TestRecall_ReadCountIsIndependentOfSessionSize(t *testing.T) {
	for _, sizeBytes := range []int{100_000, 10_000_000} {
		agent, requestByKind := buildLargeSession(t, sizeBytes)
		agent.pool.RestartWorkers(1) // starts with an empty session cache
		observerConn := agent.pool.Connect()
		subscription := check.Must(observerConn.SubscribeSync("$JS.API.>"))
		countReads := func(request client.Recall) int {
			check.NoError(t, observerConn.Flush())
			countBefore, _, _ := subscription.Pending()
			agent.checkRecall(request, client.RecallFound, generateRandomBase64(sizeBytes/8000/2, 8000))
			check.NoError(t, observerConn.Flush())
			countAfter, _, _ := subscription.Pending()
			return countAfter - countBefore
		}
		check.Equal(t, "reads by id", countReads(requestByKind["id"]), 2)
		countReads(requestByKind["query"]) // loads the session
		check.Equal(t, "reads by query", countReads(requestByKind["query"]), 3)
	}
}

func BenchmarkRecall(b *testing.B) {
	for _, sizeBytes := range []int{100_000, 10_000_000} {
		agent, requestByKind := buildLargeSession(b, sizeBytes)
		for _, kind := range []string{"id", "query"} {
			b.Run(fmt.Sprintf("%s/%dKB", kind, sizeBytes/1000), func(b *testing.B) {
				for b.Loop() {
					check.Equal(b, "status", agent.mustRecall(requestByKind[kind]).Status, client.RecallFound)
				}
			})
		}
	}
}
