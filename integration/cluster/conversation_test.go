//go:build unix

package cluster

import (
	"bytes"
	"fmt"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/secateur/secateur/integration/cluster/internal/checker"
	"github.com/secateur/secateur/internal/testkit/fakeprovider"
	"github.com/secateur/secateur/internal/wire"
)

// sessionProfile holds the properties that all conversations of a session share.
type sessionProfile struct {
	*route
	// tenant selects the settings: the mode is cache-ttl if tenant is empty, and otherwise auto.
	tenant string
	// breakpoint is the cache breakpoint that each request has on its last message, as Claude Code's requests do.
	breakpoint string
}

// systemPrompt is long enough for the provider to cache, which the capabilities of mode auto require.
var systemPrompt = strings.Repeat("Be brief. ", 300)

// conversation is a history that ends with a user message or a tool result. Its texts must not need JSON escaping.
type conversation struct {
	sessionProfile
	id       int
	messages []string
	// requestLengths holds the message count of each earlier request.
	requestLengths []int
	// thinkingBlock is the first block of the provider's last reply, followed by a comma.
	thinkingBlock string
}

func (c *conversation) appendUserMessage(text string) *conversation {
	c.messages = append(c.messages, fmt.Sprintf(c.userTemplate, text))
	return c
}

func (c *conversation) appendReply(text string) *conversation {
	c.messages, c.thinkingBlock = append(c.messages, fmt.Sprintf(c.replyTemplate, c.thinkingBlock, text)), ""
	return c
}

func (c *conversation) appendToolCall(file, output string) *conversation {
	c.messages, c.thinkingBlock = append(c.messages, fmt.Sprintf(c.callTemplate, c.thinkingBlock, file), fmt.Sprintf(c.resultTemplate, file, output)), ""
	return c
}

// buildMessages returns a copy of the messages with the cache breakpoint on the last one.
func (c *conversation) buildMessages() []string {
	messages := slices.Clone(c.messages)
	lastMessage := &messages[len(messages)-1]
	*lastMessage = strings.TrimSuffix(*lastMessage, c.messageSuffix) + c.breakpoint + c.messageSuffix
	return messages
}

func (c *conversation) buildRequest() (path, body string) {
	return c.encodeRequest(c.path, c.fixedFields+c.toolsField)
}

// buildPeekRequest returns a request that stores nothing: a token count, or a request without tools.
func (c *conversation) buildPeekRequest() (path, body string) {
	if c.path == string(fakeprovider.Messages) {
		return c.encodeRequest(string(fakeprovider.CountTokens), strings.TrimPrefix(c.fixedFields, maxTokensField)+c.toolsField)
	}
	return c.encodeRequest(c.path, c.fixedFields)
}

func (c *conversation) encodeRequest(path, fixedFields string) (fullPath, body string) {
	if c.tenant != "" {
		if path = "/t/" + c.tenant + path; c.systemTemplate != "" {
			fixedFields += fmt.Sprintf(c.systemTemplate, systemPrompt)
		}
	}
	return path, "{" + fixedFields + `"` + c.historyKey + `":[` + strings.Join(c.buildMessages(), ",") + "]}"
}

func computeDigests(messages []string) []wire.Digest {
	digests := make([]wire.Digest, len(messages))
	for i, message := range messages {
		digests[i] = wire.ComputeDigest([]byte(message))
	}
	return digests
}

var breakpointRemover = strings.NewReplacer(
	anthropicFormat.shortBreakpoint, "", anthropicFormat.longBreakpoint, "", `,"cache_control":{"type":"ephemeral","ttl":"5m"}`, "",
	converseFormat.shortBreakpoint, "", converseFormat.longBreakpoint, "", `,{"cachePoint":{"type":"default","ttl":"5m"}}`, "",
	`,"prompt_cache_breakpoint":{"mode":"explicit"}`, "",
)

// serverClearedDigest is the sentinel Edit.Digest of a tool result that server-side clearing removed.
const serverClearedDigest wire.Digest = 1

// findEdits compares the messages that reached the provider with those that the agent sent. It returns the differences,
// and the capabilities that the request used. A changed cache breakpoint counts as an edit, except in mode auto.
func (c *conversation) findEdits(attempt providerAttempt) (edits checker.Edits, capabilities []string) {
	sentMessages, clearedCount, messageCount := c.buildMessages(), attempt.ClearedResultCount, 0
	// Only a response with usage reports the cleared results. Otherwise their count is derived from the request's keep
	// value.
	if attempt.Usage.PromptTokens() == 0 {
		if keepValue := gjson.GetBytes(attempt.Body, "context_management.edits.0.keep.value"); keepValue.Exists() {
			clearedCount = bytes.Count(attempt.Body, []byte(`"tool_result"`)) - int(keepValue.Int())
		}
	}
	gjson.GetBytes(attempt.Body, c.historyKey).ForEach(func(_, value gjson.Result) bool {
		i, message := messageCount, value.Raw
		messageCount++
		isChanged := i >= len(sentMessages) || message != sentMessages[i]
		if isChanged {
			message = breakpointRemover.Replace(message)
		}
		if isChanged && c.tenant != "" && i < len(sentMessages) {
			isChanged = message != c.messages[i]
			if isLast := i == len(sentMessages)-1; !isLast && message != value.Raw {
				capabilities = append(capabilities, checker.CountBreakpoints)
			} else if isLast && !strings.Contains(value.Raw, c.breakpoint) {
				capabilities = append(capabilities, checker.CountTTLSelections)
			}
		}
		isCleared := clearedCount > 0 && strings.Contains(message, `"tool_result"`)
		if isCleared {
			clearedCount, capabilities = clearedCount-1, append(capabilities, checker.CountServerClearing)
		}
		if isChanged {
			edits = append(edits, checker.Edit{Index: i, Digest: wire.ComputeDigest([]byte(message))})
		} else if isCleared {
			edits = append(edits, checker.Edit{Index: i, Digest: serverClearedDigest})
		}
		return true
	})
	for ; messageCount < len(sentMessages); messageCount++ {
		edits = append(edits, checker.Edit{Index: messageCount})
	}
	slices.Sort(capabilities)
	return edits, slices.Compact(capabilities)
}
