package agentlog

import (
	"slices"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"
)

const noteBrokenChain = "some entries reference a parent that is not in the log, and were attached to the preceding entry"

// piEntry is a node of the tree that pi and OpenClaw record.
type piEntry struct {
	parent *piEntry
	depth  int
	// message is the message that the entry adds to the history, or nil.
	message []byte
	// history is the history of a request made directly after the entry.
	history *history
	// lastRestart is the latest compaction or reset among the entry and its ancestors.
	lastRestart *piEntry
}

// piReader reads pi and OpenClaw logs. Entries form a tree through parentId. Each entry extends its parent's history,
// except that a compaction or reset builds a new history from the messages that it keeps.
type piReader struct {
	sessionBuilder
	entryByID map[string]*piEntry
	// entryByIndex supports the old log layout, which has no entry ids.
	entryByIndex []*piEntry
	root         *piEntry
	leaf         *piEntry
	// lastRestart is the piEntry.lastRestart of the latest request.
	lastRestart *piEntry
}

func isPiEntry(record jsonObject) bool {
	switch record["type"].Str {
	case "session":
		return record["id"].Exists() || record["version"].Exists()
	case "message":
		return record["message"].IsObject()
	}
	return false
}

func newPiReader(name, source string) *piReader {
	root := &piEntry{}
	return &piReader{
		Name: name, Source: source, Format: formatOpenClaw,
		entryByID: map[string]*piEntry{},
		root:      root,
		leaf:      root,
	}
}

func (p *piReader) finishBuilders() ([]*sessionBuilder, error) {
	return []*sessionBuilder{&p.sessionBuilder}, nil
}

func (p *piReader) addRecord(_ gjson.Result, fields jsonObject) error {
	id := cloneString(fields["id"])
	if _, isDuplicate := p.entryByID[id]; isDuplicate {
		return nil
	}
	if p.Source == SourcePi && isOpenClawEntry(fields) {
		p.Source = SourceOpenClaw
	}
	parent := p.resolveEntry(fields["parentId"])
	entry := &piEntry{parent: parent, depth: parent.depth + 1, history: parent.history, lastRestart: parent.lastRestart}
	switch fields["type"].Str {
	case "session":
		entry, p.entryByIndex = p.root, nil
	case "leaf":
		p.setLeaf(id, p.resolveEntry(fields["targetId"]))
		return nil
	case "message":
		entry.message = p.processMessage(parent, fields)
	case "custom_message":
		entry.message = buildPiMessage("custom", fields, "customType", "content", "display")
	case "branch_summary":
		entry.message = buildPiMessage("branchSummary", fields, "summary", "fromId")
	case "compaction", "reset":
		if err := p.applyRestart(entry, fields); err != nil {
			return err
		}
	}
	if entry.message != nil {
		entry.history = entry.history.appendMessage(entry.message)
	}
	p.setLeaf(id, entry)
	return nil
}

func (p *piReader) setLeaf(id string, entry *piEntry) {
	if id != "" {
		p.entryByID[id] = entry
	}
	p.entryByIndex, p.leaf = append(p.entryByIndex, entry), entry
}

func isOpenClawEntry(fields jsonObject) bool {
	customType := fields["customType"].Str
	return customType == "model-snapshot" || strings.HasPrefix(customType, "openclaw") || fields["version"].Num >= 4
}

func (p *piReader) resolveEntry(id gjson.Result) *piEntry {
	if entry, found := p.entryByID[id.Str]; found {
		return entry
	}
	if id.Exists() && id.Type == gjson.Null {
		return p.root
	}
	if id.Exists() && p.leaf != p.root {
		p.addNote(noteBrokenChain)
	}
	return p.leaf
}

// processMessage returns the message that entry adds to the history, or nil. For a reply it also records the request.
func (p *piReader) processMessage(parent *piEntry, entry jsonObject) []byte {
	message := entry["message"]
	if !message.IsObject() {
		return nil
	}
	fields := message.Map()
	if fields["role"].Str == "assistant" {
		// OpenClaw logs copies of the messages that it delivered to a channel as assistant messages with provider
		// "openclaw".
		if fields["provider"].Str == "openclaw" && isOneOf(fields["model"], "delivery-mirror", "gateway-injected") {
			return nil
		}
		request := parsePiRequest(fields)
		if request.StartedAtMs == 0 {
			request.StartedAtMs = parseTimestampMs(entry["timestamp"])
		}
		request.FollowsCompaction = parent.lastRestart != nil && parent.lastRestart != p.lastRestart
		p.lastRestart = parent.lastRestart
		p.recordRequest(parent.history, request)
		p.exchanges[len(p.exchanges)-1].replyID = strconv.FormatInt(request.StartedAtMs, 10)
		p.recordReply(parent.history.appendMessage(stripPiDetails(message, fields)))
	}
	if fields["excludeFromContext"].Bool() {
		return nil
	}
	return stripPiDetails(message, fields)
}

// stripPiDetails returns message without its "details" member, which is shown only in the UI.
func stripPiDetails(message gjson.Result, fields jsonObject) []byte {
	if fields["details"].Exists() {
		return removeMember(message, "details")
	}
	return []byte(message.Raw)
}

func parsePiRequest(reply jsonObject) Request {
	counts, cost := reply["usage"].Map(), reply["usage"].Get("cost").Map()
	usage := buildExclusiveUsage(parseTokenCount(counts["input"]), parseTokenCount(counts["cacheRead"]), parseTokenCount(counts["cacheWrite"]), parseTokenCount(counts["output"]))
	usage.CacheWrite1hTokens = min(parseTokenCount(counts["cacheWrite1h"]), usage.CacheWriteTokens)
	for _, costKey := range []string{"input", "cacheRead", "cacheWrite"} {
		// Routers log a negative cost if the price is unknown.
		usage.InputCost += min(parsePositiveNumber(cost[costKey]), maxTokens)
	}
	return Request{
		StartedAtMs: parseTimestampMs(reply["timestamp"]),
		HasFailed:   usage.PromptTokens == 0 && isOneOf(reply["stopReason"], "error", "aborted"),
		Provider:    cloneString(reply["provider"]),
		Model:       cloneString(reply["model"]),
		Usage:       usage,
	}
}

// buildPiMessage is like buildMessage, and adds the entry's timestamp in Unix ms, the unit that pi messages use.
func buildPiMessage(role string, entry jsonObject, names ...string) []byte {
	entry["timestamp"] = gjson.Parse(strconv.FormatInt(parseTimestampMs(entry["timestamp"]), 10))
	return buildMessage(role, entry, append(names, "timestamp")...)
}

// applyRestart sets the history of a compaction or reset entry: the summary, if any, followed by the kept messages.
func (p *piReader) applyRestart(entry *piEntry, fields jsonObject) error {
	keptMessages, err := p.collectKeptMessages(entry.parent, p.findFirstKeptEntry(fields))
	if err != nil {
		return err
	}
	entry.lastRestart, entry.history = entry, nil
	if fields["type"].Str == "compaction" {
		entry.history = entry.history.appendMessage(buildPiMessage("compactionSummary", fields, "summary", "tokensBefore"))
	} else {
		keptMessages = filterConversationMessages(keptMessages)
	}
	for _, message := range keptMessages {
		entry.history = entry.history.appendMessage(message)
	}
	return nil
}

func (p *piReader) findFirstKeptEntry(fields jsonObject) *piEntry {
	if index := fields["firstKeptEntryIndex"]; index.Type == gjson.Number && index.Num >= 0 && index.Num < float64(len(p.entryByIndex)) {
		return p.entryByIndex[int(index.Num)]
	}
	return p.entryByID[fields["firstKeptEntryId"].Str]
}

// collectKeptMessages returns the messages from firstEntry to lastEntry, or nil if firstEntry is on another branch.
func (p *piReader) collectKeptMessages(lastEntry, firstEntry *piEntry) ([][]byte, error) {
	var keptMessages [][]byte
	for entry := lastEntry; firstEntry != nil && entry != nil && entry.depth >= firstEntry.depth; entry = entry.parent {
		if err := p.countRescan(); err != nil {
			return nil, err
		}
		if entry.message != nil {
			keptMessages = append(keptMessages, entry.message)
		}
		if entry == firstEntry {
			slices.Reverse(keptMessages)
			return keptMessages, nil
		}
	}
	return nil, nil
}

// filterConversationMessages returns the messages that a reset keeps: user and assistant messages, and the tool results
// whose calls are in those messages.
func filterConversationMessages(messages [][]byte) [][]byte {
	callIDs := map[string]bool{}
	return slices.DeleteFunc(messages, func(message []byte) bool {
		switch gjson.GetBytes(message, "role").Str {
		case "user":
			return false
		case "assistant":
			for _, id := range gjson.GetBytes(message, `content.#(type=="toolCall")#.id`).Array() {
				callIDs[id.Str] = true
			}
			return false
		case "toolResult":
			return !callIDs[gjson.GetBytes(message, "toolCallId").Str]
		}
		return true
	})
}
