package natsutil_test

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/jwt/v2"
	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nkeys"

	"github.com/secateur/secateur/internal/testkit/check"
)

func writeTempFile(t *testing.T, content []byte) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(path, content, 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestConnect_MutualTLSRequiresCAAndClientCertificate(t *testing.T) {
	// One self-signed certificate serves as the CA, server and client certificate.
	key := ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))
	template := &x509.Certificate{NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}}
	certDER := check.Must(x509.CreateCertificate(rand.Reader, template, template, key.Public(), key))
	certFile := writeTempFile(t, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certDER}))
	keyFile := writeTempFile(t, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: check.Must(x509.MarshalPKCS8PrivateKey(key))}))
	caFlags, clientCertFlags := []string{"--nats-tls-ca", certFile}, []string{"--nats-tls-cert", certFile, "--nats-tls-key", keyFile}

	for _, isTLSFirst := range []bool{false, true} {
		config := check.Must(server.GenTLSConfig(&server.TLSConfigOpts{CertFile: certFile, KeyFile: keyFile, CaFile: certFile}))
		config.ClientAuth = tls.RequireAndVerifyClientCert
		natsServer := startServer(t, &server.Options{TLSConfig: config, TLSTimeout: 10, TLSHandshakeFirst: isTLSFirst})
		serverFlags := []string{"--nats-url", natsServer.ClientURL(), fmt.Sprint("--nats-tls-first=", isTLSFirst)}
		if _, err := connectWithFlags(t, slices.Concat(serverFlags, caFlags, clientCertFlags)...); err != nil {
			t.Errorf("Connect with TLSFirst=%v: unexpected error: %v", isTLSFirst, err)
		}
		if _, err := connectWithFlags(t, slices.Concat(serverFlags, clientCertFlags)...); !strings.Contains(fmt.Sprint(err), "--nats-tls-ca") {
			t.Errorf("Connect with TLSFirst=%v and no CA: error = %v, expected advice on --nats-tls-ca", isTLSFirst, err)
		}
		if _, err := connectWithFlags(t, slices.Concat(serverFlags, caFlags)...); err == nil {
			t.Errorf("Connect with TLSFirst=%v and no client certificate succeeded, expected an error", isTLSFirst)
		}
	}
}

func TestConnect_AuthenticatesWithCredentialsFile(t *testing.T) {
	operator, account, user := check.Must(nkeys.CreateOperator()), check.Must(nkeys.CreateAccount()), check.Must(nkeys.CreateUser())
	accountResolver, accountKey := &server.MemAccResolver{}, check.Must(account.PublicKey())
	if err := accountResolver.Store(accountKey, check.Must(jwt.NewAccountClaims(accountKey).Encode(operator))); err != nil {
		t.Fatal(err)
	}
	urlFlag := "--nats-url=" + startServer(t, &server.Options{TrustedKeys: []string{check.Must(operator.PublicKey())}, AccountResolver: accountResolver}).ClientURL()
	userJWT := check.Must(jwt.NewUserClaims(check.Must(user.PublicKey())).Encode(account))
	credsFile := writeTempFile(t, check.Must(jwt.FormatUserConfig(userJWT, check.Must(user.Seed()))))

	if _, err := connectWithFlags(t, urlFlag, "--nats-creds", credsFile); err != nil {
		t.Errorf("Connect with --nats-creds: unexpected error: %v", err)
	}
	if _, err := connectWithFlags(t, urlFlag); !strings.Contains(fmt.Sprint(err), "--nats-creds") {
		t.Errorf("Connect without --nats-creds: error = %v, expected advice on that flag", err)
	}
	if _, err := connectWithFlags(t, urlFlag, "--nats-creds", credsFile+"-gone"); !strings.Contains(fmt.Sprint(err), credsFile+"-gone") {
		t.Errorf("Connect with a missing credentials file: error = %v, expected the file's path", err)
	}
}
