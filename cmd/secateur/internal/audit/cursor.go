package audit

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/nats-io/nuid"
	"github.com/rs/zerolog"

	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/wire"
)

const (
	// serverTimeout bounds each wait for the server. When a poll times out, the cursor checks its consumer.
	serverTimeout = 5 * time.Second
	// prefetchCount bounds the memory of a non-durable cursor's buffer, because one event can be almost 1 MB.
	prefetchCount = 32
)

// cursor reads the audit events of one shard in order. It replaces the NATS library's ordered consumer, which cannot be
// durable and needs permission to delete consumers.
//
// A non-durable cursor uses an ephemeral consumer without acknowledgments. It detects a lost delivery by a gap in the
// consumer sequence, and then creates a new consumer after lastSequence. A durable cursor has one unacknowledged event
// at a time, and skips redeliveries by their stream sequence.
type cursor struct {
	js    jetstream.JetStream
	query Query
	shard int
	log   zerolog.Logger

	consumer jetstream.Consumer
	messages jetstream.MessagesContext
	// lastSequence is the stream sequence up to which every event was returned.
	lastSequence uint64
	// deliveryCount counts the messages received from consumer, to detect a lost delivery.
	deliveryCount uint64
	// backlogCount is the number of unread events among those stored when consumer was opened.
	backlogCount uint64
}

func (c *cursor) isDurable() bool { return c.query.DurableName != "" }

// open creates or looks up the consumer and starts pulling messages. A reopened cursor resumes after c.lastSequence.
func (c *cursor) open(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, serverTimeout)
	defer cancel()
	config, streamName := c.buildConsumerConfig(), store.FormatLogStreamName(c.shard)
	var consumer jetstream.Consumer
	err := error(jetstream.ErrConsumerNotFound)
	if c.isDurable() {
		consumer, err = c.js.Consumer(ctx, streamName, config.Name)
	}
	if errors.Is(err, jetstream.ErrConsumerNotFound) {
		consumer, err = c.js.CreateConsumer(ctx, streamName, config)
	}
	if err != nil {
		return fmt.Errorf("open consumer on stream %s: %w", streamName, err)
	}
	info := consumer.CachedInfo()
	if info.Config.FilterSubject != config.FilterSubject {
		return fmt.Errorf("durable name %q was created with another --session filter; use the original filter or a new name", config.Name)
	}
	batchSize := 1
	if !c.isDurable() {
		batchSize, c.lastSequence = prefetchCount, max(c.lastSequence, info.Delivered.Stream)
	}
	messages, err := consumer.Messages(jetstream.PullMaxMessages(batchSize))
	if err != nil {
		return fmt.Errorf("pull messages from stream %s: %w", streamName, err)
	}
	c.close()
	c.consumer, c.messages, c.deliveryCount, c.backlogCount = consumer, messages, 0, countUnread(info)
	return nil
}

func (c *cursor) buildConsumerConfig() jetstream.ConsumerConfig {
	// A single FilterSubject becomes part of the API subject, so NATS permissions can restrict an auditor to that
	// filter.
	config := jetstream.ConsumerConfig{FilterSubject: store.FormatAuditSubject(c.shard, c.query.Session)}
	if c.isDurable() {
		config.Name, config.Durable = c.query.DurableName, c.query.DurableName
		// MaxAckPending 1 keeps events in order, so the stream sequence identifies a redelivery.
		config.AckPolicy, config.MaxAckPending, config.AckWait = jetstream.AckExplicitPolicy, 1, 2*time.Second
	} else {
		config.Name, config.AckPolicy = "audit-"+nuid.Next(), jetstream.AckNonePolicy
		config.Replicas, config.MemoryStorage, config.InactiveThreshold = 1, true, 4*serverTimeout
	}
	switch {
	case c.consumer != nil:
		config.DeliverPolicy, config.OptStartSeq = jetstream.DeliverByStartSequencePolicy, c.lastSequence+1
	case !c.query.Since.IsZero():
		config.DeliverPolicy, config.OptStartTime = jetstream.DeliverByStartTimePolicy, &c.query.Since
	case !c.query.FromStart && !c.isDurable():
		config.DeliverPolicy = jetstream.DeliverNewPolicy
	}
	return config
}

func countUnread(info *jetstream.ConsumerInfo) uint64 {
	return info.NumPending + uint64(info.NumAckPending)
}

func (c *cursor) close() {
	if c.messages != nil {
		c.messages.Stop()
	}
}

// readBacklogEvent returns the next backlog event, or nil at the end of the backlog or after query.Until.
func (c *cursor) readBacklogEvent(ctx context.Context) (*delivery, error) {
	for c.backlogCount > 0 {
		nextDelivery, err := c.poll(ctx)
		switch {
		case err != nil:
			return nil, err
		case nextDelivery == nil:
		case !c.query.Until.IsZero() && nextDelivery.StoredAt.After(c.query.Until):
			nextDelivery.requeue()
			return nil, nil
		default:
			c.backlogCount = max(c.backlogCount, 1) - 1
			return nextDelivery, nil
		}
	}
	return nil, nil
}

// poll returns the next event. It returns nil without an error after a timeout, a redelivery or a reopened consumer.
func (c *cursor) poll(ctx context.Context) (*delivery, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	pollCtx, cancel := context.WithTimeout(ctx, serverTimeout)
	defer cancel()
	message, err := c.messages.Next(jetstream.NextContext(pollCtx))
	switch {
	case err == nil:
		return c.acceptMessage(ctx, message)
	case ctx.Err() != nil:
		return nil, ctx.Err()
	case pollCtx.Err() != nil && c.confirmIdle(ctx):
		return nil, nil
	}
	return nil, c.reopen(ctx)
}

func (c *cursor) acceptMessage(ctx context.Context, message jetstream.Msg) (*delivery, error) {
	metadata, err := message.Metadata()
	if err != nil {
		return nil, err
	}
	if c.deliveryCount++; !c.isDurable() && metadata.Sequence.Consumer != c.deliveryCount {
		return nil, c.reopen(ctx)
	}
	nextDelivery := &delivery{cursor: c, message: message}
	if metadata.Sequence.Stream <= c.lastSequence {
		return nil, nextDelivery.acknowledge(ctx)
	}
	nextDelivery.StoredAt, nextDelivery.Shard, nextDelivery.Sequence = metadata.Timestamp.UTC(), c.shard, metadata.Sequence.Stream
	c.lastSequence = nextDelivery.Sequence
	return nextDelivery, nil
}

// confirmIdle reports whether a poll timed out only because the consumer has no events to deliver. In that case it
// resets backlogCount.
func (c *cursor) confirmIdle(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, serverTimeout)
	defer cancel()
	info, err := c.consumer.Info(ctx)
	if err != nil || countUnread(info) > 0 {
		return false
	}
	if hasLostDelivery := !c.isDurable() && info.Delivered.Consumer != c.deliveryCount; hasLostDelivery {
		return false
	}
	c.backlogCount = 0 // The remaining backlog events have expired.
	return true
}

// reopen calls open. If query.Follow is set, it retries every second until ctx is canceled; otherwise it returns the
// first error.
func (c *cursor) reopen(ctx context.Context) error {
	for {
		err := c.open(ctx)
		if err == nil || !c.query.Follow || ctx.Err() != nil {
			return err
		}
		c.log.Warn().Err(err).Msg("cannot read audit events; retrying")
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(time.Second):
		}
	}
}

// delivery is an event that a cursor has received.
type delivery struct {
	Entry
	cursor  *cursor
	message jetstream.Msg
}

// dispatchEntry decodes the event, passes it to handleEntry and acknowledges it. An event that is malformed or older
// than query.Since is acknowledged without the call.
func (d *delivery) dispatchEntry(ctx context.Context, handleEntry func(*Entry) error) error {
	if err := wire.JSON.Unmarshal(d.message.Data(), &d.Event); err != nil {
		d.cursor.log.Error().Err(err).Uint64("sequence", d.Sequence).Msg("skipped a malformed audit event")
	} else if !d.StoredAt.Before(d.cursor.query.Since) {
		if err := handleEntry(&d.Entry); err != nil {
			return err
		}
	}
	return d.acknowledge(ctx)
}

func (d *delivery) acknowledge(ctx context.Context) error {
	if !d.cursor.isDurable() {
		return nil
	}
	// Ignore cancellation: an interrupt between printing and acknowledging an event would print it again in the next
	// run.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), serverTimeout)
	defer cancel()
	err := d.message.DoubleAck(ctx)
	if err != nil && d.cursor.query.Follow {
		// The server redelivers the event, and acceptMessage then acknowledges it as a duplicate.
		d.cursor.log.Warn().Err(err).Msg("cannot save the durable position; retrying on redelivery")
		return nil
	}
	if err != nil {
		return fmt.Errorf("save durable position %q: %w", d.cursor.query.DurableName, err)
	}
	return nil
}

// requeue negatively acknowledges the event of a durable cursor, so the next run receives it immediately.
func (d *delivery) requeue() {
	if d.cursor.isDurable() {
		_ = d.message.Nak() // If Nak fails, the server redelivers after AckWait.
	}
}
