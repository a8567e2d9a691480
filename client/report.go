package client

import (
	"context"
	"fmt"
	"time"

	"github.com/secateur/secateur/internal/wire"
)

// Report sends the pool the outcome of the model request that used view. A success marks the provider's cache as warm.
// If delivery fails, the outcome accompanies the session's next request, so the caller only needs to log the error.
// With Branches, delivery is also retried in the background. A peek is not reported.
//
// Report may be called once when the response begins, and again with the usage.
func (c *Client) Report(ctx context.Context, view *View, outcome Outcome) error {
	deliverOutcome, err := c.stageOutcome(view, outcome)
	if deliverOutcome == nil {
		return err
	}
	return deliverOutcome(ctx)
}

// ReportLater is an asynchronous Report. The pool receives the outcome no later than the session's next request through
// this client.
func (c *Client) ReportLater(view *View, outcome Outcome) error {
	deliverOutcome, err := c.stageOutcome(view, outcome)
	if deliverOutcome != nil {
		c.outbox.asyncReports.Go(func() { _ = deliverOutcome(context.Background()) }) // on error, the outcome remains pending
	}
	return err
}

// Flush waits for the reports in flight, and retries once the delivery of those that an outage delayed. No other call
// may be in progress.
func (c *Client) Flush(ctx context.Context) error {
	c.outbox.asyncReports.Wait()
	return c.deliverBacklogs(ctx)
}

// stageOutcome stores outcome in the view's session. It returns the function that sends the outcome, or nil if there is
// nothing to send immediately.
func (c *Client) stageOutcome(view *View, outcome Outcome) (deliverOutcome func(context.Context) error, err error) {
	if view == nil || view.token == "" {
		return nil, wire.Errorf(wire.CodeBadRequest, "report outcome: the view is nil or has no session")
	}
	if view.isPeek {
		return nil, nil
	}
	wireOutcome, err := outcome.toWire(view)
	if err != nil {
		return nil, err
	}
	session := c.sessions.acquire(view.token)
	defer c.sessions.release(session)
	if wireOutcome.Branch != nil && outcome.Success && (outcome.Refused || outcome.DropBlock) {
		session.rollBackEdits(view, outcome.selectSentView(view), outcome.DropBlock)
	}
	if wireOutcome.Branch != nil && view.Degraded != nil {
		if view.isReported = true; outcome.Success {
			c.recordDegradedRequest(session, view, wireOutcome)
		} else if session.cancelBackfill(view.RequestID) {
			c.outbox.updateSize(session)
			view.isBacklogged = false
		}
		return nil, nil
	}
	session.setPendingOutcome(wireOutcome)
	return func(ctx context.Context) error {
		session := c.sessions.acquire(view.token)
		defer c.sessions.release(session)
		err := c.sendOutcome(ctx, session, wireOutcome, time.Now().Add(c.timeout))
		if err != nil && wireOutcome.Branch != nil {
			c.enqueueEntry(session, func(int) *backlogEntry { return &backlogEntry{outcome: wireOutcome, enqueuedAt: time.Now()} })
		}
		return err
	}, nil
}

func (c *Client) sendOutcome(ctx context.Context, session *session, outcome *wire.Outcome, deadline time.Time) error {
	ack, err := c.transport.callPool(ctx, deadline, session.token, session.token.Outcome(), outcome, 0)
	if err != nil {
		return fmt.Errorf("report outcome: %w", err)
	}
	session.acknowledgeOutcome(outcome, ack.storedRevision)
	return nil
}
