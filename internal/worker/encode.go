package worker

import (
	"maps"
	"strings"

	"github.com/nats-io/nats.go"

	"github.com/secateur/secateur/internal/wire"
)

const (
	// reservedHeaderBytes is the part of max_payload that is reserved for an answer's headers, excluding the member
	// list.
	reservedHeaderBytes = 128
	// maxErrorBytes is the length at which an error message is truncated, since it may quote a long value.
	maxErrorBytes = 2048
)

// msgpackHeader is shared by all answers and must not be modified.
var msgpackHeader = nats.Header{wire.HeaderContentType: {wire.ContentTypeMsgpack}}

func selectContentTypeHeader(encoding wire.Encoding) nats.Header {
	if encoding == wire.Msgpack {
		return msgpackHeader
	}
	return nil
}

func addMemberListHeader(header nats.Header, memberList string) nats.Header {
	if memberList == "" {
		return header
	}
	extendedHeader := nats.Header{wire.HeaderWorkers: {memberList}}
	maps.Copy(extendedHeader, header)
	return extendedHeader
}

// encodeAnswer encodes answer in at most maxBytes. It omits trailing edits if necessary, and sets MoreEditsFrom to the
// message index of the first omitted edit.
func encodeAnswer(encoding wire.Encoding, answer *wire.Answer, maxBytes int) ([]byte, error) {
	for {
		body, err := encoding.MarshalAnswer(*answer)
		switch {
		case err != nil || len(body) <= maxBytes:
			return body, err
		case answer.Messages != nil:
			return nil, wire.Errorf(wire.CodeTooLarge, "with the view the answer has %d bytes, and max_payload leaves %d; send the request without `view` and apply the edits", len(body), maxBytes)
		case len(answer.Edits) <= 1:
			return nil, wire.Errorf(wire.CodeTooLarge, "with a single edit the answer has %d bytes, and max_payload leaves %d", len(body), maxBytes)
		}
		// Edits have similar sizes, so a proportional estimate with a 10% margin almost always fits.
		editCount := max(1, int(0.9*float64(len(answer.Edits))*float64(maxBytes)/float64(len(body))))
		answer.MoreEditsFrom, answer.Edits = answer.Edits[editCount].Index, answer.Edits[:editCount]
	}
}

func encodeFailure(encoding wire.Encoding, failure wire.Error, requestID string) ([]byte, error) {
	failure.RequestID = requestID
	if len(failure.Message) > maxErrorBytes {
		failure.Message = failure.Message[:maxErrorBytes] + "..."
	}
	failure.Message = strings.ToValidUTF8(failure.Message, "\uFFFD")
	return encoding.Marshal(wire.ErrorReply{Error: &failure})
}
