// Package body parses a model request by byte offsets and splices edits into it. A Scanner produces a Body, and a
// Rewrite collects the changes to that Body.
package body

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"unsafe"

	"github.com/zeebo/xxh3"

	"github.com/secateur/secateur/internal/format"
	"github.com/secateur/secateur/internal/jsonspan"
	"github.com/secateur/secateur/internal/lru"
	"github.com/secateur/secateur/internal/wire"
)

const (
	// cacheKeyBytes is the length of the history prefix whose hash is the key of summaryCache. The session is unknown
	// before the scan, and a shorter prefix might hold only a system prompt that many sessions share. Shorter histories
	// are not cached.
	cacheKeyBytes = 128 << 10
	// maxSkippedMessages bounds the search for a message among the cached summaries. If a client drops that many
	// consecutive messages, the remaining messages are parsed again.
	maxSkippedMessages = 32
)

// A messageSummary holds the data needed to recognize a message and skip parsing it.
type messageSummary struct {
	hash      uint64
	sizeBytes uint32
	traits    format.Traits
}

// Scanner locates the messages in request bodies. It is safe for concurrent use.
//
// Scanner caches the message summaries of recent histories. If the bytes at the cursor match the size and hash of the
// next cached summary, the message is skipped without parsing. Otherwise the message is parsed and looked up among the
// following summaries, which resynchronizes the scan after dropped messages.
type Scanner struct {
	seed         uint64
	summaryCache *lru.Cache[uint64, []messageSummary]
}

// NewScanner returns a Scanner whose summary cache uses at most maxBytes.
func NewScanner(maxBytes int) *Scanner {
	return &Scanner{rand.Uint64(), lru.New[uint64, []messageSummary](maxBytes)}
}

// Scan parses a request in requestFormat. It fails unless text is a JSON object whose history, if an array, contains
// only objects. The returned Body aliases text. If the member path envelope resolves to an object, that object is the
// request.
func (s *Scanner) Scan(text []byte, requestFormat wire.Format, envelope ...string) (*Body, error) {
	body := &Body{text: text, seed: s.seed, Spec: format.LookupSpec(requestFormat), Members: map[string]jsonspan.Value{}}
	if body.Spec.HistoryKey == "" {
		return nil, fmt.Errorf("scan request: format %q is not a provider format", requestFormat)
	}
	input := newCursor(text, envelope)
	err := input.readSequence('{', '}', func() error {
		key, err := input.readValue()
		if err != nil {
			return err
		}
		if key.Kind() != jsonspan.String || !input.consumeByte(':') {
			return input.newSyntaxError()
		}
		name := key.Text()
		if _, isDuplicate := body.Members[name]; isDuplicate {
			return fmt.Errorf("scan request: duplicate object key at byte %d", key.From)
		}
		if name == body.Spec.HistoryKey && input.peek() == '[' {
			body.Members[name] = jsonspan.Value{}
			return s.scanHistory(&input, body, requestFormat)
		}
		body.Members[name], err = input.readValue()
		return err
	})
	if err != nil {
		return nil, err
	}
	body.closingBraceOffset = input.offset - 1
	if input.peek(); input.offset < len(input.text) {
		return nil, input.newSyntaxError()
	}
	return body, nil
}

func (s *Scanner) scanHistory(input *cursor, body *Body, requestFormat wire.Format) error {
	var key uint64
	var cachedSummaries []messageSummary
	if remainder := input.text[input.offset:]; len(remainder) >= cacheKeyBytes {
		key = xxh3.HashSeed(remainder[:cacheKeyBytes], s.seed) ^ xxh3.HashString(string(requestFormat)) // traits depend on the format
		cachedSummaries, _ = s.summaryCache.Get(key)
	}
	startOffset, capacity := input.offset, len(cachedSummaries)+maxSkippedMessages
	body.Messages, body.offsets, body.Traits = make([][]byte, 0, capacity), make([]int, 0, capacity), make([]format.Traits, 0, capacity)
	summaries := make([]messageSummary, 0, capacity)
	body.hashes = make([]uint64, 0, capacity)
	err := input.readSequence('[', ']', func() error {
		if input.peek() != '{' {
			return input.newSyntaxError()
		}
		if len(body.Messages) == wire.MaxHistoryMessages {
			return fmt.Errorf("scan request: history exceeds the limit of %d messages", wire.MaxHistoryMessages)
		}
		messageOffset := input.offset
		summary, remainingSummaries, err := s.scanMessage(input, body.Spec, cachedSummaries)
		cachedSummaries, summaries, body.hashes = remainingSummaries, append(summaries, summary), append(body.hashes, summary.hash)
		body.Messages, body.offsets, body.Traits = append(body.Messages, input.text[messageOffset:input.offset:input.offset]), append(body.offsets, messageOffset), append(body.Traits, summary.traits)
		return err
	})
	if err == nil && input.offset-startOffset >= cacheKeyBytes {
		s.summaryCache.Put(key, summaries, cap(summaries)*int(unsafe.Sizeof(messageSummary{})))
	}
	return err
}

// scanMessage advances input past one message. It returns the message's summary and the cached summaries that may match
// later messages.
func (s *Scanner) scanMessage(input *cursor, spec *format.Spec, cachedSummaries []messageSummary) (messageSummary, []messageSummary, error) {
	if len(cachedSummaries) > 0 {
		end := input.offset + int(cachedSummaries[0].sizeBytes)
		if end <= len(input.text) && input.text[end-1] == '}' && xxh3.HashSeed(input.text[input.offset:end], s.seed) == cachedSummaries[0].hash {
			input.offset = end
			return cachedSummaries[0], cachedSummaries[1:], nil
		}
	}
	message, err := input.readValue()
	if err != nil {
		return messageSummary{}, nil, err
	}
	summary := messageSummary{xxh3.HashSeed(message.Raw(), s.seed), uint32(len(message.Raw())), spec.ScanTraits(message)}
	skippedCount := slices.Index(cachedSummaries[:min(maxSkippedMessages, len(cachedSummaries))], summary)
	return summary, cachedSummaries[skippedCount+1:], nil
}

// A cursor validates the JSON syntax between values, which package jsonspan assumes to be valid.
type cursor struct {
	text   []byte
	offset int
}

func newCursor(text []byte, envelope []string) cursor {
	if len(envelope) == 0 || jsonspan.Validate(text, wire.MaxNestingDepth) != nil {
		return cursor{text: text}
	}
	request := jsonspan.ParseRoot(text)
	for _, name := range envelope {
		request = request.Get(name)
	}
	if request.Kind() != jsonspan.Object {
		return cursor{text: text}
	}
	return cursor{text: text[:request.To], offset: request.From}
}

// peek skips whitespace and returns the next byte, or 0 at the end of the text.
func (c *cursor) peek() byte {
	if c.offset = jsonspan.SkipSpace(c.text, c.offset); c.offset == len(c.text) {
		return 0
	}
	return c.text[c.offset]
}

func (c *cursor) consumeByte(expected byte) bool {
	if c.peek() != expected {
		return false
	}
	c.offset++
	return true
}

func (c *cursor) readValue() (jsonspan.Value, error) {
	c.peek()
	value := jsonspan.ParseAt(c.text, c.offset)
	if err := jsonspan.Validate(value.Raw(), wire.MaxNestingDepth); errors.Is(err, jsonspan.ErrTooDeep) {
		return value, fmt.Errorf("scan request: value at byte %d exceeds the nesting limit of %d levels", c.offset, wire.MaxNestingDepth)
	} else if err != nil {
		// err is not wrapped, because it quotes request content, which must not be logged.
		return value, fmt.Errorf("scan request: value at byte %d is not valid JSON", c.offset)
	}
	c.offset = value.To
	return value, nil
}

// readSequence reads a JSON array or object, and calls readElement at the start of each element.
func (c *cursor) readSequence(openDelimiter, closeDelimiter byte, readElement func() error) error {
	if !c.consumeByte(openDelimiter) {
		return c.newSyntaxError()
	}
	for isFirst := true; !c.consumeByte(closeDelimiter); isFirst = false {
		if !isFirst && !c.consumeByte(',') {
			return c.newSyntaxError()
		}
		if err := readElement(); err != nil {
			return err
		}
	}
	return nil
}

func (c *cursor) newSyntaxError() error {
	return fmt.Errorf("scan request: unexpected input at byte %d, expected the JSON of a model request", c.offset)
}
