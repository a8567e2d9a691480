// Package usage parses a provider's response for token counts, server-side clearing, and errors that follow a 200
// status. A Parser consumes the body incrementally and produces a Report.
package usage

import (
	"bufio"
	"bytes"
	"io"
	"iter"

	"github.com/tidwall/gjson"

	"github.com/secateur/secateur/internal/gateway/contentcoding"
)

// maxDocumentBytes bounds a non-streaming response or one event. The Parser stops at a larger one.
const maxDocumentBytes = 32 << 20

// Parser parses a response body while the proxy relays it. Feed processes each chunk synchronously, so the proxy
// detects the end of the response before the client does.
type Parser struct {
	report     Report
	isFinished bool

	// The decoders pull their input, so they run in a coroutine that yields when chunk is consumed.
	chunk  []byte
	resume func() (struct{}, bool)
	stop   func()
}

// NewParser returns a Parser for a body with the given Content-Encoding. The caller must call Close.
func NewParser(encoding string) *Parser {
	parser := new(Parser)
	parser.resume, parser.stop = iter.Pull(func(yield func(struct{}) bool) {
		decoder, err := contentcoding.NewReader(encoding, &chunkReader{&parser.chunk, yield})
		if err == nil {
			defer decoder.Close()
			parser.readBody(bufio.NewReader(decoder))
		}
	})
	return parser
}

// Feed parses the next chunk, and reports whether the final event of the response has been parsed.
func (p *Parser) Feed(chunk []byte) (isFinished bool) {
	p.chunk = chunk
	p.resume()
	p.chunk = nil
	return p.isFinished
}

// HasStarted reports whether the provider has started its output, and so has cached the prompt.
func (p *Parser) HasStarted() bool { return p.report.hasStarted }

// Close stops the parser and returns the data parsed so far, even from an incomplete response.
func (p *Parser) Close() Report {
	p.stop()
	if p.report.isCacheUnreported && !p.report.IsComplete {
		p.report.Usage = nil
	}
	return p.report
}

// readBody detects the format from the first non-whitespace byte, because some gateways send streams without a
// Content-Type.
func (p *Parser) readBody(body *bufio.Reader) {
	firstByte, err := body.Peek(1)
	for err == nil && len(bytes.TrimSpace(firstByte)) == 0 {
		_, _ = body.Discard(1) // Discarding a peeked byte cannot fail.
		firstByte, err = body.Peek(1)
	}
	switch {
	case err != nil:
	case firstByte[0] == '{':
		// A truncated body is parsed as far as it was received.
		document, _ := io.ReadAll(io.LimitReader(body, maxDocumentBytes))
		p.report.addDocument(document)
		p.report.IsComplete = gjson.ValidBytes(document)
	case firstByte[0] == '[':
		p.readJSONArray(body)
	case firstByte[0] <= maxDocumentBytes>>24: // The high byte of an AWS frame's 32-bit length.
		p.readFrames(body)
	default:
		p.readEvents(body)
	}
}

func (p *Parser) readEvents(body io.Reader) {
	lineScanner := bufio.NewScanner(body)
	lineScanner.Buffer(nil, maxDocumentBytes)
	var data []byte
	for !p.isFinished && len(data) <= maxDocumentBytes && lineScanner.Scan() {
		if fieldValue, isDataLine := bytes.CutPrefix(lineScanner.Bytes(), []byte("data:")); isDataLine {
			data = append(append(data, fieldValue...), '\n')
		} else if len(lineScanner.Bytes()) == 0 && len(data) > 0 {
			p.isFinished = p.report.addDocument(bytes.TrimSpace(data))
			data = data[:0]
		}
	}
}

// A chunkReader reads the chunks passed to Feed, and suspends the coroutine between them.
type chunkReader struct {
	chunk *[]byte
	// waitForChunk is nil after the Parser is closed.
	waitForChunk func(struct{}) bool
}

func (r *chunkReader) Read(buf []byte) (int, error) {
	for len(*r.chunk) == 0 {
		if r.waitForChunk == nil || !r.waitForChunk(struct{}{}) {
			r.waitForChunk = nil
			return 0, io.EOF
		}
	}
	n := copy(buf, *r.chunk)
	*r.chunk = (*r.chunk)[n:]
	return n, nil
}
