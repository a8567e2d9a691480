package client

import (
	"context"
	"fmt"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

// recallTimeout exceeds the worker's own timeout, because a recall, unlike a model request, has no fallback.
const recallTimeout = 6 * time.Second

type (
	// Recall requests a pruned result by the ID in its stub, or by a Query with the caller's Secret.
	Recall = wire.RecallRequest
	// Recalled is the reply to a Recall: a Status, a page of Text, the offset of the Next page, and Files.
	Recalled = wire.RecallReply
)

// The values of Recalled.Status. Every status is final: a retry does not change it.
const (
	RecallFound       = wire.RecallFound
	RecallUnknown     = wire.RecallUnknown
	RecallExpired     = wire.RecallExpired
	RecallNeverStored = wire.RecallNeverStored
)

// Recall returns one page of a pruned result, with the complete data of its files.
func (c *Client) Recall(ctx context.Context, request Recall) (*Recalled, error) {
	page, err := c.fetchRecallPage(ctx, &request)
	if err != nil || request.File != 0 {
		return page, err
	}
	for i := range page.Files {
		for file := &page.Files[i]; len(file.Data) < file.Size; {
			request.File, request.Offset = i+1, len(file.Data)
			filePage, err := c.fetchRecallPage(ctx, &request)
			if err != nil || filePage.Status != RecallFound {
				return filePage, err
			}
			if len(filePage.Files) != 1 || filePage.Files[0].Size != file.Size || filePage.Files[0].Data == "" {
				return nil, fmt.Errorf("read recalled file %d: the query matched a different result between pages", request.File)
			}
			file.Data += filePage.Files[0].Data
		}
	}
	return page, nil
}

func (c *Client) fetchRecallPage(ctx context.Context, request *Recall) (*Recalled, error) {
	data, err := wire.Msgpack.Marshal(request)
	if err != nil {
		return nil, err
	}
	msg, err := c.transport.roundTrip(ctx, time.Now().Add(max(c.timeout, recallTimeout)),
		&nats.Msg{Subject: subjects.Recall, Data: data, Header: nats.Header{wire.HeaderContentType: {wire.ContentTypeMsgpack}}})
	if err != nil {
		return nil, fmt.Errorf("send request to the pool on %s: %w", subjects.Recall, err)
	}
	var reply struct {
		wire.RecallReply
		wire.ErrorReply
	}
	if err := wire.ParseEncoding(msg.Header.Get(wire.HeaderContentType)).Unmarshal(msg.Data, &reply); err != nil {
		return nil, fmt.Errorf("decode the pool's reply: %w", err)
	}
	if reply.Error != nil {
		return nil, reply.Error
	}
	return &reply.RecallReply, nil
}
