package agentlog

import (
	"slices"
	"strings"
	"time"

	"github.com/tidwall/gjson"
)

// Log formats change with every agent release, so the helpers in this file treat a field of an unexpected type as
// absent instead of failing the file.

// jsonObject maps the member names of a JSON object to their values.
type jsonObject map[string]gjson.Result

// maxTokens caps token counts so that sums of corrupt values cannot overflow.
const maxTokens = 1 << 28

// maxTimestampMs is the start of the year 10000 in Unix ms.
const maxTimestampMs = 253_402_300_800_000

// A numeric timestamp in this range is interpreted as Unix seconds: the range covers the years 2017 to 2096 in seconds,
// but only a few weeks of 1970 in milliseconds.
const minTimestampSeconds, maxTimestampSeconds = 1.5e9, 4e9

// cloneString returns a copy of the string in value. A substring would retain the entire log line in memory.
func cloneString(value gjson.Result) string {
	return strings.Clone(value.Str)
}

// parsePositiveNumber returns value as a positive number, or 0. It accepts quoted numbers, which some exports contain.
func parsePositiveNumber(value gjson.Result) float64 {
	if number := value.Float(); number > 0 && value.Type != gjson.True {
		return number
	}
	return 0
}

func parseTokenCount(value gjson.Result) int {
	return int(min(parsePositiveNumber(value), maxTokens))
}

// parseTimestampMs converts a timestamp in Unix ms, Unix seconds or ISO 8601 to Unix ms. It returns 0 for an invalid
// value.
func parseTimestampMs(value gjson.Result) int64 {
	for _, layout := range []string{time.RFC3339, "2006-01-02T15:04:05Z0700"} {
		if timestamp, err := time.Parse(layout, strings.Replace(value.Str, " ", "T", 1)); err == nil {
			return max(timestamp.UnixMilli(), 0)
		}
	}
	switch number := parsePositiveNumber(value); {
	case number > maxTimestampMs:
		return 0
	case minTimestampSeconds <= number && number < maxTimestampSeconds:
		return int64(number * 1000)
	default:
		return int64(number)
	}
}

// listElements returns the elements of a JSON array, or nil for any other value.
func listElements(list gjson.Result) []gjson.Result {
	if !list.IsArray() {
		return nil
	}
	return list.Array()
}

// removeMember returns the JSON text of the object value without the member name.
func removeMember(value gjson.Result, name string) []byte {
	var members []string
	value.ForEach(func(key, member gjson.Result) bool {
		if key.Str != name {
			members = append(members, key.Raw+":"+member.Raw)
		}
		return true
	})
	return []byte("{" + strings.Join(members, ",") + "}")
}

// buildObject returns a JSON object with the members of entry that names lists. Absent members are omitted.
func buildObject(entry jsonObject, names ...string) string {
	var members []string
	for _, name := range names {
		if value := entry[name]; value.Exists() {
			members = append(members, `"`+name+`":`+value.Raw)
		}
	}
	return "{" + strings.Join(members, ",") + "}"
}

// buildMessage is like buildObject, and prepends a "role" member.
func buildMessage(role string, entry jsonObject, names ...string) []byte {
	members := buildObject(entry, names...)[1:]
	if members != "}" {
		members = "," + members
	}
	return []byte(`{"role":"` + role + `"` + members)
}

func isOneOf(value gjson.Result, choices ...string) bool {
	return slices.Contains(choices, value.Str)
}
