package agentlog

import (
	"bytes"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"
)

// maxListedLocations is the maximum number of lines or rows that a note lists.
const maxListedLocations = 5

// corruptionReport counts the lines or rows of a log that could not be parsed.
type corruptionReport struct {
	unit      string
	count     int
	locations []string
}

func (r *corruptionReport) addLocation(position int) {
	if r.count++; r.count <= maxListedLocations {
		r.locations = append(r.locations, r.unit+" "+strconv.Itoa(position))
	}
}

func (r *corruptionReport) String() string {
	locations := strings.Join(r.locations, ", ")
	if r.count > maxListedLocations {
		locations += fmt.Sprintf(" and %d more", r.count-maxListedLocations)
	}
	return "skipped malformed JSON objects in " + locations
}

func (r *corruptionReport) addNoteTo(builders ...*sessionBuilder) {
	for _, builder := range builders {
		if r.count > 0 {
			builder.addNote(r.String())
		}
	}
}

// recoverTrailingRecords returns the complete objects at the end of a corrupt line. An interrupted writer leaves no
// newline, so the next record directly follows the truncated record.
func recoverTrailingRecords(line []byte) (records []gjson.Result) {
	for start := findObjectStart(line); start >= 0; start = findObjectStart(line) {
		prefix := bytes.TrimSpace(line[:start])
		record, err := parseRecord(line[start:])
		// An object after ':', ',' or '[' is more likely a nested value of the truncated record.
		if err != nil || len(prefix) > 0 && strings.IndexByte(":,[", prefix[len(prefix)-1]) >= 0 {
			break
		}
		records, line = append(records, record), prefix
	}
	slices.Reverse(records)
	return records
}

// findObjectStart returns the offset of the opening brace of the object that ends text, or -1.
func findObjectStart(text []byte) int {
	if !bytes.HasSuffix(text, []byte("}")) {
		return -1
	}
	depth, isInString := 0, false
	for index, char := range slices.Backward(text) {
		switch {
		case char == '"':
			backslashCount := index - len(bytes.TrimRight(text[:index], `\`))
			isInString = isInString != (backslashCount%2 == 0)
		case isInString:
		case char == '}':
			depth++
		case char == '{':
			if depth--; depth == 0 {
				return index
			}
		}
	}
	return -1
}
