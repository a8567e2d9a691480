package format

import (
	"encoding/binary"
	"slices"

	"github.com/zeebo/xxh3"

	"github.com/secateur/secateur/internal/jsonspan"
	"github.com/secateur/secateur/internal/wire"
)

// minCachedHashBytes is the minimum length of a decoded string whose hash is cached for computeKey.
const minCachedHashBytes = 256

// stringHash caches the hash of a string that the parser has decoded, so that keyHasher does not decode the string
// again.
type stringHash struct {
	from, to int
	hash     uint64
}

// keyHasher computes descriptor.Message.Key in one pass over the message. It hashes everything except the details that
// clients change without changing the meaning, so a field that no format defines still distinguishes two messages.
//
// In the envelope (the message structure outside call arguments and structured results), the hash ignores cache
// breakpoints, call IDs, thought signatures, redundant types and empty values, and treats a string as one text block.
// In a payload, every member is significant. Whitespace, escapes and member order never affect the hash.
type keyHasher struct {
	text         []byte
	offset       int
	stringHashes []stringHash // sorted by offset
	scratch      []byte
}

// emptyHash is the hash of null, false or an empty array in the envelope. Clients may omit members with those values.
const emptyHash = 0

// breakpointOnlyHash is the hash of a block that is only a cache breakpoint. hashArray skips such a block.
const breakpointOnlyHash = 1

// redundantTypeHashes are the hashes of the "type" values that the other members already imply.
var redundantTypeHashes = []uint64{xxh3.HashString("text"), xxh3.HashString("input_text"), xxh3.HashString("output_text"), xxh3.HashString("message")}

// computeKey hashes the members listed in p.keyMembers, or all members if the list is nil. The result is never 0, which
// denotes a missing key.
func (p *Parser) computeKey(message []byte) wire.Digest {
	slices.SortFunc(p.stringHashes, func(a, b stringHash) int { return a.from - b.from })
	hasher := keyHasher{text: message, offset: jsonspan.SkipSpace(message, 0), stringHashes: p.stringHashes, scratch: p.decodeBuffer[:0]}
	return wire.Digest(max(1, hasher.hashObject(true, p.keyMembers)))
}

// hashValue consumes and hashes one value. isEnvelope is false inside a payload such as call arguments, where
// breakpoints and IDs are significant.
func (h *keyHasher) hashValue(isEnvelope bool) uint64 {
	switch h.text[h.offset] {
	case jsonspan.Object:
		return h.hashObject(isEnvelope, nil)
	case jsonspan.Array:
		return h.hashArray(isEnvelope)
	case jsonspan.String:
		return h.hashString()
	}
	scalar := h.skipValue()
	if isEnvelope && (scalar.Kind() == jsonspan.Null || scalar.Kind() == 'f') {
		return emptyHash
	}
	return ^xxh3.Hash(scalar.Raw())
}

func (h *keyHasher) skipValue() jsonspan.Value {
	value := jsonspan.ParseAt(h.text, h.offset)
	h.offset = value.To
	return value
}

// readKey consumes an object key. Nearly all keys are short and unescaped, so a byte loop is faster than
// bytes.IndexByte.
func (h *keyHasher) readKey() []byte {
	end := h.offset + 1
	for h.text[end] != '"' {
		if h.text[end] == '\\' {
			return h.skipValue().Bytes()
		}
		end++
	}
	name := h.text[h.offset+1 : end]
	h.offset = end + 1
	return name
}

func (h *keyHasher) hashString() uint64 {
	for len(h.stringHashes) > 0 && h.stringHashes[0].from < h.offset {
		h.stringHashes = h.stringHashes[1:]
	}
	if len(h.stringHashes) > 0 && h.stringHashes[0].from == h.offset {
		h.offset = h.stringHashes[0].to
		return h.stringHashes[0].hash
	}
	h.scratch = jsonspan.AppendDecoded(h.scratch[:0], h.skipValue().EscapedText())
	return xxh3.Hash(h.scratch)
}

func (h *keyHasher) hashArray(isEnvelope bool) uint64 {
	hash := uint64(emptyHash)
	for h.offset++; h.advanceToElement(']'); {
		if elementHash := h.hashValue(isEnvelope); elementHash != breakpointOnlyHash {
			hash = combineHashes(hash, elementHash)
		}
	}
	return hash
}

// hashObject sums the member hashes, so that member order does not affect the result.
func (h *keyHasher) hashObject(isEnvelope bool, includedKeys []string) uint64 {
	var memberHashSum, idHash uint64
	shouldIgnoreID, isBreakpoint := false, false
	for h.offset++; h.advanceToElement('}'); {
		name := h.readKey()
		h.offset = jsonspan.SkipSeparator(h.text, h.offset)
		if !isEnvelope {
			memberHashSum += hashMember(name, h.hashValue(false))
			continue
		}
		if includedKeys != nil && !slices.Contains(includedKeys, string(name)) {
			h.skipValue()
			continue
		}
		isString := h.text[h.offset] == jsonspan.String
		hash := h.hashValue(!isPayloadKey(name))
		switch string(name) {
		case "cache_control", "prompt_cache_breakpoint", "tool_use_id", "tool_call_id", "toolCallId", "toolUseId",
			"thoughtSignature", "thought_signature": // Gemini CLI replaces signatures when it resumes a session
			hash = emptyHash
		case cachePointKey:
			isBreakpoint = hash != emptyHash
		case "call_id":
			hash, shouldIgnoreID = emptyHash, true
		case "role", "name", "function", "custom":
			shouldIgnoreID = true
		case "id":
			idHash, hash = hashMember(name, hash), emptyHash
		case "type":
			if slices.Contains(redundantTypeHashes, hash) {
				hash = emptyHash
			}
		case "content", "output":
			if isString {
				hash = combineHashes(emptyHash, combineHashes(objectSeed, hashMember([]byte("text"), hash))) // equals the hash of a list with one text block
			}
		}
		if hash != emptyHash {
			memberHashSum += hashMember(name, hash)
		}
	}
	if isBreakpoint {
		return breakpointOnlyHash
	}
	if !shouldIgnoreID {
		memberHashSum += idHash // the id is the only content of a reference to a stored item
	}
	return combineHashes(objectSeed, memberHashSum)
}

// isPayloadKey reports whether the member holds call arguments or structured result data, in which every member is
// significant.
func isPayloadKey(key []byte) bool {
	switch string(key) {
	case "input", "arguments", "args", "response", "json":
		return true
	}
	return false
}

const objectSeed = '{'

// advanceToElement moves to the next element and returns true, or consumes closingBracket and returns false.
func (h *keyHasher) advanceToElement(closingBracket byte) bool {
	if h.offset = jsonspan.SkipSeparator(h.text, h.offset); h.text[h.offset] == closingBracket {
		h.offset++
		return false
	}
	return true
}

func hashMember(name []byte, valueHash uint64) uint64 {
	return combineHashes(xxh3.Hash(name), valueHash)
}

func combineHashes(leftHash, rightHash uint64) uint64 {
	var buf [16]byte
	binary.LittleEndian.PutUint64(buf[:], leftHash)
	binary.LittleEndian.PutUint64(buf[8:], rightHash)
	return xxh3.Hash(buf[:])
}
