package report

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/secateur/secateur/internal/textfmt"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/pipeline"
)

var descriptionByCause = map[wire.RollbackCause]string{
	wire.CauseRejected:           "the provider rejected the request",
	wire.CauseOutage:             "a request without the round succeeded during a pool outage",
	wire.CauseCapabilityDisabled: "the session disabled server-side clearing",
	wire.CauseRestored:           "the session was restored",
}

// DescriptionByGroup explains how the sessions of each experiment group are handled.
var DescriptionByGroup = map[pipeline.Group]string{
	pipeline.GroupObserved: "requests are forwarded unchanged; the replacements and decisions below are only simulated",
	pipeline.GroupControl:  "the session is not pruned, and serves as the reference for comparison",
	pipeline.GroupTreated:  "the session is compared with the control group",
}

// FormatEventHeadline returns a one-line summary of event.
func FormatEventHeadline(event *wire.Event) string {
	switch {
	case event.ServerCleared != nil:
		return fmt.Sprintf("the provider cleared %d results (%s tokens)",
			event.ServerCleared.ToolUses, humanize.Comma(event.ServerCleared.InputTokens))
	case event.Cause == wire.CauseUnchangedFile:
		return fmt.Sprintf("restored %d results: the client referred the model to a file that round %d had removed", len(event.Results)+event.OmittedResultCount, event.Round)
	case event.Cause != "":
		return fmt.Sprintf("rolled back round %d: %s", event.Round, cmp.Or(descriptionByCause[event.Cause], textfmt.EscapeLine(string(event.Cause))))
	case event.IsRollback:
		return fmt.Sprintf("rolled back the round of request %s, which never reached the model", textfmt.EscapeLine(event.RequestID))
	}
	countByAction := map[string]int{}
	for _, result := range event.Results {
		countByAction[result.Action]++
	}
	parts := []string{FormatSizeChange(event.CharsBefore, event.CharsAfter)}
	for _, action := range slices.Sorted(maps.Keys(countByAction)) {
		parts = append(parts, fmt.Sprintf("%d %s", countByAction[action], textfmt.EscapeLine(action)))
	}
	if event.OmittedResultCount > 0 {
		parts = append(parts, fmt.Sprintf("%d not listed", event.OmittedResultCount))
	}
	if event.AgedMediaCount > 0 {
		parts = append(parts, fmt.Sprintf("%d with media removed", event.AgedMediaCount))
	}
	if event.Branch != 0 {
		parts = append(parts, fmt.Sprint("on branch ", event.Branch))
	}
	if event.IsOverflow {
		parts = append(parts, "because the prompt was too long")
	} else if event.Payback != nil {
		parts = append(parts, textfmt.EscapeLine(event.Payback.Trigger))
	}
	return strings.Join(parts, ", ")
}

// FormatSettingsChange describes a change of the pool's settings in a header line and one line per changed key.
func FormatSettingsChange(change *wire.SettingsChange) string {
	var text strings.Builder
	fmt.Fprintf(&text, "settings version %d, by %s", change.Version, textfmt.EscapeLine(change.Author))
	if targetVersion := change.RolledBackTo; targetVersion != nil && *targetVersion == 0 {
		text.WriteString(", a rollback to no settings")
	} else if targetVersion != nil {
		fmt.Fprint(&text, ", a rollback to version ", *targetVersion)
	}
	for _, line := range change.Changes {
		text.WriteString("\n  " + textfmt.EscapeLine(line))
	}
	return text.String()
}

// FormatEventResult describes one tool result of an event in one line, which starts with the result's recall ID.
func FormatEventResult(result wire.EventResult) string {
	return textfmt.EscapeLine(fmt.Sprintf("%s  message %-4d %-10s %-10s %s",
		result.ID, result.Index, result.Action, result.Tool, FormatSizeChange(result.CharsBefore, result.CharsAfter)))
}

// FormatSizeChange formats the character counts before and after pruning.
func FormatSizeChange(originalChars, prunedChars int64) string {
	return humanize.Comma(originalChars) + " -> " + humanize.Comma(prunedChars) + " chars"
}
