package cli

import (
	"github.com/spf13/pflag"

	"github.com/secateur/secateur/internal/natsutil"
)

// AddNATSFlags declares the --nats-* flags, and binds them to options.
func AddNATSFlags(flags *pflag.FlagSet, options *natsutil.Options, defaultURL string) {
	flags.StringVar(&options.URL, "nats-url", defaultURL, "`URL` of the NATS server, or a comma-separated list")
	flags.StringVar(&options.User, "nats-user", "", "NATS user `name`")
	flags.StringVar(&options.Password, "nats-password", "", "NATS `password`; prefer setting SECATEUR_NATS_PASSWORD")
	flags.StringVar(&options.Token, "nats-token", "", "NATS `token`; prefer setting SECATEUR_NATS_TOKEN")
	flags.StringVar(&options.Creds, "nats-creds", "", "NATS credentials `file`")
	flags.StringVar(&options.NKey, "nats-nkey", "", "`file` with an NKey seed")
	flags.StringVar(&options.CA, "nats-tls-ca", "", "CA certificate `file` for verifying the servers' certificates")
	flags.StringVar(&options.Cert, "nats-tls-cert", "", "client certificate `file`")
	flags.StringVar(&options.Key, "nats-tls-key", "", "`file` with the client certificate's key")
	flags.BoolVar(&options.TLSFirst, "nats-tls-first", false, "perform the TLS handshake before the server's INFO message")
	flags.StringVar(&options.InboxPrefix, "nats-inbox-prefix", "", "`prefix` of reply subjects, for a user who may not subscribe to _INBOX")
}

// ListNATSVariables returns the environment variables that pass the non-default values of options to another Secateur
// process.
func ListNATSVariables(options natsutil.Options) map[string]string {
	var boundOptions natsutil.Options
	flags, valueByEnvName := pflag.NewFlagSet("", pflag.ContinueOnError), map[string]string{}
	AddNATSFlags(flags, &boundOptions, "")
	boundOptions = options
	flags.VisitAll(func(flag *pflag.Flag) {
		if value := flag.Value.String(); value != flag.DefValue {
			valueByEnvName[FormatEnvName(flag.Name)] = value
		}
	})
	return valueByEnvName
}
