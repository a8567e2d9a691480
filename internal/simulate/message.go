package simulate

import (
	"cmp"

	"github.com/secateur/secateur/internal/descriptor"
	"github.com/secateur/secateur/internal/format"
	"github.com/secateur/secateur/internal/jsonspan"
	"github.com/secateur/secateur/internal/wire"
)

// transcript is a history as recorded in the log.
type transcript = chain[*message]

// message is the format-independent representation of a message in the simulator.
type message struct {
	raw    []byte
	digest wire.Digest
	role   descriptor.Role
	// weight is in the pipeline's weighted characters.
	weight int64
	// cachePositionCount is the number of positions that the message occupies in the cache's lookback window.
	cachePositionCount int
	isRestart          bool
	results            []*toolResult

	// cumulativeWeight is the weight of the transcript up to and including this message. size is the recorded token
	// count of the same prefix.
	cumulativeWeight int64
	size             prefixSize
}

// toolResult is one tool result in a message.
type toolResult struct {
	message *message
	ordinal int
	tool    string
	weight  int64
	digest  wire.Digest
	content jsonspan.Value
}

// messageParser parses messages with the same format.Parser that workers use.
type messageParser struct {
	formatParser format.Parser
	toolByCallID map[uint64]string
}

func newMessageParser(formatName wire.Format) *messageParser {
	return &messageParser{formatParser: format.Parser{Format: formatName, OmitTargets: true}, toolByCallID: map[uint64]string{}}
}

func (p *messageParser) parseMessage(raw []byte) (*message, error) {
	messageDescriptor, err := p.formatParser.Describe(raw)
	if err != nil {
		return nil, err
	}
	parsedMessage := &message{raw: raw, digest: wire.ComputeDigest(raw), role: messageDescriptor.Role, weight: int64(messageDescriptor.Weight), isRestart: messageDescriptor.IsCompaction}
	for _, call := range messageDescriptor.Calls {
		p.toolByCallID[call.ID] = call.Tool
	}
	for i := range messageDescriptor.Slots {
		slot := &messageDescriptor.Slots[i]
		if parsedMessage.weight += int64(slot.Weight); slot.Shape != descriptor.ShapeMedia {
			parsedMessage.results = append(parsedMessage.results, &toolResult{
				message: parsedMessage, ordinal: len(parsedMessage.results), tool: cmp.Or(p.toolByCallID[slot.CallID], slot.Tool),
				weight: int64(slot.Weight), digest: slot.ContentDigest, content: jsonspan.ParseAt(raw, int(slot.From)),
			})
		}
	}
	for range jsonspan.ParseRoot(raw).Get("content").Elements() {
		parsedMessage.cachePositionCount++
	}
	// Consecutive tool calls or tool results occupy one position.
	parsedMessage.cachePositionCount = max(parsedMessage.cachePositionCount-max(len(messageDescriptor.Calls)+len(parsedMessage.results)-1, 0), 1)
	return parsedMessage, nil
}

func (m *message) isFromModel() bool {
	return m.role == descriptor.RoleAssistant || m.role == descriptor.RoleAssistantItem
}
