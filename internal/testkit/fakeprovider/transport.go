package fakeprovider

import (
	"bytes"
	"cmp"
	"compress/gzip"
	"compress/zlib"
	"context"
	"fmt"
	"io"
	"maps"
	"mime"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/andybalholm/brotli"
	"github.com/klauspost/compress/zstd"
)

// MaxBodyBytes is the maximum size of a request body, both before and after decompression.
const MaxBodyBytes = 32 << 20

func readRequest(r *http.Request) (Request, *requestError) {
	request := Request{
		Method: r.Method, Path: r.URL.Path, Query: r.URL.RawQuery, Host: r.Host, RawPath: r.URL.EscapedPath(),
		Header: r.Header.Clone(), ContentLength: r.ContentLength,
	}
	if api := API(r.URL.Path); slices.Contains([]API{Messages, CountTokens, Chat, Responses, Compact}, api) {
		request.API = api
	}
	request.resolveRoute()
	var rejection *requestError
	if request.RawBody, rejection = readLimitedBody(r.Body); rejection != nil {
		// Drain the body. Otherwise a client that is still sending gets a connection reset instead of the error
		// response.
		_, _ = io.Copy(io.Discard, r.Body)
		return request, rejection
	}
	if request.Body, rejection = decompressBody(r.Header.Get("Content-Encoding"), request.RawBody); rejection != nil {
		return request, rejection
	}
	if request.API == "" || r.Method != http.MethodPost {
		return request, newNotFoundError(request)
	}
	return request, nil
}

func readLimitedBody(r io.Reader) ([]byte, *requestError) {
	body, err := io.ReadAll(io.LimitReader(r, MaxBodyBytes+1))
	switch {
	case err != nil:
		return body, newBadRequestError("unreadable body: %v", err)
	case len(body) > MaxBodyBytes:
		return nil, newRequestError(http.StatusRequestEntityTooLarge, "the request is larger than 32 MB")
	}
	return body, nil
}

func decompressBody(encoding string, rawBody []byte) ([]byte, *requestError) {
	switch strings.ToLower(encoding) {
	case "", "identity":
		return rawBody, nil
	case "gzip":
		reader, err := gzip.NewReader(bytes.NewReader(rawBody))
		if err != nil {
			return nil, newBadRequestError("unreadable body: %v", err)
		}
		return readLimitedBody(reader)
	case "zstd":
		reader, err := zstd.NewReader(bytes.NewReader(rawBody))
		if err != nil {
			return nil, newBadRequestError("unreadable body: %v", err)
		}
		defer reader.Close()
		return readLimitedBody(reader)
	}
	return nil, newRequestError(http.StatusUnsupportedMediaType, "unsupported Content-Encoding %q", encoding)
}

// A chunkedResponse is a response that is flushed chunk by chunk. The chunks are the events of a stream, or the two
// halves of a JSON body.
type chunkedResponse struct {
	status   int
	isStream bool
	chunks   [][]byte
	// contentType is set for a stream that does not use server-sent events.
	contentType string
}

func newJSONResponse(status int, body string) chunkedResponse {
	midpoint := len(body) / 2
	return chunkedResponse{status: status, chunks: [][]byte{[]byte(body[:midpoint]), []byte(body[midpoint:])}}
}

func newSSEResponse() chunkedResponse { return chunkedResponse{status: http.StatusOK, isStream: true} }

func (r *chunkedResponse) appendChunk(format string, args ...any) {
	r.chunks = append(r.chunks, fmt.Appendf(nil, format+"\n\n", args...))
}

// appendEvent appends a named server-sent event. Each JSON member in membersFormat must start with a comma.
func (r *chunkedResponse) appendEvent(name, membersFormat string, args ...any) {
	r.appendChunk("event: %s\ndata: {\"type\":%q%s}", name, name, fmt.Sprintf(membersFormat, args...))
}

// send writes the response. It returns an error only if the client has disconnected.
func (r chunkedResponse) send(w http.ResponseWriter, request *http.Request, reply Reply) error {
	w.Header().Set("Content-Type", "application/json")
	if r.isStream {
		w.Header().Set("Content-Type", cmp.Or(r.contentType, "text/event-stream; charset=utf-8"))
	}
	chunks := r.chunks
	if encoding := chooseEncoding(request.Header); encoding != "" {
		w.Header().Set("Content-Encoding", encoding)
		chunks = compressChunks(encoding, chunks)
	}
	if !r.isStream {
		w.Header().Set("Content-Length", strconv.Itoa(len(slices.Concat(chunks...))))
	}
	maps.Copy(w.Header(), reply.Header)
	w.WriteHeader(r.status)

	if reply.DropConnection {
		chunks = chunks[:len(chunks)/2]
	}
	for i, chunk := range chunks {
		if i == len(chunks)-1 && !waitForGate(request.Context(), reply.LastChunkGate) {
			return request.Context().Err()
		}
		if _, err := w.Write(chunk); err != nil {
			return err
		}
		if err := http.NewResponseController(w).Flush(); err != nil {
			return err
		}
	}
	return nil
}

// waitForGate blocks until gate is closed or ctx is done, and reports whether the client is still connected. A nil gate
// does not block.
func waitForGate(ctx context.Context, gate <-chan struct{}) bool {
	if gate != nil {
		select {
		case <-gate:
		case <-ctx.Done():
		}
	}
	return ctx.Err() == nil
}

type compressor interface {
	io.WriteCloser
	Flush() error
}

var compressorByEncoding = map[string]func(io.Writer) compressor{
	"gzip":    func(w io.Writer) compressor { return gzip.NewWriter(w) },
	"deflate": func(w io.Writer) compressor { return zlib.NewWriter(w) },
	"br":      func(w io.Writer) compressor { return brotli.NewWriterLevel(w, 4) },
	"zstd": func(w io.Writer) compressor {
		encoder, _ := zstd.NewWriter(w) // NewWriter fails only for an invalid option.
		return encoder
	},
}

// chooseEncoding returns the first supported encoding that Accept-Encoding allows, or "".
func chooseEncoding(header http.Header) string {
	for _, acceptedEncoding := range splitHeaderValues(header, "Accept-Encoding") {
		name, params, _ := mime.ParseMediaType(acceptedEncoding)
		quality, parseErr := strconv.ParseFloat(params["q"], 64)
		if compressorByEncoding[name] != nil && (parseErr != nil || quality > 0) {
			return name
		}
	}
	return ""
}

// compressChunks flushes after each chunk, so that a client can decode a chunk before the next one arrives.
func compressChunks(encoding string, chunks [][]byte) [][]byte {
	var buffer bytes.Buffer // Writes to a bytes.Buffer cannot fail, so compressor errors are ignored.
	writer := compressorByEncoding[encoding](&buffer)
	compressedChunks := make([][]byte, len(chunks))
	for i, chunk := range chunks {
		_, _ = writer.Write(chunk)
		if i < len(chunks)-1 {
			_ = writer.Flush()
		} else {
			_ = writer.Close()
		}
		compressedChunks[i] = bytes.Clone(buffer.Bytes())
		buffer.Reset()
	}
	return compressedChunks
}

// splitHeaderValues returns the elements of a comma-separated header.
func splitHeaderValues(header http.Header, name string) []string {
	elements := strings.Split(strings.Join(header.Values(name), ","), ",")
	for i := range elements {
		elements[i] = strings.TrimSpace(elements[i])
	}
	return elements
}
