// Package natsutil holds helpers for NATS clients. Options turns the --nats flags into a connection, RetryCompareAndSet
// retries a conditional JetStream write, and WithPermissionCancel turns a permission violation into a context
// cancellation.
package natsutil

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/url"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/rs/zerolog"

	"github.com/secateur/secateur/internal/usageerr"
)

// DefaultURL is the default address of a worker's embedded server.
const DefaultURL = "nats://127.0.0.1:4222"

// reconnectWait is short because no request is served while the connection is down.
const reconnectWait = 250 * time.Millisecond

// Options holds the NATS server addresses, credentials and TLS settings.
type Options struct {
	// URL is a comma-separated list of server URLs.
	URL                   string
	User, Password, Token string
	Creds, NKey           string
	CA, Cert, Key         string
	TLSFirst              bool
	InboxPrefix           string
}

// Connect opens a connection named clientName. Connect fails if no server is reachable; an established connection
// reconnects indefinitely. extraOptions override the options that Connect sets.
func (o *Options) Connect(ctx context.Context, clientName string, log zerolog.Logger, extraOptions ...nats.Option) (*nats.Conn, error) {
	hosts, err := o.formatHosts()
	if err != nil {
		return nil, err
	}
	options, err := o.buildAuthOptions()
	if err != nil {
		return nil, err
	}
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	options = append(options, nats.Name(clientName),
		nats.MaxReconnects(-1), nats.IgnoreAuthErrorAbort(), nats.ReconnectWait(reconnectWait),
		// Disable the reconnect buffer: a buffered message would arrive after its caller's timeout.
		nats.ReconnectBufSize(-1),
		// A network partition raises no error, and the default ping settings take minutes to detect it.
		nats.PingInterval(5*time.Second), nats.MaxPingsOutstanding(3),
		nats.DisconnectErrHandler(func(_ *nats.Conn, err error) {
			if err != nil {
				log.Warn().Err(err).Msg("lost the connection to NATS")
			}
		}),
		nats.ReconnectHandler(func(nc *nats.Conn) {
			log.Info().Str("server", nc.ConnectedAddr()).Msg("reconnected to NATS")
		}),
		nats.ErrorHandler(func(_ *nats.Conn, _ *nats.Subscription, err error) {
			log.Warn().Err(err).Msg("NATS reported an error")
		}))
	nc, err := nats.Connect(o.URL, append(options, extraOptions...)...)
	if err != nil {
		return nil, fmt.Errorf("connect to NATS at %s: %w; %s", hosts, err, suggestRemedy(err))
	}
	return nc, nil
}

// formatHosts returns the hosts of o.URL, comma-separated and without the credentials that a URL may contain.
func (o *Options) formatHosts() (string, error) {
	var hosts []string
	for address := range strings.SplitSeq(strings.TrimRight(o.URL, ", "), ",") {
		if address = strings.TrimSpace(address); !strings.Contains(address, "://") {
			address = "nats://" + address
		}
		// Report neither err, which quotes the password, nor the host, which holds part of the credentials if an
		// unescaped password ended it early.
		parsedURL, err := url.Parse(address)
		isInvalid := err != nil || parsedURL.Hostname() == ""
		if isInvalid || parsedURL.User == nil && strings.Contains(address, "@") {
			return "", usageerr.Errorf("--nats-url must be a comma-separated list of URLs such as %s, with any password percent-encoded", DefaultURL)
		}
		hosts = append(hosts, parsedURL.Host)
	}
	return strings.Join(hosts, ", "), nil
}

func (o *Options) buildAuthOptions() ([]nats.Option, error) {
	switch {
	case o.Password != "" && o.User == "":
		return nil, usageerr.Errorf("--nats-password requires --nats-user")
	case (o.Cert == "") != (o.Key == ""):
		return nil, usageerr.Errorf("--nats-tls-cert and --nats-tls-key must be set together")
	}
	var options []nats.Option
	addOptionIf := func(isSet bool, option nats.Option) {
		if isSet {
			options = append(options, option)
		}
	}
	addOptionIf(o.User != "", nats.UserInfo(o.User, o.Password))
	addOptionIf(o.Token != "", nats.Token(o.Token))
	addOptionIf(o.Creds != "", nats.UserCredentials(o.Creds))
	addOptionIf(o.CA != "", nats.RootCAs(o.CA))
	addOptionIf(o.Cert != "", nats.ClientCert(o.Cert, o.Key))
	addOptionIf(o.TLSFirst, nats.TLSHandshakeFirst())
	addOptionIf(o.InboxPrefix != "", nats.CustomInboxPrefix(o.InboxPrefix))
	if o.NKey != "" {
		option, err := nats.NkeyOptionFromSeed(o.NKey)
		if err != nil {
			return nil, fmt.Errorf("--nats-nkey: %w", err)
		}
		options = append(options, option)
	}
	return options, nil
}

// suggestRemedy returns advice for the user on how to fix the connection error err.
func suggestRemedy(err error) string {
	_, isCertificateError := errors.AsType[*tls.CertificateVerificationError](err)
	switch {
	case errors.Is(err, nats.ErrNoServers):
		return "start a worker, which embeds a NATS server, or an agent with `secateur run`, or set --nats-url to your pool's address"
	case errors.Is(err, nats.ErrAuthorization):
		return "log in with --nats-user and --nats-password, --nats-token, --nats-creds or --nats-nkey"
	case isCertificateError:
		return "use a host name that the server certificate lists, and pass its CA certificate with --nats-tls-ca"
	}
	return "check --nats-url and the other --nats flags"
}
