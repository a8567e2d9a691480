package store

import (
	"context"
	"encoding/json/v2"
	"fmt"
	"iter"
	"strconv"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/secateur/secateur/internal/natsutil"
)

// Pages are small because a direct get holds a server lock that blocks writes.
const (
	maxPageMessages = 256
	maxPageBytes    = 1 << 20
)

// readTimeout bounds a read from a failed server, if the caller set no earlier deadline.
const readTimeout = 10 * time.Second

// maxLagAttempts bounds the retries for a lagging replica, to about 0.2 s in total.
const maxLagAttempts = 12

// storedMessage is a message in a stream.
type storedMessage struct {
	Sequence uint64 `json:"seq"`
	Data     []byte `json:"data"`
	// Subject and Time are set only by reads.
	Subject string    `json:"subject"`
	Time    time.Time `json:"time"`
}

// getRequest is the body of JetStream's DIRECT.GET and STREAM.MSG.GET requests.
type getRequest struct {
	Sequence      uint64    `json:"seq,omitzero"`
	StartTime     time.Time `json:"start_time,omitzero"`
	NextBySubject string    `json:"next_by_subj,omitempty"`
	LastBySubject string    `json:"last_by_subj,omitempty"`
	BatchSize     int       `json:"batch,omitzero"`
	MaxBytes      int       `json:"max_bytes,omitzero"`
}

// directReader is an inbox subscription that is reused across direct gets. In a pool with several workers most requests
// read a log tail, and each new subscription is propagated to the whole cluster.
type directReader struct {
	subscription *nats.Subscription
	replies      chan *nats.Msg
}

func (r *directReader) close() {
	if r != nil && r.subscription != nil {
		_ = r.subscription.Unsubscribe() // fails only on a closed connection
	}
}

// scanSubject yields the messages on subject from startSequence. It reads from any replica, so the result may be stale.
func (s *Store) scanSubject(ctx context.Context, streamName, subject string, startSequence uint64) iter.Seq2[storedMessage, error] {
	return func(yield func(storedMessage, error) bool) {
		for hasMore := true; hasMore; {
			var page []storedMessage
			var err error
			page, hasMore, err = s.readPage(ctx, streamName, getRequest{Sequence: max(startSequence, 1), NextBySubject: subject, BatchSize: maxPageMessages, MaxBytes: maxPageBytes})
			if err != nil {
				yield(storedMessage{}, err)
				return
			}
			for _, message := range page {
				if !yield(message, nil) {
					return
				}
				startSequence = message.Sequence + 1
			}
		}
	}
}

// scanFunc is the signature of scanSubject and scanLeader.
type scanFunc func(ctx context.Context, streamName, subject string, startSequence uint64) iter.Seq2[storedMessage, error]

// scanLeader is like scanSubject, but reads from the leader. On a cluster each message costs a round trip.
func (s *Store) scanLeader(ctx context.Context, streamName, subject string, startSequence uint64) iter.Seq2[storedMessage, error] {
	if !s.IsReplicated() {
		return s.scanSubject(ctx, streamName, subject, startSequence)
	}
	return func(yield func(storedMessage, error) bool) {
		for {
			message, err := s.readFromLeader(ctx, streamName, getRequest{Sequence: max(startSequence, 1), NextBySubject: subject})
			if err == nil && message.Sequence == 0 || !yield(message, err) || err != nil {
				return
			}
			startSequence = message.Sequence + 1
		}
	}
}

// readSingleMessage returns the data on a subject that holds at most one message, or nil. With replicas it retries an
// empty result up to maxLagAttempts times.
func (s *Store) readSingleMessage(ctx context.Context, streamName, subject string) ([]byte, error) {
	for attempt := 1; ; attempt++ {
		page, _, err := s.readPage(ctx, streamName, getRequest{Sequence: 1, NextBySubject: subject, BatchSize: 1})
		if len(page) > 0 {
			return page[0].Data, nil
		}
		if err != nil || s.replicaCount == 1 || attempt == maxLagAttempts {
			return nil, err
		}
		if err := natsutil.SleepWithBackoff(ctx, attempt); err != nil {
			return nil, classifyError("read "+streamName, err)
		}
	}
}

// readPage performs one batched direct get with a reader from readerPool.
func (s *Store) readPage(ctx context.Context, streamName string, query getRequest) (readPage []storedMessage, hasMore bool, err error) {
	var reader *directReader
	select {
	case reader = <-s.readerPool:
	case <-ctx.Done():
		return nil, false, classifyError("read "+streamName, ctx.Err())
	}
	if reader == nil {
		reader = &directReader{replies: make(chan *nats.Msg, maxPageMessages+1)}
		reader.subscription, err = s.nc.ChanSubscribe(s.nc.NewInbox(), reader.replies)
	}
	if err == nil {
		readPage, hasMore, err = reader.fetchPage(ctx, s.nc, streamName, query)
	}
	if err != nil {
		reader.close() // late replies must not reach the next read
		reader, err = nil, classifyError("read "+streamName, err)
	}
	s.readerPool <- reader
	return readPage, hasMore, err
}

func (r *directReader) fetchPage(ctx context.Context, nc *nats.Conn, streamName string, query getRequest) (messages []storedMessage, hasMore bool, err error) {
	request, err := json.Marshal(&query)
	if err != nil {
		return nil, false, err
	}
	if err := nc.PublishRequest("$JS.API.DIRECT.GET."+streamName, r.subscription.Subject, request); err != nil {
		return nil, false, err
	}
	timer := time.NewTimer(readTimeout)
	defer timer.Stop()
	for {
		var reply *nats.Msg
		select {
		case reply = <-r.replies:
		case <-timer.C:
			return nil, false, nats.ErrTimeout
		case <-ctx.Done():
			return nil, false, ctx.Err()
		}
		switch status := reply.Header.Get("Status"); status {
		case "":
			// A dropped reply must fail the read, or it would be mistaken for a gap in the log.
			if len(messages) > 0 && reply.Header.Get("Nats-Last-Sequence") != strconv.FormatUint(messages[len(messages)-1].Sequence, 10) {
				return nil, false, fmt.Errorf("direct get reply lost: Nats-Last-Sequence is %q, expected %d", reply.Header.Get("Nats-Last-Sequence"), messages[len(messages)-1].Sequence)
			}
			sequence, err := strconv.ParseUint(reply.Header.Get(jetstream.SequenceHeader), 10, 64)
			if err != nil {
				return nil, false, err
			}
			timestamp, _ := time.Parse(time.RFC3339Nano, reply.Header.Get(jetstream.TimeStampHeaer)) // the server always sets it
			messages = append(messages, storedMessage{sequence, reply.Data, reply.Header.Get(jetstream.SubjectHeader), timestamp})
		case "204":
			return messages, reply.Header.Get("Nats-Num-Pending") != "0", nil
		case "404":
			return nil, false, nil
		case "503":
			return nil, false, nats.ErrNoResponders
		default:
			return nil, false, fmt.Errorf("direct get returned status %s %s", status, reply.Header.Get("Description"))
		}
	}
}

// readFromLeader reads one message from the stream's leader, which unlike a replica does not lag. It returns the zero
// message if none matches query.
func (s *Store) readFromLeader(ctx context.Context, streamName string, query getRequest) (storedMessage, error) {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	request, err := json.Marshal(&query)
	if err != nil {
		return storedMessage{}, err
	}
	reply, err := s.nc.RequestWithContext(ctx, "$JS.API.STREAM.MSG.GET."+streamName, request)
	if err != nil {
		return storedMessage{}, classifyError("read "+streamName, err)
	}
	var response struct {
		Error   *jetstream.APIError `json:"error"`
		Message storedMessage       `json:"message"`
	}
	if err := json.Unmarshal(reply.Data, &response); err != nil {
		return storedMessage{}, classifyError("read "+streamName, err)
	}
	if response.Error != nil && response.Error.ErrorCode != jetstream.JSErrCodeMessageNotFound {
		return storedMessage{}, classifyError("read "+streamName, response.Error)
	}
	return response.Message, nil
}
