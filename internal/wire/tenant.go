package wire

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"net/url"
	"strings"
	"unicode"
	"unicode/utf8"
)

// maxPartBytes bounds each part of a session ID, so that the whole ID stays within subjects.MaxIDBytes.
const maxPartBytes = 128

// ValidateTenant returns an error if name is not a valid tenant name. The message has no subject; the caller prepends
// one, such as "tenant".
func ValidateTenant(name string) error {
	switch {
	case name == "":
		return errors.New("is empty")
	case len(name) > MaxNameBytes:
		return fmt.Errorf("has %d bytes; the limit is %d", len(name), MaxNameBytes)
	case !utf8.ValidString(name), strings.ContainsFunc(name, unicode.IsControl):
		return fmt.Errorf("is %.40q; it must be UTF-8 without control characters", name)
	}
	return nil
}

// NormalizeTenant converts a name from a URL path to one that passes ValidateTenant. It returns "" unchanged.
func NormalizeTenant(name string) string {
	if name == "" || ValidateTenant(name) == nil {
		return name
	}
	return EscapeSessionPart(name)
}

// EscapeSessionPart escapes a tenant or any other part of a session ID, so that it contains no separator. A result
// longer than maxPartBytes is replaced by a hash.
func EscapeSessionPart(text string) string {
	escapedText := strings.ReplaceAll(strings.ReplaceAll(url.QueryEscape(text), "+", "%20"), "%3A", ":")
	if len(escapedText) > maxPartBytes {
		sum := sha256.Sum256(append(binary.AppendUvarint(nil, uint64(len(text))), text...))
		const hashBytes = 8 // session IDs contain the hash, so another length would change them
		return "long=" + hex.EncodeToString(sum[:hashBytes])
	}
	return escapedText
}

// FormatTenantPrefix returns the prefix of every session ID that a proxy creates for the tenant name. No other tenant's
// IDs have that prefix.
func FormatTenantPrefix(name string) string { return EscapeSessionPart(name) + "/" }

// ParseSessionTenant returns the tenant at the start of a session ID, or "". A name that EscapeSessionPart hashed
// cannot be recovered.
func ParseSessionTenant(session string) string {
	part, _, found := strings.Cut(session, "/")
	if name, err := url.PathUnescape(part); found && err == nil && EscapeSessionPart(name) == part {
		return name
	}
	return ""
}

// CutTenantPath splits an escaped path /t/NAME/REST into the name and /REST. Any other path has no tenant.
func CutTenantPath(escapedPath string) (name, remainder string) {
	tenantPath, found := strings.CutPrefix(escapedPath, "/t/")
	if !found {
		return "", escapedPath
	}
	name, remainder, _ = strings.Cut(tenantPath, "/")
	name, _ = url.PathUnescape(name) // URL.EscapedPath returns only valid escapes.
	return name, "/" + remainder
}
