package proxy

import (
	"net/http"
	"strings"

	"github.com/zeebo/xxh3"

	"github.com/secateur/secateur/client"
	"github.com/secateur/secateur/internal/wire"
)

// An attempt is one variant of a request that can be sent upstream. The zero value is the caller's original bytes.
type attempt struct {
	view *client.View
	// segments is nil if the body is unchanged, and betaHeaderValue is empty if the Anthropic-Beta header is unchanged.
	segments           [][]byte
	betaHeaderValue    string
	editedMessageCount int
	// addsDropBlock is set if the attempt has drop_block although the view does not request it.
	addsDropBlock bool
	isFallback    bool
}

// buildAttempt applies the edits, cache breakpoints and request fields of view, which may be nil, to the body.
func (x *exchange) buildAttempt(view *client.View, addDropBlock bool) attempt {
	result, rewrite, supportedFields := attempt{view: view}, x.body.NewRewrite(), x.target.provider.SupportedFields
	if view == nil {
		view = new(client.View)
	}
	for index, message := range view.Edited() {
		rewrite.ReplaceMessage(index, message)
		result.editedMessageCount++
	}
	x.applyBreakpoints(rewrite, view.Marks)
	// A beta is sent only together with the field that requires it.
	var betas []string
	for _, beta := range view.Betas {
		if beta != wire.BetaThinkingBinding && x.request.CallerEdits != nil {
			betas = append(betas, beta)
		}
	}
	if supportedFields.ContextManagement {
		for _, edit := range listContextEdits(view) {
			editJSON, _ := wire.JSON.Append(nil, &edit) // Strings and integers always marshal.
			if rewrite.AddContextEdit(editJSON) {
				betas = append(betas, wire.BetaContextManagement)
			}
		}
	}
	if supportedFields.BlockBinding && (view.DropBlock || addDropBlock) && rewrite.DropMismatchedThinking() {
		betas, result.addsDropBlock = append(betas, wire.BetaThinkingBinding), !view.DropBlock
	}
	callerBetas := strings.Join(x.inbound.Header.Values(betaHeader), ",")
	if supportedFields.BetasInBody {
		rewrite.AddBetas(betas)
	} else if supportedFields.Betas && len(betas) > 0 && hasNewBetas(callerBetas, betas) {
		result.betaHeaderValue = wire.MergeBetas(callerBetas, betas)
	}
	result.segments = rewrite.BuildSegments()
	return result
}

// hasNewBetas reports whether betas contains a beta that the header value callerBetas lacks.
func hasNewBetas(callerBetas string, betas []string) bool {
	return wire.MergeBetas(callerBetas, betas) != wire.MergeBetas(callerBetas, []string{""})
}

func (a *attempt) isModified() bool { return a.segments != nil || a.betaHeaderValue != "" }

// computeHash returns a hash that is equal for attempts with the same body and betas.
func (a *attempt) computeHash() uint64 {
	hash := xxh3.New()
	for _, segment := range append(a.segments[:len(a.segments):len(a.segments)], []byte(a.betaHeaderValue)) {
		_, _ = hash.Write(segment) // Writing to a hash cannot fail.
	}
	return hash.Sum64()
}

func (x *exchange) sendAttempt(template *http.Request, currentAttempt attempt) (*http.Response, error) {
	outbound, segments := template.Clone(template.Context()), currentAttempt.segments
	if segments == nil {
		segments = [][]byte{x.payload.rawBody.Bytes()}
	} else {
		outbound.Header.Del("Content-Encoding")
	}
	x.payload.attachBody(outbound, segments)
	if currentAttempt.betaHeaderValue != "" {
		outbound.Header.Set(betaHeader, currentAttempt.betaHeaderValue)
	}
	return x.signAndSend(outbound, segments)
}
