package format

import (
	"bytes"
	"slices"
)

// maxAnswerSearchBytes is the length of the result prefix that is searched for answerPhrases.
const maxAnswerSearchBytes = 320

// answerPhrases introduce a result that contains the user's answer, or the user's reason for rejecting a call or a
// plan.
var answerPhrases = [][]byte{
	[]byte("he user said:"),                     // Claude Code: a rejection
	[]byte("Your questions have been answered"), // Claude Code
	[]byte("The user answered"),                 // Claude Code
	[]byte("The user responded:"),               // Claude Code
	[]byte("User has answered your questions"),  // opencode, and earlier Claude Code
	[]byte("the following feedback:"),           // opencode: a rejection
	[]byte(`{"answers":`),                       // Codex and Gemini CLI
}

// userMessagePrefix followed by one of userMessagePhrases introduces a message that the user typed during a call.
// Agents insert such a message into the result at any offset.
var (
	userMessagePrefix  = []byte("The user sent ")
	userMessagePhrases = [][]byte{[]byte("a new message"), []byte("a message"), []byte("the following message")}
)

// containsUserInput reports whether a result block contains text that the user wrote.
func containsUserInput(block contentBlock) bool {
	if block.kind != blockText {
		return false
	}
	text := block.text.bytes()
	prefix := text[:min(len(text), maxAnswerSearchBytes)]
	if slices.ContainsFunc(answerPhrases, func(phrase []byte) bool { return bytes.Contains(prefix, phrase) }) {
		return true
	}
	for {
		var found bool
		if _, text, found = bytes.Cut(text, userMessagePrefix); !found {
			return false
		}
		if slices.ContainsFunc(userMessagePhrases, func(phrase []byte) bool { return bytes.HasPrefix(text, phrase) }) {
			return true
		}
	}
}
