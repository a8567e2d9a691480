package agentlog

import (
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"
)

// claudeState is the state of a conversation after one line of the log.
type claudeState struct {
	agent   *claudeAgent
	history *history
	// reply is the latest reply among the line and its ancestors.
	reply *claudeReply
	// restartNumber identifies the latest compaction or new root among the line and its ancestors. Numbers start at 1.
	restartNumber int
}

// claudeReader reads a Claude Code log: a tree of lines, linked by uuid and parentUuid, from the main agent and its
// sub-agents. Each line is applied to the claudeState of its parent, and the result is stored in stateByUUID. A message
// can span several lines, so message texts are assembled only in finishBuilders.
type claudeReader struct {
	name        string
	stateByUUID map[string]claudeState
	// agents has the main agent at index 0.
	agents        []*claudeAgent
	agentsByID    map[string]*claudeAgent
	lastSubAgent  *claudeAgent
	sessionID     string
	restartCount  int
	segment       preservedSegment
	pendingCopies []messageCopy
}

// messageCopy is a copy that is deferred to the end of the log, when the text of a splitMessage is complete.
type messageCopy struct{ source, target *history }

// preservedSegment identifies the lines, from headUUID to tailUUID, that a compaction keeps after the line anchorUUID.
type preservedSegment struct{ headUUID, tailUUID, anchorUUID string }

func isClaudeLine(record jsonObject) bool {
	if isOneOf(record["type"], "user", "assistant") && record["message"].IsObject() {
		return true
	}
	return record["parentUuid"].Exists() || record["leafUuid"].Exists() || record["type"].Str == "file-history-snapshot"
}

func newClaudeReader(name string) *claudeReader {
	return &claudeReader{
		name:        name,
		stateByUUID: map[string]claudeState{},
		agents:      []*claudeAgent{newClaudeAgent(name)},
		agentsByID:  map[string]*claudeAgent{},
	}
}

func (c *claudeReader) addRecord(_ gjson.Result, line jsonObject) error {
	uuid := cloneString(line["uuid"])
	// A resumed log repeats earlier lines.
	if _, isDuplicate := c.stateByUUID[uuid]; isDuplicate || uuid == "" && !line["message"].IsObject() {
		return nil
	}
	if c.sessionID == "" {
		c.sessionID = cloneString(line["sessionId"])
	}
	state := c.findParentState(line)
	switch kind := line["type"].Str; {
	case line["subtype"].Str == "compact_boundary":
		state = c.restartConversation(state.agent)
		segment := line["compactMetadata"].Get("preservedSegment").Map()
		c.segment = preservedSegment{cloneString(segment["headUuid"]), cloneString(segment["tailUuid"]), cloneString(segment["anchorUuid"])}
	case kind == "user":
		state = state.agent.addUserLine(state, line)
	case kind == "assistant":
		state = state.agent.addAssistantLine(state, line)
	}
	if uuid != "" && uuid == c.segment.anchorUUID {
		if err := c.restorePreservedSegment(&state); err != nil {
			return err
		}
	}
	if uuid != "" {
		c.stateByUUID[uuid] = state
	}
	state.agent.lastState = state
	return nil
}

func (c *claudeReader) restartConversation(agent *claudeAgent) claudeState {
	c.restartCount++
	return claudeState{agent: agent, restartNumber: c.restartCount}
}

// findParentState returns the state that line extends:
//   - a main agent line with a sub-agent's line as parent extends the main agent's last state;
//   - a sub-agent line with another agent's line as parent inherits only the history;
//   - a user line with a null parent starts a new conversation;
//   - any other line with an unknown parent extends its agent's last state.
func (c *claudeReader) findParentState(line jsonObject) claudeState {
	agent, parent := c.resolveAgent(line), line["parentUuid"]
	state, found := c.stateByUUID[parent.Str]
	switch {
	case found && state.agent != agent && agent == c.agents[0]:
		state = agent.lastState
	case found && state.agent != agent: // A sub-agent that inherits its parent's context.
		return claudeState{agent: agent, history: state.history}
	case found:
	case agent.lastState.history == nil:
		return agent.lastState
	case parent.Exists() && parent.Type == gjson.Null && line["type"].Str == "user":
		return c.restartConversation(agent)
	default:
		if state = agent.lastState; parent.Str != "" {
			agent.addNote(noteBrokenChain)
		}
	}
	// The results of parallel calls are children of sibling lines, and belong to every path through the reply.
	if reply := state.reply; reply != nil && reply.results != nil && state.history == reply.history {
		state.history = reply.results.history
	}
	return state
}

// resolveAgent returns the agent of line, and creates a sub-agent if needed. Sub-agents are identified by agentId or,
// in logs without ids, by their parent chains.
func (c *claudeReader) resolveAgent(line jsonObject) *claudeAgent {
	mainAgent := c.agents[0]
	if !line["isSidechain"].Bool() {
		return mainAgent
	}
	id, parent := cloneString(line["agentId"]), line["parentUuid"].Str
	if parent == "" {
		parent = line["logicalParentUuid"].Str
	}
	agent := c.agentsByID[id]
	if id == "" && parent != "" {
		if agent = c.stateByUUID[parent].agent; agent == nil {
			agent = c.lastSubAgent
		}
	}
	if agent == nil || agent == mainAgent {
		label := id
		if id == "" {
			label = "agent-" + strconv.Itoa(len(c.agents))
		}
		agent = newClaudeAgent(formatSessionName(c.name, label))
		agent.Parent = c.name
		c.agents = append(c.agents, agent)
	}
	if id != "" {
		c.agentsByID[id] = agent
	}
	c.lastSubAgent = agent
	return agent
}

// restorePreservedSegment appends the messages that a compaction kept to state. Later lines may reference either the
// anchor or the tail as their parent.
func (c *claudeReader) restorePreservedSegment(state *claudeState) error {
	head, tail := c.stateByUUID[c.segment.headUUID].history, c.stateByUUID[c.segment.tailUUID].history
	var preservedNodes []*history
	for node := tail; head != nil && node.len() >= head.len(); node = node.previous {
		if err := state.agent.countRescan(); err != nil {
			return err
		}
		preservedNodes = append(preservedNodes, node)
	}
	if len(preservedNodes) == 0 || preservedNodes[len(preservedNodes)-1] != head {
		return nil
	}
	for _, originalNode := range slices.Backward(preservedNodes) {
		state.history = state.history.appendMessage(nil)
		c.pendingCopies = append(c.pendingCopies, messageCopy{originalNode, state.history})
	}
	c.stateByUUID[c.segment.tailUUID] = *state
	return nil
}

func (c *claudeReader) finishBuilders() ([]*sessionBuilder, error) {
	for _, agent := range c.agents {
		for _, message := range agent.splitMessages {
			message.mergeBlocks()
		}
	}
	for _, pendingCopy := range c.pendingCopies {
		pendingCopy.target.message = pendingCopy.source.message
	}
	isSubAgentFile := len(c.agents[0].Requests) == 0 && c.agents[0].lastState.history == nil
	builders := make([]*sessionBuilder, len(c.agents))
	for i, agent := range c.agents {
		if builders[i] = &agent.sessionBuilder; isSubAgentFile && i > 0 {
			agent.Parent = findClaudeMainLog(c.name, c.sessionID)
		}
	}
	if isSubAgentFile && len(builders) == 2 {
		builders[1].Name = c.name
	}
	return builders, nil
}

// findClaudeMainLog returns the path of the main log for the sub-agent log at path. A sub-agent log is in
// SESSION/subagents or, in older Claude Code releases, in the same directory as SESSION.jsonl.
func findClaudeMainLog(path, sessionID string) string {
	extension := ".jsonl"
	if index := strings.LastIndex(filepath.Base(path), extension); index >= 0 {
		extension = filepath.Base(path)[index:]
	}
	for dir := filepath.Dir(path); dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if filepath.Base(dir) == "subagents" && filepath.Dir(dir) != "." {
			return filepath.Dir(dir) + extension
		}
	}
	return filepath.Join(filepath.Dir(path), sessionID+extension)
}
