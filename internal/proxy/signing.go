package proxy

import (
	"net/http"

	"github.com/secateur/secateur/internal/proxy/sigv4"
	"github.com/secateur/secateur/internal/wire"
)

const reasonSigned wire.Reason = "signed"

// shouldSign reports whether the proxy signs the request with its own AWS credentials. It signs only model requests to
// the configured Bedrock host that have no API key and do not come from an unauthenticated web page.
func (x *exchange) shouldSign() bool {
	requestTarget := &x.target
	isBedrockUpstream := requestTarget.provider.SigningService != "" && requestTarget.name == ""
	if x.options.Signer == nil || !isBedrockUpstream {
		return false
	}
	isModelRequest := requestTarget.Format != "" && !hasDotDotSegment(requestTarget.path)
	return isModelRequest && sigv4.CanReplaceSignature(x.inbound) && !x.isUnauthenticatedWebPage()
}

// isUnauthenticatedWebPage reports whether the request may come from an arbitrary web page. Browsers allow every page
// to POST to loopback.
func (x *exchange) isUnauthenticatedWebPage() bool {
	return x.isFromWebPage() && !x.options.Authenticator.HasTokens()
}

// keepsCallerSignature reports whether the caller's AWS signature is forwarded, in which case no byte may change.
func (x *exchange) keepsCallerSignature() bool { return sigv4.IsSigned(x.inbound) && !x.shouldSign() }

// signAndSend is the last step of every attempt.
func (x *exchange) signAndSend(outbound *http.Request, segments [][]byte) (*http.Response, error) {
	if x.shouldSign() {
		if err := x.options.Signer.Sign(outbound, x.target.provider.SigningService, segments); err != nil {
			if outbound.Body != nil {
				_ = outbound.Body.Close() // Closing a payloadReader cannot fail.
			}
			return nil, err
		}
	}
	return x.options.Transport.RoundTrip(outbound)
}
