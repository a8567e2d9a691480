package main

import (
	"context"
	"fmt"

	"github.com/spf13/pflag"

	"github.com/secateur/secateur/internal/gateway/provider"
	"github.com/secateur/secateur/internal/proxy"
	"github.com/secateur/secateur/internal/proxy/sigv4"
	"github.com/secateur/secateur/internal/usageerr"
)

// upstreamFlags holds the upstream flags that need processing before they are stored in proxy.Options.
type upstreamFlags struct {
	namedUpstreams    []string
	shouldSignBedrock bool
}

func (r *proxyRunner) addUpstreamFlags(flags *pflag.FlagSet) {
	for _, host := range provider.ListHosts() {
		usageText := "base `URL` of a server with " + host.Title + "'s API"
		if host.DefaultURL == "" {
			usageText += ", such as " + host.ExampleURL
		}
		flags.StringVar(r.proxyOptions.FindURLOption(host), host.URLFlag(), host.DefaultURL, usageText)
	}
	flags.StringArrayVar(&r.upstreams.namedUpstreams, "upstream", nil, "additional upstream server, as `NAME=URL`, served under /u/NAME; may be repeated")
	flags.BoolVar(&r.upstreams.shouldSignBedrock, "bedrock-sign", false, "sign Bedrock's model requests with this process's AWS credentials, for every caller without a Bedrock key")
	flags.BoolVar(&r.proxyOptions.RejectWebSockets, "no-websocket", false, "reject WebSocket upgrades for the Responses API with status 426, so that Codex sends full histories")
}

func (r *proxyRunner) configureUpstreams(flags *pflag.FlagSet) error {
	for _, host := range provider.ListHosts() {
		if url := r.proxyOptions.FindURLOption(host); !flags.Changed(host.URLFlag()) {
			// An empty URL marks the upstream as not chosen by the user, so the proxy does not forward other providers'
			// API keys to it.
			*url = ""
		} else if _, err := proxy.ParseUpstream(*url); err != nil {
			return usageerr.Errorf("--%s %v", host.URLFlag(), err)
		}
	}
	for _, upstreamSpec := range r.upstreams.namedUpstreams {
		if err := r.proxyOptions.AddUpstream(upstreamSpec); err != nil {
			return usageerr.Errorf("--upstream %v", err)
		}
	}
	return nil
}

// loadSigner loads AWS credentials and creates the request signer, only if --bedrock-sign is set.
func (r *proxyRunner) loadSigner(ctx context.Context) error {
	if !r.upstreams.shouldSignBedrock {
		return nil
	}
	baseURL, err := proxy.ParseUpstream(*r.proxyOptions.FindURLOption(provider.Bedrock))
	if err != nil {
		return usageerr.Errorf("--bedrock-sign requires --bedrock-url, such as %s", provider.Bedrock.ExampleURL)
	}
	if r.proxyOptions.Signer, err = sigv4.Load(ctx, baseURL.Hostname()); err != nil {
		return fmt.Errorf("--bedrock-sign: %w", err)
	}
	return nil
}
