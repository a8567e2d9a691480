package format

import (
	"fmt"
	"slices"

	"github.com/secateur/secateur/internal/jsonspan"
)

// maxUncountedReplyBytes is the size up to which an uncounted assistant message is too small to affect a decision.
const maxUncountedReplyBytes = 1000

// The warnings for content that OpenClaw's pruner, and so the openclaw format, does not count.
const (
	uncountedResultWarning = `in the "openclaw" format a result whose content is a string, or has no text or image block, ` +
		`counts as 0 characters and is never trimmed, as in OpenClaw; send content as [{"type":"text","text":"..."}]`
	uncountedReplyWarning = `in the "openclaw" format an assistant message whose content is a string counts as 0 characters, as in OpenClaw; ` +
		`send content as [{"type":"text","text":"..."}], or set format`
)

// DescribeMismatches returns warnings for the messages that this format parses incorrectly. The messages must be valid
// JSON. A warning contains no message content and no index, so that a log can deduplicate it. A suggested format name
// ends with formatSuffix.
func (s *Spec) DescribeMismatches(messages [][]byte, formatSuffix string) (warnings []string) {
	var message indexedObject
	for _, text := range messages {
		message = indexObject(jsonspan.ParseRoot(text))
		if !s.hasSignature(&message) {
			if index := slices.IndexFunc(specs, func(otherSpec *Spec) bool { return otherSpec != s && otherSpec.hasSignature(&message) }); index >= 0 {
				// Any other warning is a consequence of this one.
				return []string{fmt.Sprintf("messages in the %q format were read as %q, so their results are not pruned; set format to %q",
					specs[index].name, s.name, string(specs[index].name)+formatSuffix)}
			}
		}
		if warning := s.describeUncountedContent(&message); warning != "" && !slices.Contains(warnings, warning) {
			warnings = append(warnings, warning)
		}
	}
	return warnings
}

// describeUncountedContent returns the warning for a message, or "" if its content is counted.
func (s *Spec) describeUncountedContent(message *indexedObject) string {
	content := message.get("content")
	switch role := message.get("role").Text(); {
	case !slices.Contains(s.roles, role):
		return fmt.Sprintf("a message has no role that the %q format reads, so its content is neither counted nor pruned; set format, or use one of the roles %q", s.name, s.roles)
	case !s.followsOpenClaw:
	case role == "toolResult":
		if isEmpty := !isSet(content) || len(content.Raw()) <= len(`""`); !isEmpty && !hasBlockOfType(message, "text", "image") {
			return uncountedResultWarning
		}
	case role == "assistant":
		if len(content.EscapedText()) > maxUncountedReplyBytes {
			return uncountedReplyWarning
		}
	}
	return ""
}

func hasBlockOfType(message *indexedObject, blockTypes ...string) bool {
	for block := range message.get("content").Elements() {
		if slices.ContainsFunc(blockTypes, block.Get("type").Is) {
			return true
		}
	}
	return false
}
