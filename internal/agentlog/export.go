package agentlog

import (
	"cmp"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
)

// exportReader reads the events.jsonl of an OpenClaw export bundle. Its transcript events are the entries of one branch
// in a different envelope.
type exportReader struct {
	name    string
	entries []exportEntry
}

type exportEntry struct {
	sequence float64
	fields   jsonObject
}

func isExportEvent(record jsonObject) bool {
	return record["traceSchema"].Str == "openclaw-trajectory"
}

func (e *exportReader) addRecord(_ gjson.Result, event jsonObject) error {
	if event["source"].Str != "transcript" || !event["data"].IsObject() {
		return nil
	}
	kind, isEntry := strings.CutPrefix(event["type"].Str, "session.")
	fields := event["data"].Map()
	if !isEntry {
		if kind = "message"; !fields["message"].Exists() {
			return nil
		}
	}
	fields["type"] = gjson.Result{Type: gjson.String, Str: kind}
	fields["id"], fields["timestamp"] = event["entryId"], event["ts"]
	e.entries = append(e.entries, exportEntry{event["sourceSeq"].Num, fields})
	return nil
}

func (e *exportReader) finishBuilders() ([]*sessionBuilder, error) {
	// The bundle is sorted by time, which may differ from transcript order.
	slices.SortStableFunc(e.entries, func(a, b exportEntry) int { return cmp.Compare(a.sequence, b.sequence) })
	transcript := newPiReader(e.name, SourceOpenClawExport)
	transcript.addNote("an export contains only the active branch, with secrets, paths and image data redacted: sizes can differ from the original")
	for i, entry := range e.entries {
		if err := transcript.addRecord(gjson.Result{}, entry.fields); err != nil {
			return nil, err
		}
		e.entries[i].fields = nil
	}
	return transcript.finishBuilders()
}
