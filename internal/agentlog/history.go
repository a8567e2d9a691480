package agentlog

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/zeebo/xxh3"
)

// maxRescannedMessages bounds the messages of one log that are processed again because of compactions, the only source
// of quadratic work.
const maxRescannedMessages = 5_000_000

var errRescanLimit = fmt.Errorf("compactions in the log repeat more than the limit of %d messages", maxRescannedMessages)

// defaultStartMs is the start time of a session that has no timestamps.
var defaultStartMs = time.Date(2026, time.January, 1, 0, 0, 0, 0, time.UTC).UnixMilli()

// history is a persistent linked list of messages, referenced by its last node. Histories share their prefixes, so
// branching copies nothing. A nil *history is the empty history.
type history struct {
	previous *history
	length   int
	message  []byte
	// requestIndex is the index, in owner.Requests, of a request whose history contains the message.
	requestIndex int
	owner        *sessionBuilder
}

func (h *history) len() int {
	if h == nil {
		return 0
	}
	return h.length
}

// listMessagesAfter returns the messages that follow the first prefixLength messages.
func (h *history) listMessagesAfter(prefixLength int) (messages [][]byte) {
	for ; h.len() > prefixLength; h = h.previous {
		messages = append(messages, h.message)
	}
	slices.Reverse(messages)
	return messages
}

func (h *history) appendMessage(message []byte) *history {
	return &history{previous: h, length: h.len() + 1, message: message}
}

// exchange pairs the history that a request sent with that history extended by the reply.
type exchange struct {
	requestHistory, replyHistory *history
	// replyID distinguishes replies with equal content and is preserved in a copied log. It is an id or a timestamp
	// from the log.
	replyID string
}

// sessionBuilder accumulates a Session while a log is parsed. Each request references its full history in exchanges
// until buildSession delta-encodes the requests.
type sessionBuilder struct {
	Session
	exchanges   []exchange
	rescanCount int
}

func (b *sessionBuilder) recordRequest(requestHistory *history, request Request) {
	b.exchanges = append(b.exchanges, exchange{requestHistory: requestHistory})
	b.Requests = append(b.Requests, request)
}

// recordReply records replyHistory as the end of the reply to the latest request.
func (b *sessionBuilder) recordReply(replyHistory *history) {
	b.exchanges[len(b.exchanges)-1].replyHistory = replyHistory
}

func (b *sessionBuilder) addNote(note string) {
	if !slices.Contains(b.Notes, note) {
		b.Notes = append(b.Notes, note)
	}
}

func (b *sessionBuilder) countRescan() error {
	if b.rescanCount++; b.rescanCount > maxRescannedMessages {
		return errRescanLimit
	}
	return nil
}

// buildSession delta-encodes each request against an earlier request, so that each message is in the NewMessages of
// only one request. It walks each history backwards and marks the nodes; the first node that is already marked gives
// the base request and the prefix length.
func (b *sessionBuilder) buildSession() Session {
	for i, exchange := range b.exchanges {
		request, node := &b.Requests[i], exchange.requestHistory
		for ; node != nil && node.owner != b; node = node.previous {
			node.owner, node.requestIndex = b, i
		}
		if node != nil {
			request.PrefixLength, request.SkippedRequestCount, node.requestIndex = node.length, i-1-node.requestIndex, i
		}
		request.NewMessages, request.Reply = exchange.requestHistory.listMessagesAfter(request.PrefixLength), exchange.replyHistory.listMessagesAfter(exchange.requestHistory.len())
		request.DeduplicationKey = exchange.computeDeduplicationKey(request)
	}
	b.reconcileFormat()
	b.normalizeTimestamps()
	b.noteMissingUsage()
	return b.Session
}

// computeDeduplicationKey hashes message content as well as replyID, because gateways and generated logs reuse ids.
func (e *exchange) computeDeduplicationKey(request *Request) uint64 {
	hasReplyID := e.replyID != "" && e.replyID != "0"
	if len(request.Reply) == 0 || request.Usage.PromptTokens == 0 && !hasReplyID {
		return 0
	}
	hash := xxh3.HashString(fmt.Sprint(e.replyID, request.Model, request.Usage.PromptTokens, request.Usage.CacheReadTokens))
	if e.requestHistory != nil {
		hash = xxh3.HashSeed(e.requestHistory.message, hash)
	}
	// The low bit is set because 0 means no key.
	return xxh3.HashSeed(request.Reply[0], hash) | 1
}

// normalizeTimestamps fills in missing start times at DefaultRequestInterval, and makes the start times non-decreasing.
func (b *sessionBuilder) normalizeTimestamps() {
	intervalMs, previousMs := DefaultRequestInterval.Milliseconds(), defaultStartMs
	if firstTimedIndex := slices.IndexFunc(b.Requests, func(request Request) bool { return request.StartedAtMs > 0 }); firstTimedIndex >= 0 {
		previousMs = b.Requests[firstTimedIndex].StartedAtMs - int64(firstTimedIndex)*intervalMs
	}
	previousMs -= intervalMs
	untimedCount := 0
	for i := range b.Requests {
		request := &b.Requests[i]
		if request.StartedAtMs <= 0 {
			request.StartedAtMs = previousMs + intervalMs
			untimedCount++
		} else if request.StartedAtMs < previousMs {
			// Without clamping, the jump forward to the next timestamp would be counted as idle time.
			request.StartedAtMs = previousMs
			b.addNote("some timestamps run backwards: each such request was assigned the start time of the previous request")
		}
		previousMs = request.StartedAtMs
	}
	if untimedCount > 0 {
		b.addNote(fmt.Sprintf("no timestamps for %s: assumed to be %s apart", b.formatRequestCount(untimedCount), DefaultRequestInterval))
	}
}

func (b *sessionBuilder) noteMissingUsage() {
	missingCount := 0
	for _, request := range b.Requests {
		if request.Usage.PromptTokens == 0 && !request.HasFailed {
			missingCount++
		}
	}
	if missingCount > 0 {
		b.addNote("no usage for " + b.formatRequestCount(missingCount))
	}
}

func (b *sessionBuilder) formatRequestCount(requestCount int) string {
	if requestCount == len(b.Requests) {
		return "any request"
	}
	return fmt.Sprintf("%d of %d requests", requestCount, len(b.Requests))
}

// buildSessions builds a Session from each builder that has at least one request.
func buildSessions(builders []*sessionBuilder) ([]Session, error) {
	var sessions []Session
	rescanCount := 0
	for _, builder := range builders {
		if len(builder.Requests) == 0 {
			continue
		}
		// The history that a sub-agent inherits from its parent also counts as rescanned.
		if rescanCount += builder.rescanCount + builder.exchanges[0].requestHistory.len(); rescanCount > maxRescannedMessages {
			return nil, errRescanLimit
		}
		sessions = append(sessions, builder.buildSession())
	}
	if len(sessions) == 0 {
		return nil, ErrNoRequests
	}
	return sessions, nil
}

// formatSessionName returns the name of session id in a log that contains several sessions.
func formatSessionName(logName, id string) string {
	return logName + "#" + strings.ToValidUTF8(id, "?")
}
