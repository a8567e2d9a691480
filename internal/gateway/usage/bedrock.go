package usage

import (
	"bufio"
	"encoding/base64"
	"encoding/binary"

	"github.com/aws/smithy-go/eventstream"
	"github.com/tidwall/gjson"

	"github.com/secateur/secateur/internal/wire"
)

// readFrames parses an AWS event stream, and stops at the first frame that is corrupt or exceeds maxDocumentBytes.
func (p *Parser) readFrames(body *bufio.Reader) {
	decoder := eventstream.NewDecoder()
	var frame eventstream.Message
	for !p.isFinished {
		lengthPrefix, err := body.Peek(4)
		if err != nil || binary.BigEndian.Uint32(lengthPrefix) > maxDocumentBytes {
			return
		}
		if frame, err = decoder.Decode(body, frame.Payload); err != nil {
			return
		}
		p.isFinished = p.report.addFrame(frame)
	}
}

func (r *Report) addFrame(frame eventstream.Message) (isLast bool) {
	getHeader := func(name string) string {
		text, _ := frame.Headers.Get(name).(eventstream.StringValue)
		return string(text)
	}
	if messageType := getHeader(":message-type"); messageType == "exception" || messageType == "error" {
		r.IsRejected = !r.hasStarted
		return true
	}
	switch getHeader(":event-type") {
	case "chunk": // InvokeModel wraps each native event of the model in a chunk.
		event, err := base64.StdEncoding.DecodeString(gjson.GetBytes(frame.Payload, "bytes").Str)
		return err == nil && r.addDocument(event)
	case "metadata":
		r.addConverseUsage(gjson.GetBytes(frame.Payload, "usage"))
		isLast, r.IsComplete = true, true
	}
	r.hasStarted = true
	return isLast
}

// addConverseUsage parses a Converse usage object, whose inputTokens excludes cached tokens.
func (r *Report) addConverseUsage(counts gjson.Result) {
	usage := wire.Usage{
		PromptTokens:    sumCounts(counts, "inputTokens", "cacheReadInputTokens", "cacheWriteInputTokens"),
		CacheReadTokens: sumCounts(counts, "cacheReadInputTokens"), CacheWriteTokens: sumCounts(counts, "cacheWriteInputTokens"),
		OutputTokens: sumCounts(counts, "outputTokens"),
	}
	if details := counts.Get("cacheDetails"); details.IsArray() {
		usage.LongWriteTokens = new(min(usage.CacheWriteTokens, sumCounts(details, `#(ttl=="1h").inputTokens`)))
	}
	if usage.PromptTokens > 0 {
		r.Usage = &usage
	}
}
