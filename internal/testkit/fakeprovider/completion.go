package fakeprovider

import (
	"cmp"
	"encoding/json/jsontext"
	"fmt"
	"slices"
	"strings"
)

// A completion is a successful Reply with its defaults applied and its id and usage assigned. The render method encodes
// it for the request's route and API.
type completion struct {
	Reply
	request     Request
	prompt      *prompt
	id          string
	createdUnix int64
	usage       Usage
}

func newCompletion(sequence int, exchange Exchange, parsedPrompt *prompt, reply Reply, usage Usage) completion {
	result := completion{reply, exchange.Request, parsedPrompt, fmt.Sprintf("fake%06d", sequence), exchange.Time.Unix(), usage}
	if len(result.Calls) == 0 {
		result.Text = cmp.Or(result.Text, "Done.")
	}
	idPrefix := "call"
	if parsedPrompt.api == Messages {
		idPrefix = "toolu"
	}
	result.usage.OutputTokens = CountTextTokens(result.Thinking) + CountTextTokens(result.Text)
	result.Calls = slices.Clone(result.Calls)
	for i := range result.Calls {
		call := &result.Calls[i]
		call.ID = cmp.Or(call.ID, fmt.Sprintf("%s_%sn%d", idPrefix, result.id, i))
		call.Input = cmp.Or(call.Input, "{}")
		result.usage.OutputTokens += CountTextTokens(call.Name + call.Input)
	}
	return result
}

func (c completion) render() chunkedResponse {
	switch c.request.Route {
	case BedrockInvoke:
		return c.renderBedrockInvoke()
	case BedrockConverse:
		return c.renderConverse()
	case GeminiAPI, GeminiOnVertex:
		return c.renderGemini()
	}
	switch c.request.API {
	case Chat:
		return c.renderChat()
	case Responses:
		return c.renderResponses()
	case Compact:
		return c.renderCompact()
	}
	return c.renderMessages()
}

func quoteJSON(text string) string {
	quotedText, _ := jsontext.AppendQuote(nil, text) // AppendQuote replaces invalid UTF-8, so the error is ignored.
	return string(quotedText)
}

func formatArray(elements []string) string { return "[" + strings.Join(elements, ",") + "]" }

// splitDeltas splits text into at most two JSON-quoted fragments, so that a streaming client has to concatenate them.
func splitDeltas(text string) []string {
	runes := []rune(text)
	var fragments []string
	for fragment := range slices.Chunk(runes, len(runes)/2+1) {
		fragments = append(fragments, quoteJSON(string(fragment)))
	}
	return fragments
}
