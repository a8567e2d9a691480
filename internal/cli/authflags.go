package cli

import (
	"github.com/spf13/pflag"

	"github.com/secateur/secateur/internal/httpauth"
)

// AddAuthFlags declares --tls-cert, --tls-key and --tokens, and binds them to files.
func AddAuthFlags(flags *pflag.FlagSet, files *httpauth.Files) {
	flags.StringVar(&files.Cert, "tls-cert", "", "PEM `file` of the HTTPS server certificate")
	flags.StringVar(&files.Key, "tls-key", "", "PEM `file` of the private key for --tls-cert")
	flags.StringVar(&files.Tokens, "tokens", "", "`file` of hashed tokens from 'secateur token'; requests without a valid token get status 401")
}
