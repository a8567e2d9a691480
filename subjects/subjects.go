// Package subjects defines the NATS subjects that gateways and auditors use. Token is a session ID encoded for a
// subject, and WorkerName addresses a single worker.
package subjects

import (
	"errors"
	"fmt"
	"net/url"
	"strings"
)

// Cleared is the subject of audit events: one JSON event per round, rollback and server-side clearing.
const Cleared = "pruning.cleared"

// MaxIDBytes is the maximum length of a session ID. The server closes the connection of a client that sends a subject
// of a few thousand bytes.
const MaxIDBytes = 512

// Token is a session id as it appears in a subject.
type Token string

// AnySession is the wildcard token that matches every session in a subscription.
const AnySession Token = "*"

// Encode writes each byte of id outside A-Za-z0-9_- as =XX.
// It fails for an id that is empty or longer than MaxIDBytes.
func Encode(id string) (Token, error) {
	if id == "" {
		return "", errors.New("the session id is empty")
	}
	if len(id) > MaxIDBytes {
		return "", fmt.Errorf("the session id has %d bytes; the limit is %d", len(id), MaxIDBytes)
	}
	const hexDigits = "0123456789ABCDEF"
	const initialTokenBytes = 64 // a shorter token needs no reallocation
	token := make([]byte, 0, initialTokenBytes)
	for _, char := range []byte(id) {
		if 'a' <= char && char <= 'z' || 'A' <= char && char <= 'Z' || '0' <= char && char <= '9' || char == '_' || char == '-' {
			token = append(token, char)
		} else {
			token = append(token, '=', hexDigits[char>>4], hexDigits[char&15])
		}
	}
	return Token(token), nil
}

// Decode returns the session ID. It rejects a token that differs from the output of Encode, because two encodings of
// one ID would be two sessions.
func (t Token) Decode() (string, error) {
	id, err := url.PathUnescape(strings.ReplaceAll(string(t), "=", "%"))
	if err == nil {
		canonicalToken, err := Encode(id)
		if err != nil {
			return "", err
		}
		if canonicalToken == t {
			return id, nil
		}
	}
	return "", errors.New("the session token is not canonical: escape exactly the bytes outside A-Za-z0-9_-, as =XX in upper-case hex")
}

// PreRequest returns the subject on which a gateway requests the edits for a model request.
func (t Token) PreRequest() string { return "session." + string(t) + ".pre-request" }

// Projected returns the subject on which workers publish each answer.
func (t Token) Projected() string { return "session." + string(t) + ".projected" }

// Outcome returns the subject on which a gateway reports the outcome of a model request.
func (t Token) Outcome() string { return "session." + string(t) + ".outcome" }

// Reset returns the subject on which a gateway starts a new conversation under the same session ID.
func (t Token) Reset() string { return "session." + string(t) + ".reset" }
