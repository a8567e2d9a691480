package agentlog

import (
	"cmp"
	"math"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
)

// The content blocks that opencode sends in place of a cleared tool result and of a compaction request.
const (
	opencodeClearedBlock    = `{"type":"text","text":"[Old tool result content cleared]"}`
	opencodeCompactionBlock = `{"type":"text","text":"What did we do so far?"}`
)

// opencodeSession converts opencode's provider-neutral messages to OpenClaw's provider-neutral format. opencode stores
// only the final state of a session, so its own clearing of tool results is replayed by timestamp before each request.
type opencodeSession struct {
	sessionBuilder
	// allEntries has every entry of the session, and entries has the entries of the current history.
	allEntries, entries []*opencodeEntry
	// firstIndexByMessageID maps a message id to the index of its first entry in allEntries.
	firstIndexByMessageID map[string]int
	mutableHistory        mutableHistory
	// pendingClearings lists the tool results that opencode clears later, in ascending order of time.
	pendingClearings []opencodeClearing
	// tailMessageID is the id of the first message that the compaction in progress keeps.
	tailMessageID     string
	followsCompaction bool
}

// opencodeEntry is one message of the history.
type opencodeEntry struct {
	index   int
	message []byte
}

type opencodeClearing struct {
	timestampMs int64
	entry       *opencodeEntry
	message     []byte
}

func newOpencodeSession(name string) *opencodeSession {
	return &opencodeSession{Name: name, Source: SourceOpencode, Format: formatOpenClaw, firstIndexByMessageID: map[string]int{}}
}

func (o *opencodeSession) appendEntry(message []byte) *opencodeEntry {
	entry := &opencodeEntry{len(o.entries), message}
	o.allEntries, o.entries = append(o.allEntries, entry), append(o.entries, entry)
	return entry
}

func (o *opencodeSession) addMessage(id string, info jsonObject, parts []gjson.Result) error {
	if id != "" {
		o.firstIndexByMessageID[id] = len(o.allEntries)
	}
	if info["role"].Str == "user" {
		o.addInput(parts)
		return nil
	}
	// Older opencode releases store all requests of a turn in one message.
	for timestampMs := parseTimestampMs(info["time"].Get("created")); ; timestampMs = 0 {
		end, counts := len(parts), info["tokens"]
		if finishIndex := slices.IndexFunc(parts, func(part gjson.Result) bool { return part.Get("type").Str == "step-finish" }); finishIndex >= 0 {
			end, counts = finishIndex+1, parts[finishIndex].Get("tokens")
		}
		if err := o.addReply(timestampMs, info, counts, parts[:end]); err != nil {
			return err
		}
		if parts = parts[end:]; !slices.ContainsFunc(parts, func(part gjson.Result) bool { return part.Get("type").Str == "step-start" }) {
			return nil
		}
	}
}

func (o *opencodeSession) addInput(parts []gjson.Result) {
	var blocks []string
	for _, part := range parts {
		if part.Get("type").Str == "compaction" {
			blocks, o.tailMessageID = append(blocks, opencodeCompactionBlock), cloneString(part.Get("tail_start_id"))
		}
		blocks = append(blocks, convertOpencodePart(part.Map())...)
	}
	o.appendEntry([]byte(`{"role":"user","content":[` + strings.Join(blocks, ",") + `]}`))
}

func (o *opencodeSession) addReply(timestampMs int64, info jsonObject, counts gjson.Result, parts []gjson.Result) (err error) {
	for ; len(o.pendingClearings) > 0 && o.pendingClearings[0].timestampMs <= timestampMs; o.pendingClearings = o.pendingClearings[1:] {
		o.pendingClearings[0].entry.message = o.pendingClearings[0].message
		o.mutableHistory.invalidateFrom(o.pendingClearings[0].entry.index)
	}
	requestHistory, err := o.mutableHistory.buildHistory(&o.sessionBuilder, len(o.entries), func(i int) [][]byte { return [][]byte{o.entries[i].message} })
	if err != nil {
		return err
	}
	isSummary := info["summary"].Type == gjson.True && requestHistory != nil
	if isSummary { // A summary request sends the history as a single text, which cannot be pruned.
		requestHistory = (*history)(nil).appendMessage(requestHistory.message)
	}
	usage := buildExclusiveUsage(parseTokenCount(counts.Get("input")), parseTokenCount(counts.Get("cache.read")), parseTokenCount(counts.Get("cache.write")), parseTokenCount(counts.Get("output")))
	hasFailed := usage.PromptTokens == 0 && (info["error"].Exists() || len(parts) == 0)
	o.recordRequest(requestHistory, Request{StartedAtMs: timestampMs, HasFailed: hasFailed, FollowsCompaction: o.followsCompaction, Provider: cloneString(info["providerID"]), Model: cloneString(info["modelID"]), Usage: usage})
	o.exchanges[len(o.exchanges)-1].replyID, o.followsCompaction = strings.Clone(info["time"].Get("created").Raw), false
	if hasFailed {
		return nil
	}
	var blocks []string
	for _, part := range parts {
		blocks = append(blocks, convertOpencodePart(part.Map())...)
	}
	o.recordReply(requestHistory.appendMessage(o.appendEntry([]byte(`{"role":"assistant","content":[` + strings.Join(blocks, ",") + `]}`)).message))
	for _, part := range parts {
		if part.Get("type").Str == "tool" {
			o.addResult(part.Map())
		}
	}
	if isSummary {
		return o.applyCompaction()
	}
	return nil
}

func (o *opencodeSession) addResult(part jsonObject) {
	state := part["state"].Map()
	fields := jsonObject{"toolCallId": part["callID"], "toolName": part["tool"], "isError": gjson.Parse("false")}
	output := state["output"]
	if state["status"].Str != "completed" {
		output, fields["isError"] = state["error"], gjson.Parse("true")
	}
	buildResultMessage := func(blocks ...string) []byte {
		fields["content"] = gjson.Parse("[" + strings.Join(blocks, ",") + "]")
		return buildMessage("toolResult", fields, "toolCallId", "toolName", "isError", "content")
	}
	blocks := convertOpencodePart(jsonObject{"type": gjson.Parse(`"text"`), "text": output})
	for _, attachment := range listElements(state["attachments"]) {
		blocks = append(blocks, convertOpencodePart(attachment.Map())...)
	}
	entry := o.appendEntry(buildResultMessage(blocks...))
	if timestampMs := parseTimestampMs(state["time"].Get("compacted")); timestampMs > 0 {
		insertIndex, _ := slices.BinarySearchFunc(o.pendingClearings, timestampMs+1, func(clearing opencodeClearing, timestampMs int64) int {
			return cmp.Compare(clearing.timestampMs, timestampMs)
		})
		o.pendingClearings = slices.Insert(o.pendingClearings, insertIndex, opencodeClearing{timestampMs, entry, buildResultMessage(opencodeClearedBlock)})
	}
}

// applyCompaction replaces the history with the summary request, the summary and the kept tail, in that order.
func (o *opencodeSession) applyCompaction() error {
	// The last two entries are the summary request and the summary.
	summaryRequestIndex := len(o.allEntries) - 2
	tailIndex, found := o.firstIndexByMessageID[o.tailMessageID]
	if !found || tailIndex > summaryRequestIndex {
		tailIndex = summaryRequestIndex
	}
	for _, entry := range o.entries {
		entry.index = math.MaxInt
	}
	o.entries, o.followsCompaction = slices.Concat(o.allEntries[summaryRequestIndex:], o.allEntries[tailIndex:summaryRequestIndex]), true
	for i, entry := range o.entries {
		if err := o.countRescan(); err != nil {
			return err
		}
		entry.index = i
	}
	o.mutableHistory.invalidateFrom(0)
	return nil
}

// convertOpencodePart returns the content blocks that part contributes to the model's input, excluding a tool result.
func convertOpencodePart(part jsonObject) []string {
	switch kind := part["type"].Str; {
	case kind == "text" && part["text"].Type == gjson.String && !part["ignored"].Bool():
		return []string{`{"type":"text","text":` + part["text"].Raw + `}`}
	case kind == "reasoning":
		return []string{buildObject(jsonObject{
			"type": gjson.Parse(`"thinking"`), "thinking": part["text"], "thinkingSignature": part["metadata"].Get("anthropic.signature"),
		}, "type", "thinking", "thinkingSignature")}
	case kind == "tool":
		return []string{buildObject(jsonObject{
			"type": gjson.Parse(`"toolCall"`), "id": part["callID"], "name": part["tool"], "arguments": part["state"].Get("input"),
		}, "type", "id", "name", "arguments")}
	case kind == "file" && strings.HasPrefix(part["mime"].Str, "image/"):
		return []string{buildObject(jsonObject{"type": gjson.Parse(`"image"`), "mimeType": part["mime"], "data": part["url"]}, "type", "mimeType", "data")}
	}
	return nil
}
