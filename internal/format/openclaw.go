package format

import (
	"github.com/zeebo/xxh3"

	"github.com/secateur/secateur/internal/descriptor"
	"github.com/secateur/secateur/internal/wire"
)

// openclawSpec is the format of OpenClaw's transcripts. No provider accepts this format.
var openclawSpec = Spec{
	name: wire.FormatOpenClaw, parseMessage: (*Parser).parseOpenClawMessage, listShape: descriptor.ShapeText, followsOpenClaw: true,
	hasSignature: func(message *indexedObject) bool {
		return message.get("role").Is("toolResult") || hasBlockOfType(message, "toolCall")
	},
	roles: []string{"user", "assistant", "toolResult", "system", "developer", "custom", "bashExecution", "branchSummary", "compactionSummary"},
}

// modelVisibleMembers lists the members that the model receives. It excludes OpenClaw's metadata: timestamps, usage and
// details.
var modelVisibleMembers = []string{"role", "content", "toolName", "isError"}

func (p *Parser) parseOpenClawMessage(message *indexedObject) {
	content := message.get("content")
	keepReferences := message.get("__openclaw").Get("mediaImagePruned").IsTrue()
	p.keyMembers = modelVisibleMembers
	switch string(message.get("role").Bytes()) {
	case "user":
		p.descriptor.Role = descriptor.RoleUser
		p.addUserBlocks(p.parseBlocks(content, keepReferences)...)
	case "toolResult":
		p.descriptor.Role = descriptor.RoleResults
		p.addResult(toolResult{
			content: content, callID: message.get("toolCallId"), tool: parseToolName(message.get("toolName")),
			metadataHash: uint32(xxh3.HashSeed(message.get("timestamp").Raw(), hashID(message.get("id")))),
			isError:      message.get("isError").IsTrue(), keepReferences: keepReferences,
		})
	case "assistant":
		p.descriptor.Role = descriptor.RoleAssistant
		for element := range content.Elements() {
			block := indexObject(element)
			p.parseOpenClawAssistantBlock(&block)
		}
	default:
		p.keyMembers = nil
		p.addWeight(unknownRoleWeight)
	}
}

func (p *Parser) parseOpenClawAssistantBlock(block *indexedObject) {
	switch string(block.get("type").Bytes()) {
	case "thinking":
		p.addThinking(block.get("thinking"), block.get("thinkingSignature"))
		return
	case "redacted_thinking":
		p.addThinking(block.get("thinking"), block.get("thinkingSignature"), block.get("data"))
		return
	case "toolCall":
		p.addCall(toolCall{id: block.get("id"), tool: parseToolName(block.get("name")), arguments: block.get("arguments")})
	case "text":
		p.addWeight(p.measureWeight(block.get("text")))
	case "image":
		p.addWeight(imageWeight)
	}
	p.hasNonThinkingBlocks = true
}
