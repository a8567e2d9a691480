// Package synthetic generates agent sessions with tool loops in the openclaw format, for tests and benchmarks. The
// output of a Generator is deterministic for a given seed.
package synthetic

import (
	"encoding/base64"
	"encoding/json/jsontext"
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"
)

const (
	// StartTimeMs is the timestamp of a session's first message, in Unix milliseconds.
	StartTimeMs = 1_800_000_000_000

	// Every turnsPerImage turns, the prompt includes an image of imageBytes.
	turnsPerImage = 10
	imageBytes    = 6000
)

var (
	toolNames  = []string{"exec", "read", "web_fetch", "grep"}
	plainWords = strings.Split("the branch was merged and a test of this module timed out in "+
		"pkg/shed/hedge.go warning: \"status\": while(a<b) \tbreak import socket request offset", " ")
	mixedWords = append(strings.Fields("剪定 庭 ばら sécateur größe 🌿 ✂"), plainWords...)
)

// Generator produces the messages of one session in order.
type Generator struct {
	random                             *rand.Rand
	messageCount, turnCount, callCount int
}

// New returns a Generator seeded with seed.
func New(seed uint64) *Generator {
	return &Generator{random: rand.New(rand.NewPCG(seed, 0))}
}

// GenerateSession returns a history of at least sizeBytes bytes that ends with a user message.
func GenerateSession(seed uint64, sizeBytes int) [][]byte {
	return New(seed).GenerateHistory(sizeBytes)
}

// GenerateHistory returns complete turns that total at least sizeBytes bytes, followed by a user message.
func (g *Generator) GenerateHistory(sizeBytes int) [][]byte {
	var history [][]byte
	appendMessages := func(messages ...[]byte) {
		history = append(history, messages...)
		for _, message := range messages {
			sizeBytes -= len(message)
		}
	}
	for sizeBytes > 0 {
		appendMessages(g.generatePrompt())
		for remainingCalls := g.pickIntInRange(1, 5); remainingCalls > 0 && sizeBytes > 0; remainingCalls-- {
			appendMessages(g.GenerateToolCall(g.pickResultSize())...)
		}
		appendMessages(g.GenerateAssistantMessage(g.pickIntInRange(100, 800)))
	}
	return append(history, g.GenerateUserMessage(80))
}

// GenerateTurn returns the messages that a tool loop appends between two model requests: a call and a 2 KB result.
func (g *Generator) GenerateTurn() [][]byte { return g.GenerateToolCall(2000) }

// GenerateUserMessage returns a user message with about sizeBytes bytes of text.
func (g *Generator) GenerateUserMessage(sizeBytes int) []byte {
	return g.buildMessage(`"role":"user"`, g.generateTextBlock(sizeBytes))
}

// GenerateAssistantMessage returns an assistant message with about sizeBytes bytes of text.
func (g *Generator) GenerateAssistantMessage(sizeBytes int) []byte {
	return g.buildMessage(`"role":"assistant"`, g.generateTextBlock(sizeBytes))
}

// GenerateToolCall returns a call and a result with about sizeBytes bytes of text.
func (g *Generator) GenerateToolCall(sizeBytes int) [][]byte {
	return g.generateCallWithResult(g.generateTextBlock(sizeBytes))
}

// GenerateScreenshot returns a call and a result with an image of about sizeBytes bytes after base64 encoding.
func (g *Generator) GenerateScreenshot(sizeBytes int) [][]byte {
	return g.generateCallWithResult(g.generateTextBlock(40), g.generateImageBlock(sizeBytes*3/4))
}

func (g *Generator) generatePrompt() []byte {
	blocks := []string{g.generateTextBlock(g.pickIntInRange(40, 400))}
	if g.turnCount%turnsPerImage == 0 {
		blocks = append(blocks, g.generateImageBlock(imageBytes))
	}
	g.turnCount++
	return g.buildMessage(`"role":"user"`, blocks...)
}

// pickResultSize returns a random size in bytes. 30% of the sizes exceed the default soft trim threshold.
func (g *Generator) pickResultSize() int {
	switch percentile := g.random.IntN(100); {
	case percentile < 35:
		return g.pickIntInRange(50, 1000)
	case percentile < 70:
		return g.pickIntInRange(1000, 4000)
	default:
		return g.pickIntInRange(4001, 16000)
	}
}

func (g *Generator) generateCallWithResult(resultBlocks ...string) [][]byte {
	g.callCount++
	tool := toolNames[g.random.IntN(len(toolNames))]
	call := fmt.Sprintf(`{"type":"toolCall","id":"call_%d","name":"%s","arguments":{"input":%s}}`, g.callCount, tool, g.generateQuotedWords(g.pickIntInRange(20, 120)))
	return [][]byte{
		g.buildMessage(`"role":"assistant"`, g.generateTextBlock(g.pickIntInRange(20, 200)), call),
		g.buildMessage(fmt.Sprintf(`"role":"toolResult","toolCallId":"call_%d","toolName":"%s","isError":false`, g.callCount, tool), resultBlocks...),
	}
}

func (g *Generator) buildMessage(membersJSON string, blocks ...string) []byte {
	timestampMs := StartTimeMs + 1000*int64(g.messageCount)
	g.messageCount++
	return fmt.Appendf(nil, `{%s,"content":[%s],"timestamp":%d}`, membersJSON, strings.Join(blocks, ","), timestampMs)
}

func (g *Generator) generateTextBlock(sizeBytes int) string {
	return `{"type":"text","text":` + g.generateQuotedWords(sizeBytes) + `}`
}

func (g *Generator) generateImageBlock(sizeBytes int) string {
	pixels := make([]byte, sizeBytes)
	for i := range pixels {
		pixels[i] = byte(g.random.Uint32())
	}
	return `{"type":"image","mimeType":"image/png","data":"` + base64.StdEncoding.EncodeToString(pixels) + `"}`
}

func (g *Generator) generateQuotedWords(sizeBytes int) string {
	words := plainWords
	if g.sampleOneIn(10) {
		words = mixedWords
	}
	// The extra capacity holds the last word, which may end beyond sizeBytes.
	text := make([]byte, 0, sizeBytes+32)
	for len(text) < sizeBytes {
		if g.sampleOneIn(10) {
			text = strconv.AppendInt(text, g.random.Int64N(100_000), 10)
		} else {
			text = append(text, words[g.random.IntN(len(words))]...)
		}
		if g.sampleOneIn(10) {
			text = append(text, '\n')
		} else {
			text = append(text, ' ')
		}
	}
	quotedText, _ := jsontext.AppendQuote(nil, text) // fails only for invalid UTF-8
	return string(quotedText)
}

func (g *Generator) sampleOneIn(denominator int) bool { return g.random.IntN(denominator) == 0 }

func (g *Generator) pickIntInRange(minValue, maxValue int) int {
	return minValue + g.random.IntN(maxValue-minValue+1)
}
