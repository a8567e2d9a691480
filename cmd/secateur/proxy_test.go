package main

import (
	"testing"

	"github.com/spf13/pflag"

	"github.com/secateur/secateur/internal/gateway/provider"
	"github.com/secateur/secateur/internal/proxy"
	"github.com/secateur/secateur/internal/testkit/check"
)

func TestConfigure_KeepsOnlyExplicitUpstreamURLs(t *testing.T) {
	runner, flags := proxyRunner{proxyOptions: proxy.Options{Deadline: proxy.DefaultDeadline}}, pflag.NewFlagSet("", pflag.ContinueOnError)
	runner.addUpstreamFlags(flags)
	check.NoError(t, flags.Parse([]string{"--openai-url", provider.OpenAI.DefaultURL}))
	check.NoError(t, runner.configure(flags))
	check.Equal(t, "OpenAIURL with explicit flag", runner.proxyOptions.OpenAIURL, provider.OpenAI.DefaultURL)
	check.Equal(t, "AnthropicURL without flag", runner.proxyOptions.AnthropicURL, "")
}
