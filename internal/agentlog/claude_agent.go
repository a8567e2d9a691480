package agentlog

import (
	"cmp"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
)

// splitMessage is a message whose content blocks are spread over several lines.
type splitMessage struct {
	role    string
	blocks  []string
	history *history
}

// claudeReply is an assistant reply with its tool results.
type claudeReply struct {
	*splitMessage
	id            string
	promptTokens  int
	restartNumber int
	// requestIndex is an index into Requests, or -1 if the reply is a duplicate or is synthetic.
	requestIndex    int
	results         *splitMessage
	answeredCallIDs map[string]bool
	// tail is the history up to the latest message that directly follows the reply.
	tail *history
}

// replyKey distinguishes replies even if a gateway assigns the same id to every reply.
type replyKey struct {
	id           string
	promptTokens int
}

// claudeAgent builds the session of the main agent or of one sub-agent.
type claudeAgent struct {
	sessionBuilder
	lastState      claudeState
	latestReply    *claudeReply
	countedReplies map[replyKey]bool
	replyByCallID  map[string]*claudeReply
	splitMessages  []*splitMessage
	// lastInputMs is the timestamp of the latest user line, which is the start time of the next request.
	lastInputMs int64
	// restartNumber is the claudeState.restartNumber of the latest request.
	restartNumber int
}

func newClaudeAgent(name string) *claudeAgent {
	agent := &claudeAgent{
		Name: name, Source: SourceClaudeCode, Format: formatAnthropic,
		countedReplies: map[replyKey]bool{},
		replyByCallID:  map[string]*claudeReply{},
	}
	agent.lastState.agent = agent
	return agent
}

func (a *claudeAgent) addUserLine(state claudeState, line jsonObject) claudeState {
	message := line["message"].Map()
	if !message["content"].Exists() {
		return state
	}
	a.lastInputMs = parseTimestampMs(line["timestamp"])
	blocks := listElements(message["content"])
	for _, block := range blocks {
		callID := cloneString(block.Get("tool_use_id"))
		if reply := a.replyByCallID[callID]; reply != nil {
			// If replies are consecutive, all tool results follow the last reply.
			if state.reply != nil && state.reply.history.len() > reply.history.len() {
				reply = state.reply
			}
			return a.addResults(reply, callID, blocks)
		}
	}
	state.history = state.history.appendMessage(buildMessage("user", message, "content"))
	if state.reply != nil {
		state.reply.tail = state.history
	}
	return state
}

func (a *claudeAgent) addResults(reply *claudeReply, callID string, blocks []gjson.Result) claudeState {
	if reply.answeredCallIDs[callID] {
		// A second result for the same call starts a branch.
		reply.results, reply.tail = nil, reply.history
	}
	if reply.results == nil {
		// Tool results precede any user messages that were entered while the tools ran.
		var userMessages [][]byte
		for node := reply.tail; node.len() > reply.history.len(); node = node.previous {
			userMessages = append(userMessages, node.message)
		}
		reply.results, reply.answeredCallIDs = a.newSplitMessage("user", reply.history), map[string]bool{}
		reply.tail = reply.results.history
		for _, message := range slices.Backward(userMessages) {
			reply.tail = reply.tail.appendMessage(message)
		}
	}
	reply.answeredCallIDs[callID] = true
	reply.results.addBlocks(blocks)
	return claudeState{agent: a, history: reply.tail, reply: reply, restartNumber: reply.restartNumber}
}

func (a *claudeAgent) addAssistantLine(state claudeState, line jsonObject) claudeState {
	message := line["message"].Map()
	if line["isApiErrorMessage"].Bool() {
		// The line is the agent's own error report, and is not sent to the model.
		failedRequest := Request{HasFailed: true}
		if len(a.Requests) > 0 {
			failedRequest.Model = a.Requests[len(a.Requests)-1].Model
		}
		a.addRequest(state, line, failedRequest)
		return state
	}
	usage := parseAnthropicUsage(message["usage"].Map())
	reply := a.findOrCreateReply(state, line, message, usage)
	if reply.requestIndex >= 0 && usage.PromptTokens >= reply.promptTokens {
		// Each line of a reply repeats the usage, and the last line has the final output token count.
		reply.promptTokens, a.Requests[reply.requestIndex].Usage = usage.PromptTokens, usage
		a.countedReplies[replyKey{reply.id, reply.promptTokens}] = true
	}
	blocks := listElements(message["content"])
	if content := message["content"]; content.Type == gjson.String {
		blocks = []gjson.Result{gjson.Parse(`{"type":"text","text":` + content.Raw + `}`)}
	}
	for _, block := range blocks {
		if callID := cloneString(block.Get("id")); callID != "" {
			a.replyByCallID[callID] = reply
		}
	}
	reply.addBlocks(blocks)
	return claudeState{agent: a, history: reply.tail, reply: reply, restartNumber: reply.restartNumber}
}

// findOrCreateReply returns the reply that line continues, or creates a reply. A line continues a reply with the same
// id and restart number in any of these cases:
//   - the prompt sizes are equal;
//   - either prompt size is unknown;
//   - no message follows the reply yet.
func (a *claudeAgent) findOrCreateReply(state claudeState, line, message jsonObject, usage Usage) *claudeReply {
	id := cloneString(message["id"])
	for _, reply := range []*claudeReply{state.reply, a.latestReply} {
		isSameReply := reply != nil && id != "" && reply.id == id && reply.restartNumber == state.restartNumber
		if !isSameReply {
			continue
		}
		hasSamePromptSize := reply.promptTokens == usage.PromptTokens
		isPromptSizeUnknown := min(reply.promptTokens, usage.PromptTokens) == 0
		isLastMessage := reply.tail == reply.history
		if hasSamePromptSize || isPromptSizeUnknown || isLastMessage {
			return reply
		}
	}
	reply := &claudeReply{splitMessage: a.newSplitMessage("assistant", state.history), id: id, promptTokens: usage.PromptTokens, restartNumber: state.restartNumber, requestIndex: -1}
	reply.tail = reply.history
	isDuplicate := id != "" && a.countedReplies[replyKey{id, usage.PromptTokens}]
	if model := cloneString(message["model"]); model != "<synthetic>" && !isDuplicate {
		reply.requestIndex = len(a.Requests)
		a.addRequest(state, line, Request{Model: model})
		a.recordReply(reply.history)
		a.exchanges[reply.requestIndex].replyID = cmp.Or(id, cloneString(line["timestamp"]))
	}
	a.latestReply = reply
	return reply
}

func (a *claudeAgent) addRequest(state claudeState, line jsonObject, request Request) {
	if request.StartedAtMs = a.lastInputMs; request.StartedAtMs == 0 {
		request.StartedAtMs = parseTimestampMs(line["timestamp"])
	}
	if len(a.Requests) == 0 && state.history == nil {
		a.addNote("the log starts mid-conversation: earlier messages are missing")
	}
	request.Provider = "anthropic"
	request.FollowsCompaction = state.restartNumber > 0 && state.restartNumber != a.restartNumber
	a.restartNumber = state.restartNumber
	a.recordRequest(state.history, request)
}

func (a *claudeAgent) newSplitMessage(role string, previousHistory *history) *splitMessage {
	message := &splitMessage{role: role, history: previousHistory.appendMessage(nil)}
	a.splitMessages = append(a.splitMessages, message)
	return message
}

func (m *splitMessage) addBlocks(blocks []gjson.Result) {
	for _, block := range blocks {
		m.blocks = append(m.blocks, strings.Clone(block.Raw))
	}
}

func (m *splitMessage) mergeBlocks() {
	m.history.message = []byte(`{"role":"` + m.role + `","content":[` + strings.Join(m.blocks, ",") + `]}`)
	m.blocks = nil
}
