package worker

import (
	"context"

	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/wire"
)

func (w *Worker) reportLoss(loss store.Loss, saveErr error) {
	loss.Log(w.log)
	w.metrics.losses.WithLabelValues(string(loss.Kind)).Inc()
	if saveErr != nil {
		w.warnings.startWarning("evidence").Err(saveErr).Str("loss", loss.ID).Msg("could not store the loss record")
	}
}

// requestLostBodies rejects the base of a request once after message bodies were lost, which makes the gateway resend
// the complete history. For a request without a base, it sets c.isResend if the first message is already stored.
func (c *sessionCall) requestLostBodies(request *wire.Request) error {
	if request.Base == nil || request.Base.Count == 0 {
		c.isResend = len(request.Messages) > 0 && c.session.Number > 0 && c.session.HasStoredBody(wire.ComputeDigest(request.Messages[0]))
		return nil
	}
	isBackfill := request.Branch != nil && request.Branch.IsBackfill
	canRequestResend := !request.IsPeek && !request.HasMore && !isBackfill
	// TakeResendRequest consumes the pending resend request, so it must be evaluated last.
	if !canRequestResend || !c.session.TakeResendRequest() {
		return nil
	}
	rejection := wire.Errorf(wire.CodeBaseMismatch, "the pool has lost messages of this history; resend the complete history")
	rejection.Known = &wire.StoredHistory{Epoch: c.session.State.Epoch(), Revision: c.session.State.Revision(), Bases: []wire.Base{}}
	return rejection
}

// repairBodies stores the lost message bodies that the answered request contains. It runs after the answer is sent.
func (w *Worker) repairBodies(ctx context.Context, call *sessionCall) {
	request := call.answeredRequest
	if request == nil || request.IsPeek || call.session.Number == 0 || w.discardBodies {
		return
	}
	repairedCount, err := w.store.RepairBodies(ctx, call.session, request.Messages, call.isResend)
	if repairedCount > 0 {
		w.metrics.repairedBodies.Add(float64(repairedCount))
		w.log.Info().Str("session", call.formatSessionID()).Int("messages", repairedCount).Msg("stored lost messages again")
	}
	if err != nil {
		w.warnings.startWarning("mend").Err(err).Str("session", call.formatSessionID()).Msg("could not verify or repair the session's message bodies")
	}
}
