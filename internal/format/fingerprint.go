package format

import (
	"bytes"
	"iter"

	"github.com/secateur/secateur/internal/jsonspan"
)

// maxPreambleMessages limits the leading messages that are searched for text that identifies the client.
const maxPreambleMessages = 4

// IteratePreamble yields the texts that precede the first assistant message, starting with the system prompt.
func (r *Request) IteratePreamble() iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		if !yield(extractText(r.Spec.getSystemPrompt(r))) {
			return
		}
		for i, traits := range r.Traits[:min(maxPreambleMessages, len(r.Traits))] {
			if traits.flags&(isUserMessage|isSystemMessage) == 0 || !yield(extractText(r.parseMessageAt(i).Get(r.Spec.contentKey))) {
				return
			}
		}
	}
}

// systemPromptPrefixBytes is short enough to exclude the dates and runtime state at the end of system prompts.
const systemPromptPrefixBytes = 256

// ExtractSystemPromptPrefix returns a prefix of the system prompt's last block, which differs between agents. The first
// block is unsuitable because it may change with every request.
func (r *Request) ExtractSystemPromptPrefix() []byte {
	prompt := r.Spec.getSystemPrompt(r)
	if !isSet(prompt) && r.findFirstMessage(isSystemMessage) == 0 {
		prompt = r.parseMessageAt(0).Get(r.Spec.contentKey)
	}
	lastText := prompt
	for block := range prompt.Elements() {
		if !isSet(block.Get(cachePointKey)) {
			lastText = block.Get("text")
		}
	}
	if lastText.Kind() != jsonspan.String {
		return nil
	}
	text := lastText.EscapedText()
	return text[:min(len(text), systemPromptPrefixBytes)]
}

// FindFirstPrompt returns the text of the first user message.
func (r *Request) FindFirstPrompt() []byte {
	if i := r.findFirstMessage(isUserMessage); i >= 0 {
		return extractText(r.parseMessageAt(i).Get(r.Spec.contentKey))
	}
	return nil
}

// ToolUse is a tool call with the text of its result.
type ToolUse struct {
	ID, Name, Input, Result []byte
}

// FindFirstToolUse returns the first tool result with its call, or false if the history has no result.
func (r *Request) FindFirstToolUse() (ToolUse, bool) {
	resultIndex := r.findFirstMessage(hasResult)
	if resultIndex < 0 {
		return ToolUse{}, false
	}
	id, content := r.Spec.findResult(r.parseMessageAt(resultIndex))
	toolUse := ToolUse{ID: id.Bytes(), Result: extractText(content)}
	for i := resultIndex - 1; i >= 0 && r.Traits[i].flags&isUserMessage == 0; i-- {
		if call, found := r.Spec.findCall(r.parseMessageAt(i), string(toolUse.ID)); found {
			toolUse.Name, toolUse.Input = call.Get("name").Bytes(), getFirstPresent(call, "input", "arguments", "args").Raw()
			break
		}
	}
	return toolUse, true
}

func newMemberGetter(name string) func(*Request) jsonspan.Value {
	return func(request *Request) jsonspan.Value { return request.Member(name) }
}

func coalesceValues(preferredValue, fallbackValue jsonspan.Value) jsonspan.Value {
	if isSet(preferredValue) {
		return preferredValue
	}
	return fallbackValue
}

// findByMember returns the first object in list whose member name equals the string value.
func findByMember(list jsonspan.Value, name, value string) (jsonspan.Value, bool) {
	for object := range list.Elements() {
		if object.Get(name).Is(value) {
			return object, true
		}
	}
	return jsonspan.Value{}, false
}

// getFirstPresent returns the first of the named members that is present, even if its value is null.
func getFirstPresent(object jsonspan.Value, names ...string) jsonspan.Value {
	for _, name := range names {
		if member := object.Get(name); member.Kind() != jsonspan.Absent {
			return member
		}
	}
	return jsonspan.Value{}
}

// extractText returns the text of content. A string and a single text block give the same result, because clients
// convert between the two.
func extractText(content jsonspan.Value) []byte {
	if content.Kind() != jsonspan.Array {
		return content.Bytes()
	}
	var texts [][]byte
	for block := range content.Elements() {
		if text := block.Get("text"); text.Kind() == jsonspan.String {
			texts = append(texts, text.Bytes())
		}
	}
	return bytes.Join(texts, []byte("\n"))
}
