package proxy

import (
	"strings"
	"testing"

	"github.com/aws/aws-sdk-go-v2/credentials"

	"github.com/secateur/secateur/internal/gateway/provider"
	"github.com/secateur/secateur/internal/proxy/sigv4"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/fakeprovider"
	"github.com/secateur/secateur/internal/wire"
)

func TestSigning_SkipsWebPageRequests(t *testing.T) {
	fixture := newProxyFixture(t, wire.Config{}, func(options *Options) {
		*options.FindURLOption(provider.Bedrock) = options.AnthropicURL
		options.Signer = sigv4.New(credentials.NewStaticCredentialsProvider(fakeprovider.AWSKeyID, fakeprovider.AWSSecret, ""), fakeprovider.AWSRegion)
	})
	const format = wire.FormatBedrockConverse
	// After DNS rebinding, a web page has the same origin as the proxy.
	for origin, shouldSign := range map[string]bool{"": true, "https://page.example": false, fixture.server.URL: false} {
		actual := fixture.post(pathByFormat[format], buildRequestBody(format, "", buildHistory(format, 1)), "X-Api-Key", "", "Origin", origin)
		check.Equal(t, "signed for the origin "+origin, strings.Contains(actual.upstream.Header.Get("Authorization"), fakeprovider.AWSKeyID), shouldSign)
	}
}
