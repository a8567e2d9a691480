package proxy

import (
	"context"
	"io"
	"net/http"

	"github.com/secateur/secateur/client"
	"github.com/secateur/secateur/internal/gateway/usage"
)

// observeResponse reports the outcome of an error response immediately, and wraps the body of a 2xx response in an
// observedBody.
func (x *exchange) observeResponse(response *http.Response) {
	switch {
	case x.view == nil, x.request.Peek:
	case response.StatusCode/100 != 2:
		x.reportOutcome(client.Outcome{})
	default:
		parser := x.target.provider.NewUsageParser(response.Header.Get("Content-Encoding"))
		response.Body = &observedBody{ReadCloser: response.Body, exchange: x, parser: parser, remainingBytes: response.ContentLength}
	}
}

// An observedBody parses a response body while it is relayed. It reports the outcome before the last bytes reach the
// client, which may send its next request as soon as it has them.
type observedBody struct {
	io.ReadCloser
	exchange *exchange
	// parser is nil after the final outcome is reported.
	parser *usage.Parser
	// remainingBytes is negative if the content length is unknown.
	remainingBytes  int64
	isStartReported bool
}

func (b *observedBody) Read(chunk []byte) (int, error) {
	n, err := b.ReadCloser.Read(chunk)
	if b.parser == nil {
		return n, err
	}
	b.remainingBytes -= int64(n)
	if b.parser.Feed(chunk[:n]) || b.remainingBytes == 0 || err != nil {
		b.reportFinalOutcome()
	} else if !b.isStartReported && b.parser.HasStarted() {
		// Report the start early: a client that disconnects may retry, at any proxy, before this proxy detects the
		// disconnect. Usage is sent only with the final report, because the pool counts only the first usage that it
		// receives.
		b.isStartReported = true
		b.exchange.reportOutcome(client.Outcome{Success: true})
	}
	return n, err
}

func (b *observedBody) Close() error {
	if b.parser != nil {
		b.reportFinalOutcome()
	}
	return b.ReadCloser.Close()
}

func (b *observedBody) reportFinalOutcome() {
	usageReport := b.parser.Close()
	b.parser = nil
	b.exchange.metrics.countTokens(usageReport.Usage)
	b.exchange.eventLog.logServerClearing(b.exchange.request.Session, usageReport.ServerCleared)
	if !b.isStartReported || usageReport.Usage != nil || usageReport.ServerCleared != nil {
		b.exchange.reportOutcome(buildOutcome(usageReport))
	}
}

func buildOutcome(usageReport usage.Report) client.Outcome {
	return client.Outcome{Success: !usageReport.IsRejected, Usage: usageReport.Usage, ServerCleared: usageReport.ServerCleared, Whole: usageReport.IsComplete && !usageReport.IsRejected}
}

// reportOutcome sends the outcome of x.lastAttempt to the pool.
func (x *exchange) reportOutcome(outcome client.Outcome) {
	if x.view == nil {
		return
	}
	outcome.DropBlock = x.lastAttempt.addsDropBlock
	if outcome.Refused = x.lastAttempt.isFallback; outcome.Refused {
		outcome.Instead = x.lastAttempt.view
	}
	var err error
	if outcome.Success && x.recovery != "" {
		// Report synchronously, so that another proxy does not send the rejected view again.
		err = x.client.Report(context.Background(), x.view, outcome)
	} else {
		err = x.client.ReportLater(x.view, outcome)
	}
	if err != nil {
		x.options.Log.Debug().Err(err).Str("session", x.request.Session).Msg("failed to report the outcome to the pool")
	}
}
