package simulate

import (
	"math"
	"slices"
)

// charsPerToken is the typical ratio for tool results, which consist of code and command output.
const charsPerToken = 2.9

// maxStaticPrefixTokens limits the assumed size of the static prefix: the tool definitions and the system prompt, which
// have their own cache breakpoint. Logs contain neither.
const maxStaticPrefixTokens = 20_000

// prefixSize is the token offset of the end of a message in the recorded prompts.
type prefixSize struct {
	isKnown bool
	// tokens is the prompt size up to the end of the message. growthTokens ignores decreases caused by a client
	// dropping unlogged content, so the difference between two values is the size of the messages between them.
	tokens, growthTokens int64
}

// computeSizes sets the prompt size of every call and the prefixSize of every billed message.
func (s *preparedSession) computeSizes() {
	s.estimateMissingSizes()
	for i := range s.calls {
		if request := &s.calls[i]; !request.HasFailed {
			request.distributeGrowth()
		}
	}
	if firstIndex := slices.IndexFunc(s.calls, func(request call) bool { return !request.HasFailed }); firstIndex >= 0 {
		s.staticPrefixTokens = min(s.calls[firstIndex].promptTokens, maxStaticPrefixTokens)
	}
}

// estimateMissingSizes estimates unrecorded prompt sizes from the latest preceding recorded size, else from the first
// recorded size, else from charsPerToken.
func (s *preparedSession) estimateMissingSizes() {
	var referenceCall *call
	if firstIndex := slices.IndexFunc(s.calls, func(request call) bool { return request.promptTokens > 0 }); firstIndex >= 0 {
		referenceCall = &s.calls[firstIndex]
	}
	for i := range s.calls {
		request := &s.calls[i]
		switch {
		case request.Usage.PromptTokens > 0:
			referenceCall = request
			continue
		case referenceCall == nil:
			request.promptTokens = int64(math.Round(float64(request.weight) / charsPerToken))
		default:
			request.promptTokens = max(referenceCall.promptTokens+referenceCall.convertToTokens(request.weight-referenceCall.weight), 0)
		}
		if !request.HasFailed {
			s.addNote("prompt sizes that are not recorded are estimated from the text")
		}
	}
}

// distributeGrowth distributes the growth of the prompt among the new messages in proportion to their weights.
func (c *call) distributeGrowth() {
	sizedPrefix := c.transcript.findLongestPrefix(func(prefix *transcript) bool { return prefix.value.size.isKnown })
	growthTokens, lastSizedMessage := c.convertToTokens(c.weight), message{}
	if sizedPrefix != nil {
		lastSizedMessage = *sizedPrefix.value
		growthTokens = max(c.promptTokens-lastSizedMessage.size.tokens, 0)
	}
	for _, prefix := range c.transcript.listPrefixesAfter(sizedPrefix.len()) {
		remainingTokens := int64(0)
		if addedWeight := c.weight - lastSizedMessage.cumulativeWeight; addedWeight > 0 {
			remainingTokens = int64(float64(growthTokens) * min(max(float64(c.weight-prefix.value.cumulativeWeight)/float64(addedWeight), 0), 1))
		}
		prefix.value.size = prefixSize{isKnown: true, tokens: c.promptTokens - remainingTokens, growthTokens: lastSizedMessage.size.growthTokens + growthTokens - remainingTokens}
	}
}

// convertToTokens converts weight, in weighted characters of the call's history, to tokens. If the recorded prompt has
// fewer tokens than charsPerToken predicts, as with prose or small images, the prompt's own ratio is used so that
// savings are not overestimated.
func (c *call) convertToTokens(weight int64) int64 {
	tokensPerChar := 1 / charsPerToken
	if c.weight > 0 {
		tokensPerChar = min(tokensPerChar, float64(c.promptTokens)/float64(c.weight))
	}
	return int64(math.Round(float64(weight) * tokensPerChar))
}
