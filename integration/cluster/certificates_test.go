//go:build unix

package cluster

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/secateur/secateur/internal/testkit/check"
)

// certificateFiles holds the paths of a CA certificate, and of a loopback certificate that the CA signed and its key.
type certificateFiles struct{ caPath, certPath, keyPath string }

func generateCertificates(t *testing.T) certificateFiles {
	t.Helper()
	dir := t.TempDir()
	writePEM := func(name, blockType string, der []byte, err error) string {
		check.NoError(t, err)
		path := filepath.Join(dir, name)
		check.NoError(t, os.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: blockType, Bytes: der}), 0o600))
		return path
	}
	caKey, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	check.NoError(t, err)
	nodeKey, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	check.NoError(t, err)
	expiry := time.Now().Add(24 * time.Hour)
	caTemplate := &x509.Certificate{
		Subject: pkix.Name{CommonName: "authority"}, NotAfter: expiry,
		IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
	}
	nodeTemplate := &x509.Certificate{
		Subject: pkix.Name{CommonName: "node"}, NotAfter: expiry, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}
	var files certificateFiles
	der, err := x509.CreateCertificate(rand.Reader, caTemplate, caTemplate, caKey.Public(), caKey)
	files.caPath = writePEM("ca.pem", "CERTIFICATE", der, err)
	der, err = x509.CreateCertificate(rand.Reader, nodeTemplate, caTemplate, nodeKey.Public(), caKey)
	files.certPath = writePEM("node.pem", "CERTIFICATE", der, err)
	der, err = x509.MarshalPKCS8PrivateKey(nodeKey)
	files.keyPath = writePEM("node-key.pem", "PRIVATE KEY", der, err)
	return files
}
