package agentlog

import (
	"cmp"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"
)

// listReader reads plain message histories. Each object shaped like a request body is one session, and all top-level
// messages together are one session.
type listReader struct {
	name         string
	lists        []*messageList
	bareMessages *messageList
}

// messageList builds the session of one history, with a request before each reply.
type messageList struct {
	sessionBuilder
	history   *history
	isInReply bool
	// model and usage come from the object that encloses the messages, if any.
	model string
	usage gjson.Result
}

var knownRoles = []string{
	"system", "developer", "user", "assistant", "tool", "function",
	"toolResult", "compactionSummary", "branchSummary", "custom", "bashExecution", "model",
}

func isMessage(record jsonObject) bool {
	if hasGeminiParts(record) {
		return !record["role"].Exists() || isOneOf(record["role"], knownRoles...)
	}
	if isOneOf(record["role"], knownRoles...) {
		return record["content"].Exists() || record["tool_calls"].Exists() || record["summary"].Exists()
	}
	isCallItem := record["type"].Str != "" && record["call_id"].Exists()
	isReasoningItem := record["type"].Str == "reasoning" && record["summary"].IsArray()
	return isCallItem || isReasoningItem
}

// isModelItem reports whether a message or a Responses API item is part of a reply.
func isModelItem(item jsonObject) bool {
	kind := item["type"].Str
	return isOneOf(item["role"], "assistant", "model") || kind == "reasoning" || strings.HasSuffix(kind, "_call")
}

// wrapperKeys are the keys under which exports nest a conversation or an array of conversations.
var wrapperKeys = []string{"data", "result", "session", "sessions", "conversation", "conversations", "chat", "trajectory"}

// maxWrapperDepth bounds the recursion of findRequestBodies into wrapperKeys.
const maxWrapperDepth = 3

// requestBody is an object that has a message history under key.
type requestBody struct {
	fields   jsonObject
	key      string
	messages []gjson.Result
}

// findRequestBodies finds the histories in fields, descending into wrapperKeys up to maxWrapperDepth. If one object has
// several message arrays, a key that a provider API uses takes precedence; otherwise the longest array is chosen.
func findRequestBodies(fields jsonObject, depth int) (bodies []requestBody) {
	bestBody := requestBody{fields: fields}
	isAPIKey := func(key string) bool { return key == "messages" || key == "input" || key == "contents" }
	for _, key := range slices.Sorted(maps.Keys(fields)) {
		if key == "output" || key == "content" || !fields[key].IsArray() || !isMessage(fields[key].Get("0").Map()) {
			continue
		}
		if list := fields[key].Array(); !isAPIKey(bestBody.key) && (isAPIKey(key) || len(list) > len(bestBody.messages)) {
			bestBody.key, bestBody.messages = key, list
		}
	}
	if bestBody.messages != nil {
		return []requestBody{bestBody}
	}
	for _, key := range wrapperKeys {
		for _, nestedValue := range fields[key].Array() {
			if depth < maxWrapperDepth && nestedValue.IsObject() {
				bodies = append(bodies, findRequestBodies(nestedValue.Map(), depth+1)...)
			}
		}
	}
	return bodies
}

func (l *listReader) addBody(body requestBody) error {
	list := l.newList()
	list.model = cmp.Or(cloneString(body.fields["model"]), cloneString(body.fields["modelId"]), cloneString(body.fields["modelVersion"]))
	list.usage = gjson.Parse(strings.Clone(cmp.Or(body.fields["usage"].Raw, body.fields["usageMetadata"].Raw)))
	if body.key == "input" {
		list.Format = formatResponses
	}
	isNewestFirst := body.fields["object"].Str == "list" && isModelItem(body.messages[0].Map()) && !isModelItem(body.messages[len(body.messages)-1].Map())
	if isNewestFirst {
		slices.Reverse(body.messages)
		list.addNote("the API list page starts with a reply: assumed to be in newest-first order")
	}
	for _, message := range body.messages {
		if !message.IsObject() {
			return errNotObject
		}
		list.addMessage(message, message.Map())
	}
	for _, item := range listElements(body.fields["output"]) {
		if item.IsObject() {
			list.addMessage(item, item.Map())
		}
	}
	return nil
}

func (l *listReader) addRecord(record gjson.Result, fields jsonObject) error {
	if bodies := findRequestBodies(fields, 0); bodies != nil && !isMessage(fields) {
		for _, body := range bodies {
			if err := l.addBody(body); err != nil {
				return err
			}
		}
	} else if fields["role"].Exists() || fields["type"].Exists() || hasGeminiParts(fields) {
		if l.bareMessages == nil {
			l.bareMessages = l.newList()
		}
		l.bareMessages.addMessage(record, fields)
	}
	return nil
}

func (l *listReader) newList() *messageList {
	l.lists = append(l.lists, &messageList{})
	return l.lists[len(l.lists)-1]
}

func (l *listReader) finishBuilders() ([]*sessionBuilder, error) {
	builders := make([]*sessionBuilder, len(l.lists))
	for i, list := range l.lists {
		if list.Name = l.name; len(l.lists) > 1 {
			list.Name = formatSessionName(l.name, strconv.Itoa(i+1))
		}
		list.finalize()
		builders[i] = &list.sessionBuilder
	}
	return builders, nil
}

func (m *messageList) addMessage(message gjson.Result, fields jsonObject) {
	if m.Format == "" {
		m.Format = detectMessageFormat(fields)
	}
	if role := fields["role"]; role.Exists() && !isOneOf(role, knownRoles...) {
		m.addNote("some messages have an unknown role and were treated as model input")
	}
	isReply := isModelItem(fields)
	// Only pi and OpenClaw messages have a timestamp and usage.
	if recordedRequest := parsePiRequest(fields); isReply && (!m.isInReply || recordedRequest.Usage.PromptTokens > 0) {
		m.recordRequest(m.history, recordedRequest)
		m.exchanges[len(m.exchanges)-1].replyID = strings.Clone(fields["timestamp"].Raw)
	}
	if m.history, m.isInReply = m.history.appendMessage(stripPiDetails(message, fields)), isReply; isReply {
		m.recordReply(m.history)
	}
}

// finalize adds a last request if the history does not end in a reply, and applies the model and usage of the enclosing
// object.
func (m *messageList) finalize() {
	if !m.isInReply {
		m.recordRequest(m.history, Request{})
	}
	m.Format = cmp.Or(m.Format, formatChat)
	m.Source = m.Format
	provider, usage := "openai", parseOpenAIUsage(m.usage.Map())
	switch m.Format {
	case formatAnthropic:
		provider, usage = "anthropic", parseAnthropicUsage(m.usage.Map())
	case formatGemini:
		provider, usage = "google", parseGeminiUsage(m.usage.Map())
	case formatConverse:
		provider, usage = "amazon-bedrock", parseConverseUsage(m.usage.Map())
	case formatOpenClaw:
		provider = ""
	}
	for i := range m.Requests {
		request := &m.Requests[i]
		request.Provider, request.Model = cmp.Or(request.Provider, provider), cmp.Or(request.Model, m.model)
	}
	if usage.PromptTokens > 0 {
		m.Requests[len(m.Requests)-1].Usage = usage
		m.addNote("the file's only usage record was attributed to the last request")
	}
}
