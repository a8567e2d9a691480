package verifier

import (
	"net/http"
	"net/http/httptest"
	"strings"
)

// ThinkingText is the text of every thinking block in a recorded session. A signature covers the text, so the provider
// of a replay must return the same text.
const ThinkingText = "Planning."

// Replay sends the requests of capture, and calls beforeRequest before each one. A recorded signature is bound to the
// view of the recorded run. Replay therefore replaces it with the signature that Provider issues for the same request,
// as a live agent would.
func (r *Recorder) Replay(capture []Request, beforeRequest func(Request)) {
	var signaturePairs []string
	for _, capturedRequest := range capture {
		beforeRequest(capturedRequest)
		r.StartTurn(capturedRequest.Turn)
		body := strings.NewReplacer(signaturePairs...).Replace(capturedRequest.Body)
		request := httptest.NewRequest(http.MethodPost, capturedRequest.Path, strings.NewReader(body))
		for name, value := range capturedRequest.Headers {
			request.Header.Set(name, value)
		}
		r.ServeHTTP(httptest.NewRecorder(), request)
		entries := r.ListEntries()
		lastEntry := entries[len(entries)-1]
		if lastEntry.Status != http.StatusOK {
			return // The remaining requests contain a response that the provider did not return.
		}
		if capturedRequest.Signature != "" {
			signaturePairs = append(signaturePairs, capturedRequest.Signature, lastEntry.Signature)
		}
	}
}
