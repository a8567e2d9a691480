package simulate

import (
	"bytes"

	"github.com/secateur/secateur/internal/jsonspan"
	"github.com/secateur/secateur/internal/wire"
)

// textKind classifies a JSON string in a message. All formats use the same few keys, so one traversal handles every
// format.
type textKind uint8

const (
	// kindMetadata covers IDs, signatures, encoded images and other strings that the model does not read as text.
	kindMetadata textKind = iota
	kindProse
	kindArgument
	// kindReplacedText is the text that a file edit expects to find in the file.
	kindReplacedText
)

func (k textKind) classifyMember(key jsonspan.Value) textKind {
	name := string(key.EscapedText())
	if k >= kindArgument {
		switch name {
		case "old_string", "oldString", "oldText", "old_str", "old_text":
			return kindReplacedText
		}
		return k
	}
	switch name {
	case "text", "content", "thinking", "reasoning", "reasoning_content", "summary", "output", "stdout", "stderr", "error", "command":
		return kindProse
	case "input", "arguments", "args", "action", "operation":
		return kindArgument
	}
	return kindMetadata
}

// walkStrings calls visit for each non-metadata string in value, except the strings inside skippedResults.
func walkStrings(value jsonspan.Value, kind textKind, skippedResults []*toolResult, visit func([]byte, textKind)) {
	for _, result := range skippedResults {
		if result.content.From == value.From {
			return
		}
	}
	for key, member := range value.Members() {
		walkStrings(member, kind.classifyMember(key), skippedResults, visit)
	}
	for element := range value.Elements() {
		walkStrings(element, kind, skippedResults, visit)
	}
	if value.Kind() != jsonspan.String || kind == kindMetadata {
		return
	}
	// OpenAI's formats encode arguments as JSON inside a string, and Codex does the same for some results.
	text := value.Bytes()
	isEncodedJSON := kind == kindArgument && bytes.HasPrefix(text, []byte("{")) || bytes.HasPrefix(text, []byte(`{"output":`))
	if isEncodedJSON && jsonspan.Validate(text, wire.MaxNestingDepth) == nil {
		walkStrings(jsonspan.ParseRoot(text), kind, nil, visit)
		return
	}
	visit(text, kind)
}

// scanNonResultTokens visits the rare tokens outside the tool results of m. No round removes these tokens.
func (m *message) scanNonResultTokens(visit func(rareToken)) {
	walkStrings(jsonspan.ParseRoot(m.raw), kindMetadata, m.results, func(text []byte, _ textKind) {
		scanNames(text, visit)
		scanLines(text, visit)
	})
}

// scanUsedTokens calls visit with the rare token of each name in the reply m, and of each line that m edits.
func (m *message) scanUsedTokens(visit func(rareToken)) {
	walkStrings(jsonspan.ParseRoot(m.raw), kindMetadata, m.results, func(text []byte, kind textKind) {
		scanNames(text, visit)
		if kind == kindReplacedText {
			scanLines(text, visit)
		}
		if kind == kindArgument && (bytes.HasPrefix(text, []byte("@@")) || bytes.Contains(text, []byte("*** Begin Patch"))) {
			for line := range bytes.Lines(text) {
				if line[0] == '-' || line[0] == ' ' {
					scanLines(line[1:], visit)
				}
			}
		}
	})
}

func (r *toolResult) scanTokens(visit func(rareToken)) {
	walkStrings(r.content, kindProse, nil, func(text []byte, _ textKind) {
		scanNames(text, visit)
		scanLines(text, visit)
	})
}

func (r *toolResult) extractText() (joinedText []byte) {
	walkStrings(r.content, kindProse, nil, func(text []byte, _ textKind) {
		if len(joinedText) > 0 {
			joinedText = append(joinedText, '\n')
		}
		joinedText = append(joinedText, text...)
	})
	return joinedText
}
