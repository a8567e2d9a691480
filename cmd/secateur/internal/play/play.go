// Package play sends a recorded session through a pool as a gateway would, with the recorded timestamps and no delays.
// Player yields one Step per request, and Report summarizes the steps.
package play

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/rs/zerolog"

	"github.com/secateur/secateur/client"
	"github.com/secateur/secateur/internal/agentlog"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

const (
	// requestTimeout is long because no model request is blocked, so a late answer is better than a degraded view.
	requestTimeout = 30 * time.Second
	// eventTimeout is short because the audit event is stored before the answer is sent.
	eventTimeout = 3 * time.Second
)

// Player plays sessions through the pool that Conn is connected to.
type Player struct {
	Conn   *nats.Conn
	Config wire.Config
	// ContextWindow is in tokens; 0 selects the window of the recorded model.
	ContextWindow int64
	Log           zerolog.Logger
}

// Step is one model request of a session.
type Step struct {
	// Number is the 1-based position of the request in the session.
	Number    int
	StartTime time.Time
	// IdleDuration is the time since the previous request.
	IdleDuration time.Duration
	History      [][]byte
	View         *client.View
	// Event is the audit event of the round that the request triggered, or nil.
	Event *wire.Event
}

// Play sends the requests of session under sessionID and yields a Step for each. The sequence ends at the first error.
func (p *Player) Play(ctx context.Context, sessionID string, session *agentlog.Session) iter.Seq2[*Step, error] {
	return func(yield func(*Step, error) bool) {
		events, unsubscribe, err := p.subscribeToEvents(sessionID)
		if err != nil {
			yield(nil, err)
			return
		}
		defer unsubscribe()
		gateway := client.New(p.Conn, client.Options{Deadline: requestTimeout})
		previousStep := &Step{}
		for recordedRequest, history := range session.Histories() {
			step := previousStep.buildNextStep(recordedRequest, history)
			step.View = gateway.Project(ctx, client.Request{
				Session: sessionID, Format: wire.Format(session.Format), Messages: step.History, At: step.StartTime,
				Route:  &wire.Route{Provider: recordedRequest.Provider, Model: recordedRequest.Model},
				Config: &p.Config, ContextWindow: p.ContextWindow,
			})
			if err = step.View.Degraded; err == nil {
				err = gateway.Report(ctx, step.View, buildOutcome(recordedRequest))
			}
			if err != nil {
				yield(nil, fmt.Errorf("request %d: %w", step.Number, addErrorHint(err)))
				return
			}
			if step.View.Reason == wire.ReasonPruned {
				step.Event = p.waitForEvent(events, step.View.RequestID)
			}
			if !yield(step, nil) {
				return
			}
			previousStep = step
		}
	}
}

func (s *Step) buildNextStep(recordedRequest *agentlog.Request, history [][]byte) *Step {
	nextStep := &Step{Number: s.Number + 1, StartTime: time.UnixMilli(recordedRequest.StartedAtMs), History: history}
	if s.Number > 0 {
		nextStep.IdleDuration = nextStep.StartTime.Sub(s.StartTime)
	}
	return nextStep
}

func buildOutcome(recordedRequest *agentlog.Request) client.Outcome {
	outcome := client.Outcome{Success: !recordedRequest.HasFailed}
	if usage := recordedRequest.Usage; usage.PromptTokens > 0 {
		outcome.Usage = &wire.Usage{
			PromptTokens: int64(usage.PromptTokens), CacheReadTokens: int64(usage.CacheReadTokens), CacheWriteTokens: int64(usage.CacheWriteTokens),
		}
	}
	return outcome
}

func addErrorHint(err error) error {
	if errors.Is(err, nats.ErrNoResponders) {
		return fmt.Errorf("%w; start a worker on this server, or omit --nats-url", err)
	}
	return err
}

// subscribeToEvents returns a channel of the audit events of sessionID. The channel buffers 16 events, and further
// events are dropped.
func (p *Player) subscribeToEvents(sessionID string) (events <-chan *wire.Event, unsubscribe func(), err error) {
	eventQueue := make(chan *wire.Event, 16)
	subscription, err := p.Conn.Subscribe(subjects.Cleared, func(message *nats.Msg) {
		var event wire.Event
		if wire.JSON.Unmarshal(message.Data, &event) == nil && event.Session == sessionID {
			select {
			case eventQueue <- &event:
			default:
			}
		}
	})
	if err != nil {
		return nil, nil, fmt.Errorf("subscribe to %s: %w", subjects.Cleared, err)
	}
	return eventQueue, func() { _ = subscription.Unsubscribe() }, nil
}

func (p *Player) waitForEvent(events <-chan *wire.Event, requestID string) *wire.Event {
	for timeout := time.After(eventTimeout); ; {
		select {
		case event := <-events:
			if event.RequestID == requestID && !event.IsRollback {
				return event
			}
		case <-timeout:
			p.Log.Warn().Msgf("timed out waiting for the audit event of a round; check that the NATS user may subscribe to %s", subjects.Cleared)
			return nil
		}
	}
}
