package worker

import (
	"context"
	"errors"
	"slices"

	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/wire"
)

// handleFragment handles one fragment of a message that exceeds max_payload. Each fragment except the last is staged in
// the store. The last fragment triggers reassembly, the digest check and the append.
func (w *Worker) handleFragment(ctx context.Context, call *sessionCall, request *wire.Request) error {
	fragment := request.Fragment
	digest, err := checkFragment(request)
	if err != nil {
		return err
	}
	request.Fragment, request.Messages = nil, wire.Messages{}
	if fragment.Offset+len(fragment.Data) == fragment.Size {
		return w.handleLastFragment(ctx, call, request, fragment, digest)
	}
	// Deciding the request as an empty page detects a base mismatch before the entire message is uploaded.
	step, body, err := w.decideRequest(ctx, call, request)
	if err != nil {
		return err
	}
	if err := w.store.StageFragment(ctx, call.token, digest, fragment.Offset, fragment.Data); err != nil {
		return err
	}
	w.sendAnswer(call, &step.Answer, body)
	return nil
}

func (w *Worker) handleLastFragment(ctx context.Context, call *sessionCall, request *wire.Request, lastFragment *wire.Fragment, digest wire.Digest) error {
	select {
	case w.reassemblySlots <- struct{}{}:
		defer func() { <-w.reassemblySlots }()
	case <-ctx.Done():
		return wire.Errorf(wire.CodeOverloaded, "timed out at this worker's limit of %d concurrent message reassemblies; try again shortly", cap(w.reassemblySlots))
	}
	stagedFragments, err := w.store.ReadFragments(ctx, call.token, digest, lastFragment.Offset)
	if errors.Is(err, store.ErrFragmentMissing) {
		return w.answerIfAppended(ctx, call, request, digest)
	} else if err != nil {
		return err
	}
	message := slices.Concat(append(stagedFragments, lastFragment.Data)...)
	if wire.ComputeDigest(message) != digest {
		return wire.Errorf(wire.CodeBadRequest, "the digest of the reassembled message differs from fragment.digest; send the message again from offset 0")
	}
	request.Messages = wire.Messages{message}
	step, body, err := w.decideRequest(ctx, call, request)
	if err != nil {
		return err
	}
	w.sendAnswer(call, &step.Answer, body)
	if err := w.store.DeleteFragments(ctx, call.token, digest); err != nil {
		w.warnings.startWarning("unstage").Err(err).Msg("could not remove staged fragments, which will expire instead")
	}
	return nil
}

// answerIfAppended handles a last fragment whose staged predecessors were removed because the same upload already
// succeeded. The sender is a retry, or a second gateway with the same history.
func (w *Worker) answerIfAppended(ctx context.Context, call *sessionCall, request *wire.Request, digest wire.Digest) error {
	missingFragmentErr := wire.Errorf(wire.CodeBadRequest, "an earlier fragment of this message was not sent or has expired; send the message again from offset 0")
	base := wire.Base{Digest: wire.Digest(0).String()}
	if request.Base != nil {
		base = *request.Base
	}
	baseDigest, _ := wire.ParseDigest(base.Digest) // an invalid digest causes a base mismatch
	request.Base = &wire.Base{Count: base.Count + 1, Digest: baseDigest.Extend(digest).String()}
	step, body, err := w.decideRequest(ctx, call, request)
	if store.HasCode(err, wire.CodeBaseMismatch) {
		return missingFragmentErr
	} else if err != nil {
		return err
	}
	w.sendAnswer(call, &step.Answer, body)
	return nil
}

// checkFragment validates request.Fragment and returns the digest of the complete message.
func checkFragment(request *wire.Request) (wire.Digest, error) {
	fragment := request.Fragment
	digest, ok := wire.ParseDigest(fragment.Digest)
	switch {
	case fragment.Size > wire.MaxMessageBytes:
		return 0, wire.Errorf(wire.CodeTooLarge, "the message has %d bytes; the limit is %d", fragment.Size, wire.MaxMessageBytes)
	case !ok:
		return 0, wire.Errorf(wire.CodeBadRequest, "fragment.digest must be 16 lower-case hex digits")
	case len(fragment.Data) == 0 || fragment.Size < 0 || fragment.Offset < 0 || fragment.Offset > fragment.Size-len(fragment.Data):
		return 0, wire.Errorf(wire.CodeBadRequest, "a fragment of %d bytes at fragment.offset %d is empty or out of range for fragment.size %d", len(fragment.Data), fragment.Offset, fragment.Size)
	case len(request.Messages) > 0:
		return 0, wire.Errorf(wire.CodeBadRequest, "messages and fragment are mutually exclusive")
	case !request.HasMore && fragment.Offset+len(fragment.Data) < fragment.Size:
		return 0, wire.Errorf(wire.CodeBadRequest, "`more` must be true for every fragment except the last")
	}
	return digest, nil
}
