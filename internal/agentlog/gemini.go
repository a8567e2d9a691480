package agentlog

import (
	"cmp"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
)

// geminiReader reads a Gemini CLI log. The log is one object with all messages or, in later Gemini CLI releases, a
// sequence of lines that add a message, replace a message with the same id, or modify the message list.
type geminiReader struct {
	sessionBuilder
	entries        []*geminiEntry
	entryByID      map[string]*geminiEntry
	mutableHistory mutableHistory
	// lastInputMs is the timestamp of the latest user message or tool result, which is the start time of the next
	// request.
	lastInputMs       int64
	followsCompaction bool
}

type geminiEntry struct {
	// index is the position in geminiReader.entries and requestIndex is the position in Requests. Each is -1 if the
	// entry is not in that list.
	index, requestIndex int
	isFromModel         bool
	message             []byte
	// hasToolResults is set if message contains tool results. A reply that no such entry follows supplies its tool
	// results from the results field.
	hasToolResults bool
	results        []byte
}

func isGeminiRecord(record jsonObject) bool {
	if isHeader := record["sessionId"].Exists() && record["projectHash"].Exists(); isHeader {
		return true
	}
	return record["id"].Exists() && record["content"].Exists() && isOneOf(record["type"], "user", "gemini") && !record["role"].Exists()
}

func newGeminiReader(name string) *geminiReader {
	return &geminiReader{Name: name, Source: SourceGeminiCLI, Format: formatGemini, entryByID: map[string]*geminiEntry{}}
}

func (g *geminiReader) finishBuilders() ([]*sessionBuilder, error) {
	return []*sessionBuilder{&g.sessionBuilder}, nil
}

func (g *geminiReader) addRecord(_ gjson.Result, record jsonObject) error {
	switch {
	case record["$rewindTo"].Exists():
		keptCount := 0
		if targetEntry := g.entryByID[record["$rewindTo"].Str]; targetEntry != nil {
			keptCount = max(targetEntry.index, 0)
		}
		g.truncateEntries(keptCount)
	case record["$patch"].IsObject():
		return g.applyPatch(record["$patch"])
	case record["type"].Exists():
		return g.addMessage(record)
	case record["kind"].Str == "subagent":
		g.Parent = findGeminiMainLog(g.Name)
	}
	messages, initialCount := record["messages"], len(g.entries)
	if replacement := record["$set"].Get("messages"); replacement.IsArray() {
		messages = replacement
		g.truncateEntries(0)
	}
	for _, message := range listElements(messages) {
		if err := g.addMessage(message.Map()); err != nil {
			return err
		}
	}
	g.followsCompaction = g.followsCompaction || len(g.entries) < initialCount
	return nil
}

func (g *geminiReader) truncateEntries(keptCount int) {
	for _, entry := range g.entries[keptCount:] {
		entry.index = -1
	}
	g.entries = g.entries[:keptCount]
	g.mutableHistory.invalidateFrom(keptCount - 1)
}

func (g *geminiReader) attachEntry(entry *geminiEntry) {
	if entry.index < 0 {
		entry.index, g.entries = len(g.entries), append(g.entries, entry)
	}
	g.mutableHistory.invalidateFrom(entry.index - 1)
}

func (g *geminiReader) addMessage(fields jsonObject) error {
	if !isOneOf(fields["type"], "user", "gemini") { // other types are UI notices
		return nil
	}
	id := cloneString(fields["id"])
	entry := g.entryByID[id]
	if entry == nil || id == "" {
		entry = &geminiEntry{index: -1, requestIndex: -1, isFromModel: fields["type"].Str == "gemini"}
		g.entryByID[id] = entry
		// A message that the agent itself inserts into the history, such as a summary, has an array of parts and no
		// model.
		if entry.isFromModel && (fields["model"].Exists() || fields["tokens"].IsObject() || !fields["content"].IsArray()) {
			requestHistory, err := g.mutableHistory.buildHistory(&g.sessionBuilder, len(g.entries), g.listEntryMessages)
			if err != nil {
				return err
			}
			entry.requestIndex = len(g.Requests)
			g.recordRequest(requestHistory, Request{StartedAtMs: cmp.Or(g.lastInputMs, parseTimestampMs(fields["timestamp"])), FollowsCompaction: g.followsCompaction, Provider: "google"})
			g.exchanges[entry.requestIndex].replyID, g.lastInputMs, g.followsCompaction = id, 0, false
		}
	}
	if g.attachEntry(entry); entry.isFromModel {
		g.setReply(entry, fields)
	} else {
		entry.setInput(fields["content"])
		g.lastInputMs = parseTimestampMs(fields["timestamp"])
	}
	return nil
}

func (e *geminiEntry) setInput(content gjson.Result) {
	e.message, e.hasToolResults = buildGeminiMessage("user", parseGeminiParts(content)), content.Get("#.functionResponse|0").Exists()
}

func (g *geminiReader) setReply(entry *geminiEntry, fields jsonObject) {
	parts, results := parseGeminiParts(fields["content"]), []string(nil)
	hasCalls := fields["content"].Get("#.functionCall|0").Exists()
	for _, callValue := range listElements(fields["toolCalls"]) {
		call := callValue.Map()
		if !hasCalls {
			parts = append(parts, `{"functionCall":`+buildObject(call, "id", "name", "args")+`}`)
		}
		if result := call["result"]; result.Type == gjson.String {
			call["response"] = gjson.Parse(`{"output":` + result.Raw + `}`)
			results = append(results, `{"functionResponse":`+buildObject(call, "id", "name", "response")+`}`)
		} else {
			// Each parallel call may list the results of all calls, so deduplicate the parts.
			results = append(results, slices.DeleteFunc(parseGeminiParts(result), func(part string) bool { return slices.Contains(results, part) })...)
		}
		g.lastInputMs = max(g.lastInputMs, parseTimestampMs(call["timestamp"]))
	}
	if entry.message, entry.results = buildGeminiMessage("model", parts), nil; len(results) > 0 {
		entry.results = buildGeminiMessage("user", results)
	}
	if entry.requestIndex < 0 {
		return
	}
	request, exchange := &g.Requests[entry.requestIndex], &g.exchanges[entry.requestIndex]
	request.Model, exchange.replyHistory = cmp.Or(cloneString(fields["model"]), request.Model), exchange.requestHistory.appendMessage(entry.message)
	if counts := fields["tokens"].Map(); parseTokenCount(counts["input"]) > 0 {
		request.Usage = buildInclusiveUsage(parseTokenCount(counts["input"]), parseTokenCount(counts["cached"]), 0, parseTokenCount(counts["output"]))
	}
}

func (g *geminiReader) listEntryMessages(index int) [][]byte {
	entry := g.entries[index]
	if entry.results == nil || index+1 < len(g.entries) && g.entries[index+1].hasToolResults {
		return [][]byte{entry.message}
	}
	return [][]byte{entry.message, entry.results}
}

// applyPatch applies content updates, removals and reordering. It ignores updates to replies, because a resumed session
// only rewrites replies in a different layout.
func (g *geminiReader) applyPatch(patch gjson.Result) error {
	for _, update := range append(listElements(patch.Get("updates")), patch) {
		entry := g.entryByID[update.Get("id").Str]
		if isAttachedInput := entry != nil && entry.index >= 0 && !entry.isFromModel; isAttachedInput && update.Get("content").Exists() {
			entry.setInput(update.Get("content"))
			g.attachEntry(entry)
		}
	}
	removedIDs, orderedIDs := listElements(patch.Get("removeIds")), listElements(patch.Get("orderIds"))
	if len(removedIDs)+len(orderedIDs) == 0 {
		return nil
	}
	previousEntries, detachedEntries := slices.Clone(g.entries), map[*geminiEntry]bool{}
	for _, id := range slices.Concat(removedIDs, orderedIDs) {
		detachedEntries[g.entryByID[id.Str]] = true
	}
	g.truncateEntries(0)
	for _, entry := range previousEntries {
		if err := g.countRescan(); err != nil {
			return err
		}
		if !detachedEntries[entry] {
			g.attachEntry(entry)
		}
	}
	for _, id := range orderedIDs {
		if entry := g.entryByID[id.Str]; entry != nil {
			g.attachEntry(entry)
		}
	}
	g.followsCompaction = g.followsCompaction || len(removedIDs) > 0
	return nil
}

// parseGeminiParts returns the JSON parts of content, which is a string, a part, or an array of either.
func parseGeminiParts(content gjson.Result) (parts []string) {
	for _, part := range content.Array() {
		if part.IsObject() {
			parts = append(parts, part.Raw)
		} else if part.Type == gjson.String && part.Str != "" {
			parts = append(parts, `{"text":`+part.Raw+`}`)
		}
	}
	return parts
}

func buildGeminiMessage(role string, parts []string) []byte {
	return []byte(`{"role":"` + role + `","parts":[` + strings.Join(parts, ",") + `]}`)
}

// findGeminiMainLog returns the path of the main log for the sub-agent log at path, whose directory is named after the
// session id.
func findGeminiMainLog(path string) string {
	const idPrefixLength = 8 // the number of session id characters in the main log's file name
	dir := filepath.Dir(path)
	id := filepath.Base(dir)
	siblings, _ := os.ReadDir(filepath.Dir(dir)) // on error, no parent log is found
	for _, sibling := range siblings {
		if strings.Contains(sibling.Name(), "-"+id[:min(len(id), idPrefixLength)]+".json") {
			return filepath.Join(filepath.Dir(dir), sibling.Name())
		}
	}
	return dir
}
