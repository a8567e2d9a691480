package client

import (
	"context"
	"time"

	"github.com/secateur/secateur/internal/wire"
)

const (
	// smallUploadBytes is the size up to which sending new messages is cheaper than probing whether the pool has them.
	smallUploadBytes = 64 << 10
	// smallUploadDivisor also limits such an upload to 1/smallUploadDivisor of the server's max_payload.
	smallUploadDivisor = 8
	// maxPageMessages bounds the time that a worker spends on a page of very small messages.
	maxPageMessages = 2000
	// messageOverheadBytes is the size of the longest msgpack header of a message.
	messageOverheadBytes = 5
	// pageOverheadBytes is reserved for the NATS headers, the base, a fragment's fields and an outcome.
	pageOverheadBytes = 1024
	// timeoutPerByte is half a second per megabyte, about fifty times the processing time of an idle worker.
	timeoutPerByte = 500 * time.Nanosecond
)

// uploadHistory sends pages until the remaining messages fit in one request, and returns that request unsent.
func (x *exchange) uploadHistory(ctx context.Context) (wire.Request, error) {
	messageCount, limitBytes := len(x.diff.messages), int(x.transport.maxPayloadBytes.Load())
	if x.findPageEnd(min(smallUploadBytes, limitBytes/smallUploadDivisor)) == messageCount {
		return x.buildPageRequest(messageCount), nil
	}
	encodedBaseRequest, err := wire.Msgpack.Marshal(&x.baseRequest)
	if err != nil {
		return wire.Request{}, err
	}
	availableBytes := limitBytes - len(encodedBaseRequest) - pageOverheadBytes
	if availableBytes < pageOverheadBytes {
		return wire.Request{}, wire.Errorf(wire.CodeTooLarge, "build page: the route, settings and tool names take %d bytes, which leaves no space for messages within the limit of %d bytes", len(encodedBaseRequest), limitBytes)
	}
	if !x.hasAnswer && (x.isStoredCountUncertain || x.findPageEnd(availableBytes) < messageCount) {
		// Probe with the entire history as the base. If the pool has less, its base-mismatch error lists the stored
		// prefixes.
		probe := x.baseRequest
		probe.Base = x.diff.newBase(messageCount)
		return probe, nil
	}
	for {
		end := x.findPageEnd(availableBytes)
		request := x.buildPageRequest(end)
		x.extendDeadline(countContentBytes(&request))
		switch {
		case end == messageCount || request.IsPeek:
			return request, nil
		case end == x.storedCount:
			end++
			err = x.sendFragments(ctx, availableBytes)
		default:
			request.HasMore = true
			_, err = x.sendRequest(ctx, &request, end)
		}
		if err != nil {
			return wire.Request{}, err
		}
		x.storedCount = end
	}
}

// sendFragments sends the message at index storedCount in fragments of at most availableBytes.
func (x *exchange) sendFragments(ctx context.Context, availableBytes int) error {
	message := x.diff.messages[x.storedCount]
	digest := wire.ComputeDigest(message).String()
	for offset := 0; offset < len(message); offset += availableBytes {
		end := min(offset+availableBytes, len(message))
		request := x.buildPageRequest(x.storedCount)
		request.HasMore = true
		request.Fragment = &wire.Fragment{Digest: digest, Size: len(message), Offset: offset, Data: message[offset:end]}
		if end < len(message) {
			x.extendDeadline(availableBytes)
		} else {
			x.extendDeadline(len(message)) // on the last fragment, the worker parses and stores the entire message
		}
		if _, err := x.sendRequest(ctx, &request, x.storedCount); err != nil {
			return err
		}
	}
	return nil
}

// findPageEnd returns the end index of the longest run of messages from storedCount that fits in availableBytes.
func (x *exchange) findPageEnd(availableBytes int) int {
	messages, end := x.diff.messages, x.storedCount
	for ; end < min(len(messages), x.storedCount+maxPageMessages); end++ {
		if availableBytes -= len(messages[end]) + messageOverheadBytes; availableBytes < 0 {
			break
		}
	}
	return end
}

func (x *exchange) buildPageRequest(end int) wire.Request {
	request := x.baseRequest
	request.Base = x.diff.newBase(x.storedCount)
	if end > x.storedCount {
		request.Messages = x.diff.messages[x.storedCount:end]
	}
	return request
}

// extendDeadline extends the deadline for a page of pageBytes. It does nothing until the pool has answered, because the
// pool may be unavailable.
func (x *exchange) extendDeadline(pageBytes int) {
	deadline := time.Now().Add(x.minPageTimeout + time.Duration(pageBytes)*timeoutPerByte)
	if x.hasAnswer && deadline.After(x.deadline) {
		x.deadline = deadline
	}
}

func countContentBytes(request *wire.Request) int {
	totalBytes := 0
	if request.Fragment != nil {
		totalBytes = len(request.Fragment.Data)
	}
	for _, message := range request.Messages {
		totalBytes += len(message) + messageOverheadBytes
	}
	return totalBytes
}
