package usage

import (
	"bytes"
	"cmp"
	"compress/gzip"
	"compress/zlib"
	"encoding/json"
	"io"
	"reflect"
	"slices"
	"testing"

	"github.com/andybalholm/brotli"
	"github.com/klauspost/compress/zstd"

	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/wire"
)

func parseResponse(encoding string, body []byte, chunkBytes int) (report Report, isFinished bool) {
	parser := NewParser(encoding)
	for chunk := range slices.Chunk(body, chunkBytes) {
		isFinished = parser.Feed(chunk)
	}
	return parser.Close(), isFinished
}

func TestServerCleared_MatchesLogVectors(t *testing.T) {
	rows := testenv.ReadGzipJSONLines[struct {
		Event json.RawMessage
		Line  string
	}](t, testenv.FindTestdata(t, "conformance/server-log.jsonl.gz"))
	if len(rows) != 11 {
		t.Fatalf("got %d vectors, expected 11", len(rows))
	}
	for _, row := range rows {
		streamedBody := "event: message_delta\ndata: " + string(row.Event) + "\n\n"
		plainBody := bytes.Replace(row.Event, []byte("message_delta"), []byte("message"), 1)
		for _, body := range [][]byte{[]byte(streamedBody), plainBody} {
			line := ""
			if report, _ := parseResponse("", body, 7); report.ServerCleared != nil {
				line = report.ServerCleared.String()
			}
			if line != row.Line {
				t.Errorf("log line for %s = %q, expected %q", body, line, row.Line)
			}
		}
	}
}

const startEvent = `data: {"type":"message_start","message":{"usage":{"input_tokens":5,"cache_read_input_tokens":70,"cache_creation_input_tokens":25}}}` + "\n\n"

var expectedUsage = &wire.Usage{PromptTokens: 100, CacheReadTokens: 70, CacheWriteTokens: 25}

var responses = map[string]struct {
	body                   string
	usage                  *wire.Usage
	isFinished, isRejected bool
}{
	"messages":               {startEvent + "data: {\"type\":\"message_delta\",\"usage\":{\"input_tokens\":900}}\n\ndata: {\"type\":\"message_stop\"}\n\n", expectedUsage, true, false},
	"usage in a later event": {"data: {\"type\":\"message_start\",\"message\":{\"usage\":{\"input_tokens\":0}}}\n\ndata: {\"type\":\"message_delta\",\"usage\":{\"input_tokens\":9}}\n\n", &wire.Usage{PromptTokens: 9}, false, false},
	"truncated":              {startEvent + `data: {"type":"content_bl`, expectedUsage, false, false},
	"error after start":      {startEvent + "data: {\"type\":\"error\"}\n\n", expectedUsage, true, false},
	"error first":            {"data: {\"type\":\"ping\"}\n\nevent: error\ndata: {\"type\":\"error\"}\n\n", nil, true, true},
	"chat": {": hello\r\n\r\ndata:{\"usage\":null}\r\n\r\ndata: {\"usage\":{\"prompt_tokens\":100,\r\n" +
		"data: \"prompt_tokens_details\":{\"cached_tokens\":70,\"cache_write_tokens\":25}}}\r\n\r\ndata: [DONE]\r\n\r\n", expectedUsage, true, false},
	"responses": {`data: {"type":"response.completed","response":{"usage":{"input_tokens":100,` +
		`"input_tokens_details":{"cached_tokens":70,"cache_write_tokens":25}}}}` + "\n\n", expectedUsage, true, false},
	"responses failed":    {"data: {\"type\":\"response.created\"}\n\ndata: {\"type\":\"response.failed\"}\n\n", nil, true, true},
	"plain":               {"\n {\"error\":null,\"usage\":{\"prompt_tokens\":3}}", &wire.Usage{PromptTokens: 3}, false, false},
	"plain error":         {`{"error":{"message":"no"}}`, nil, false, true},
	"out-of-range counts": {`{"usage":{"prompt_tokens":-4,"input_tokens":1e300}}`, nil, false, false},
}

type compressor interface {
	io.WriteCloser
	Flush() error
}

var compressors = map[string]func(io.Writer) compressor{
	"gzip":    func(w io.Writer) compressor { return gzip.NewWriter(w) },
	"deflate": func(w io.Writer) compressor { return zlib.NewWriter(w) },
	"br":      func(w io.Writer) compressor { return brotli.NewWriterLevel(w, 1) },
	"zstd": func(w io.Writer) compressor {
		encoder, _ := zstd.NewWriter(w, zstd.WithWindowSize(1<<16), zstd.WithEncoderConcurrency(1))
		return encoder
	},
}

func TestParser_ParsesEachFormatInEachEncoding(t *testing.T) {
	for name, expected := range responses {
		bodies := map[[2]string][]byte{{}: []byte(expected.body)}
		for encoding, newCompressor := range compressors {
			var buffer bytes.Buffer
			writer := newCompressor(&buffer)
			_, _ = writer.Write([]byte(expected.body))
			_ = writer.Flush()
			bodies[[2]string{encoding, "flushed"}] = bytes.Clone(buffer.Bytes())
			_ = writer.Close()
			bodies[[2]string{encoding, "closed"}] = buffer.Bytes()
		}
		for variant, body := range bodies {
			for _, chunkBytes := range []int{1, 1 << 20} {
				actual, isFinished := parseResponse(variant[0], body, chunkBytes)
				if !reflect.DeepEqual(actual.Usage, expected.usage) || isFinished != expected.isFinished || actual.IsRejected != expected.isRejected {
					t.Errorf("%s, %v, in chunks of %d bytes: usage %+v, finished %v, rejected %v, expected %+v, %v, %v", name, variant, chunkBytes, actual.Usage, isFinished, actual.IsRejected, expected.usage, expected.isFinished, expected.isRejected)
				}
			}
		}
	}
}

func FuzzParser(f *testing.F) {
	for _, response := range responses {
		f.Add([]byte(response.body), uint8(3))
	}
	f.Fuzz(func(t *testing.T, body []byte, chunkBytes uint8) {
		singleChunkReport, _ := parseResponse("", body, len(body)+1)
		if chunkedReport, _ := parseResponse("", body, int(cmp.Or(chunkBytes, 1))); !reflect.DeepEqual(singleChunkReport, chunkedReport) {
			t.Errorf("report from one chunk = %+v, from small chunks = %+v, expected equal reports", singleChunkReport, chunkedReport)
		}
		if usage := singleChunkReport.Usage; usage != nil && (min(usage.PromptTokens, usage.CacheReadTokens, usage.CacheWriteTokens) < 0 || usage.PromptTokens > wire.MaxSafeInteger) {
			t.Errorf("Usage = %+v, expected counts in the range that the pool accepts", usage)
		}
		for encoding := range compressors {
			parseResponse(encoding, body, int(cmp.Or(chunkBytes, 1)))
		}
	})
}
