// Package format contains all format-specific logic for messages. Parser parses a message once into a
// descriptor.Message, Spec defines one format, and Request lets a gateway inspect a provider request and edit its cache
// breakpoints.
package format

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"

	"github.com/zeebo/xxh3"

	"github.com/secateur/secateur/internal/bufpool"
	"github.com/secateur/secateur/internal/descriptor"
	"github.com/secateur/secateur/internal/jsonspan"
	"github.com/secateur/secateur/internal/jstext"
	"github.com/secateur/secateur/internal/wire"
)

// The fixed weights that OpenClaw assigns to content that it does not measure.
const (
	imageWeight           = 8000
	unknownRoleWeight     = 256
	omittedThinkingWeight = 29
)

// maxSlots limits the edit of one message so that it fits in a response. Further results and images are never edited.
const maxSlots = 1024

// Parser converts messages of one format to descriptors. It reuses its internal state between calls, so it is not safe
// for concurrent use.
type Parser struct {
	Format wire.Format
	// TrimSizes lists the soft trims to precompute. New rounds use the first element.
	TrimSizes []descriptor.TrimSizes
	// OmitTargets excludes all message content from the descriptors.
	OmitTargets bool

	spec *Spec
	// root and element are fields to avoid a heap allocation for each message and block.
	root, element indexedObject
	descriptor    descriptor.Message
	// thinkingWeight and hasNonThinkingBlocks determine the ThinkingSaving of an assistant message.
	thinkingWeight       int
	hasNonThinkingBlocks bool
	decodeBuffer         []byte // holds the decoded strings of one message
	stringHashes         []stringHash
	// hasRuntimeContext and hasUserBlocks determine whether a user message is transient.
	hasRuntimeContext, hasUserBlocks bool
	// keyMembers lists the top-level members that the message key covers. nil means all members.
	keyMembers []string
	// onCall, if set, is called with each tool call and its untruncated target.
	onCall func(call toolCall, target []byte)
	// onResult, if set, is called with the blocks of each result just before the result's slot is added.
	onResult func(blocks []contentBlock)
}

// Describe validates and parses a message. It does not set Digest, which the caller has already computed. Each error
// text is a predicate, to which the caller prepends a subject such as "message 3".
func (p *Parser) Describe(message []byte) (descriptor.Message, error) {
	if len(message) > wire.MaxMessageBytes {
		return descriptor.Message{}, fmt.Errorf("has %d bytes; the limit is %d", len(message), wire.MaxMessageBytes)
	}
	if err := jsonspan.Validate(message, wire.MaxNestingDepth); errors.Is(err, jsonspan.ErrTooDeep) {
		return descriptor.Message{}, fmt.Errorf("nests deeper than the limit of %d levels", wire.MaxNestingDepth)
	} else if err != nil {
		return descriptor.Message{}, fmt.Errorf("is not JSON: %w", err)
	}
	root := jsonspan.ParseRoot(message)
	if root.Kind() != jsonspan.Object {
		return descriptor.Message{}, errors.New("is not a JSON object")
	}
	buffer := bufpool.Get(len(message))
	defer func() {
		p.decodeBuffer = nil // the pool may reuse the buffer
		buffer.Release()
	}()
	p.descriptor, p.decodeBuffer = descriptor.Message{Size: uint32(len(message))}, buffer.Bytes
	p.thinkingWeight, p.hasNonThinkingBlocks = 0, false
	p.stringHashes, p.hasRuntimeContext, p.hasUserBlocks, p.keyMembers = p.stringHashes[:0], false, false, nil

	p.spec, p.root = LookupSpec(p.Format), indexObject(root)
	p.spec.parseMessage(p, &p.root)
	if p.descriptor.HasThinking {
		p.addWeight(p.thinkingWeight)
		p.descriptor.ThinkingSaving = int32(p.thinkingWeight)
		if !p.hasNonThinkingBlocks {
			p.descriptor.ThinkingSaving -= omittedThinkingWeight
		}
	}
	p.descriptor.IsTransient = p.hasRuntimeContext && !p.hasUserBlocks
	p.descriptor.Key = p.computeKey(message)
	return p.descriptor, nil
}

// recordCompaction resets the weight to that of summary, because the model reads no content before a provider's
// compaction.
func (p *Parser) recordCompaction(summary jsonspan.Value) {
	p.descriptor.IsCompaction, p.descriptor.Weight, p.thinkingWeight = true, clampWeight(p.measureWeight(summary)), 0
}

// decodeString returns the decoded text of a JSON string. The slice is valid until Describe returns.
func (p *Parser) decodeString(value jsonspan.Value) []byte {
	start := len(p.decodeBuffer)
	p.decodeBuffer = jsonspan.AppendDecoded(p.decodeBuffer, value.EscapedText())
	text := p.decodeBuffer[start:len(p.decodeBuffer):len(p.decodeBuffer)]
	if len(text) >= minCachedHashBytes {
		p.stringHashes = append(p.stringHashes, stringHash{value.From, value.To, xxh3.Hash(text)})
	}
	return text
}

func (p *Parser) measureWeight(value jsonspan.Value) int {
	return jstext.Measure(p.decodeString(value)).Weight
}

func (p *Parser) addWeight(weight int) {
	p.descriptor.Weight = clampWeight(int(p.descriptor.Weight) + weight)
}

func (p *Parser) addThinking(texts ...jsonspan.Value) {
	p.descriptor.HasThinking = true
	for _, text := range texts {
		p.thinkingWeight += p.measureWeight(text)
	}
}

func (p *Parser) addSlot(slot descriptor.Slot) {
	if len(p.descriptor.Slots) == maxSlots {
		p.addWeight(int(slot.Weight))
		return
	}
	p.descriptor.Slots = append(p.descriptor.Slots, slot)
}

func clampWeight(weight int) uint32 { return uint32(min(weight, math.MaxInt32)) }

func hashID(id jsonspan.Value) uint64 { return xxh3.Hash(id.Bytes()) }

// appendTextDigest appends the fixed-width digest of text to digestInput, so that string boundaries are unambiguous.
func appendTextDigest(digestInput []byte, text []byte) []byte {
	return binary.BigEndian.AppendUint64(digestInput, uint64(wire.ComputeDigest(text)))
}
