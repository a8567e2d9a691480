package httpauth

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/url"
	"os"
	"strings"
	"time"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/secateur/secateur/internal/wire"
)

// The token file maps token hashes to callers, one per line in lineSyntax; "#" starts a comment and tenant names are
// percent-encoded. IssueToken returns a new token and appends only its hash, so the file contains no credential.
// readTokens parses the whole file into a tokenTable and fails on any invalid line. Authenticator.Reload replaces the
// table atomically, which revokes the tokens whose lines were deleted.

const (
	// tokenPrefix lets people and secret scanners distinguish a token from a provider's key.
	tokenPrefix = "sct_"
	hashPrefix  = "sha256:"
	// maxFileBytes allows about 100,000 tokens.
	maxFileBytes = 16 << 20

	lineSyntax = `"sha256:HASH tenant NAME" or "sha256:HASH operator"`
	fileHeader = "# Hashes of Secateur's tokens. To revoke one, delete its line and send SIGHUP.\n"
)

// A tokenHash is the SHA-256 hash of a token. A token has 130 random bits, so neither a salt nor key stretching is
// needed.
type tokenHash [sha256.Size]byte

func hashToken(token string) tokenHash { return sha256.Sum256([]byte(token)) }

type tokenTable map[tokenHash]Caller

// IssueToken generates a token for caller and appends its hash to the file at path, which it creates if necessary.
func IssueToken(path string, caller Caller) (token string, err error) {
	role := "operator"
	if !caller.Operator {
		if err := wire.ValidateTenant(caller.Tenant); err != nil {
			return "", fmt.Errorf("tenant name %w", err)
		}
		role = "tenant " + url.PathEscape(caller.Tenant)
	}
	// Validate the file first, so that a file of another type is never appended to.
	if _, err := readTokens(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return "", err
	}
	file, err := os.OpenFile(path, os.O_RDWR|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return "", err
	}
	defer func() { err = errors.Join(err, file.Close()) }()
	existingText, err := io.ReadAll(file)
	var linePrefix string
	switch {
	case err != nil:
		return "", err
	case len(existingText) == 0:
		linePrefix = fileHeader
	case existingText[0] == 0xFF || existingText[0] == 0xFE: // The first byte of a UTF-16 byte order mark.
		return "", fmt.Errorf("token file %s is encoded in UTF-16; save it as UTF-8 to add a token", path)
	case existingText[len(existingText)-1] != '\n':
		linePrefix = "\n"
	}
	token = tokenPrefix + rand.Text()
	// A single write keeps the lines of concurrent commands from interleaving.
	if _, err := fmt.Fprintf(file, "%s%s%x %s # %s\n", linePrefix, hashPrefix, hashToken(token), role, time.Now().UTC().Format(time.RFC3339)); err != nil {
		return "", err
	}
	return token, file.Sync()
}

func readTokens(path string) (tokenTable, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("read token file: %w; create it with `secateur token TENANT --tokens FILE`", err)
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(transform.NewReader(file, unicode.BOMOverride(unicode.UTF8.NewDecoder())), maxFileBytes+1))
	if err != nil {
		return nil, err
	}
	if len(text) > maxFileBytes {
		return nil, fmt.Errorf("token file %s exceeds the limit of %d bytes", path, maxFileBytes)
	}
	callers, err := parseTokens(string(text))
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return callers, nil
}

var newlineNormalizer = strings.NewReplacer("\r\n", "\n", "\r", "\n")

// parseTokens parses a token file. Its errors never quote the input, because an invalid line may contain a token.
func parseTokens(text string) (tokenTable, error) {
	callers := tokenTable{}
	for i, line := range strings.Split(newlineNormalizer.Replace(text), "\n") {
		line, _, _ = strings.Cut(line, "#")
		fields := strings.Fields(line)
		if len(fields) == 0 {
			continue
		}
		hash, caller, err := parseLine(fields)
		if previousCaller, isDuplicate := callers[hash]; err == nil && isDuplicate && previousCaller != caller {
			err = errors.New("duplicate token hash: an earlier line assigns it to a different caller; delete one of the lines")
		}
		if err != nil {
			return nil, fmt.Errorf("line %d: %w", i+1, err)
		}
		callers[hash] = caller
	}
	return callers, nil
}

func parseLine(fields []string) (tokenHash, Caller, error) {
	hexDigits, hasPrefix := strings.CutPrefix(fields[0], hashPrefix)
	hash, err := hex.DecodeString(hexDigits)
	switch {
	case strings.HasPrefix(fields[0], tokenPrefix):
		return tokenHash{}, Caller{}, errors.New("got a plaintext token, expected the hash that `secateur token` writes")
	case !hasPrefix || err != nil || len(hash) != sha256.Size:
		return tokenHash{}, Caller{}, errors.New("invalid hash: expected " + lineSyntax + ", with a hash of 64 hex digits")
	case len(fields) == 2 && fields[1] == "operator":
		return tokenHash(hash), Caller{Operator: true}, nil
	case len(fields) != 3 || fields[1] != "tenant":
		return tokenHash{}, Caller{}, errors.New("invalid fields after the hash: expected " + lineSyntax + ", with %20 for a space in the name")
	}
	name, err := url.PathUnescape(fields[2])
	if err != nil || wire.ValidateTenant(name) != nil {
		return tokenHash{}, Caller{}, errors.New("invalid tenant name: expected the NAME of /t/NAME, at most 256 bytes of text, with %25 for a percent sign")
	}
	return tokenHash(hash), Caller{Tenant: name}, nil
}
