// Package sessionid derives the session of a model request. Identify maps a Request to a Session, using the session
// header, a known client's ID, or a fingerprint of the conversation.
package sessionid

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"net/http"
	"regexp"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/secateur/secateur/internal/gateway/body"
	"github.com/secateur/secateur/internal/wire"
)

// SessionHeader carries the session ID in requests and responses.
const SessionHeader = "X-Secateur-Session"

// clientHeaders carry the session IDs of known clients, in order of precedence. Codex sub-agents share Session-Id with
// their parent, so Thread-Id precedes it.
var clientHeaders = []string{
	"X-Claude-Code-Session-Id", "Thread-Id", "Thread_id",
	"X-Opencode-Session", "X-Session-Affinity", "X-Session-Id", "Session_id", "Session-Id",
}

const uuidPattern = `[[:xdigit:]]{8}(?:-[[:xdigit:]]{4}){3}-[[:xdigit:]]{12}`

var (
	uuidRegexp = regexp.MustCompile(uuidPattern)
	// OpenClaw appends the compaction count, but a session continues across compactions.
	numberedUUIDRegexp = regexp.MustCompile(`^(` + uuidPattern + `):\d+$`)
)

// ExtractCredential returns the API key or token in header, or "".
func ExtractCredential(header http.Header) string {
	authorization := header.Get("Authorization")
	if _, token, hasScheme := strings.Cut(authorization, " "); hasScheme {
		authorization = token
	}
	// Only the access key ID of an AWS signature is stable across requests.
	if scope, isSignature := strings.CutPrefix(authorization, "Credential="); isSignature {
		authorization, _, _ = strings.Cut(scope, "/")
	}
	return strings.TrimSpace(cmp.Or(header.Get("X-Api-Key"), authorization, header.Get("Api-Key"), header.Get("X-Goog-Api-Key")))
}

// buildSessionID returns [TENANT/]ID[@SCOPE][+AGENT]. The parts are escaped, so that none can imitate another. There
// are three cases:
//   - Without a client ID, ID is a digest of the credential and the fingerprint.
//   - A UUID, or any ID under a trusted tenant, has no SCOPE.
//   - Any other ID is guessable, so SCOPE is a digest of the credential.
func buildSessionID(request Request, fingerprint conversationFingerprint) string {
	id, agentID := request.Header.Get(SessionHeader), request.Header.Get("X-Claude-Code-Agent-Id")
	if id == "" {
		id = findClientID(request.Header, request.Body)
	} else {
		agentID = cmp.Or(agentID, findSubAgentID(request.Header))
	}
	credential := cmp.Or(ExtractCredential(request.Header), request.QueryKey)
	var sessionID string
	switch {
	case id == "":
		sessionID = fingerprintPrefix + computeDigest([]byte(credential), []byte(fingerprint.promptDigest), []byte(fingerprint.toolUseDigest))
	case uuidRegexp.MatchString(id), request.TrustTenant && request.Tenant != "":
		sessionID = wire.EscapeSessionPart(id)
	default:
		sessionID = wire.EscapeSessionPart(id) + "@" + computeDigest([]byte(credential))
	}
	if request.Tenant != "" {
		sessionID = wire.FormatTenantPrefix(request.Tenant) + sessionID
	}
	if agentID != "" {
		sessionID += "+" + wire.EscapeSessionPart(agentID)
	}
	return sessionID
}

const fingerprintPrefix = "opening="

// isFingerprint reports whether sessionID is derived from a fingerprint. A substring search suffices, because "=" is
// escaped in the other parts.
func isFingerprint(sessionID string) bool { return strings.Contains(sessionID, fingerprintPrefix) }

func findClientID(header http.Header, requestBody *body.Body) string {
	id := findHeaderID(header)
	if id == "" {
		id = findBodyID(requestBody)
	}
	if match := numberedUUIDRegexp.FindStringSubmatch(id); match != nil {
		return match[1]
	}
	return id
}

func findHeaderID(header http.Header) string {
	for _, name := range clientHeaders {
		if id := header.Get(name); id != "" {
			return id
		}
	}
	return ""
}

// findSubAgentID returns the ID that Codex or opencode assigned to a sub-agent, or "" for a main agent.
func findSubAgentID(header http.Header) string {
	id, parentID := findHeaderID(header), cmp.Or(header.Get("X-Parent-Session-Id"), header.Get("Session-Id"), header.Get("Session_id"))
	if parentID == "" || parentID == id {
		return ""
	}
	return id
}

func findBodyID(requestBody *body.Body) string {
	// Only Claude Code's user_id formats are accepted, because other programs put an end user's ID there.
	userID := requestBody.Member("metadata").Get("user_id").Text()
	_, legacyID, _ := strings.Cut(userID, "_session_")
	if id := cmp.Or(gjson.Get(userID, "session_id").Str, legacyID); id != "" {
		return id
	}
	for text := range requestBody.IteratePreamble() {
		if id := parseRuntimeID(text); id != "" {
			return id
		}
	}
	// A prompt_cache_key without a UUID is usually shared by all conversations of an application.
	if key := requestBody.Member("prompt_cache_key").Text(); uuidRegexp.MatchString(key) {
		return key
	}
	return ""
}

// parseRuntimeID parses OpenClaw's line "Runtime: agent=main | session=KEY | sessionId=UUID | ...".
func parseRuntimeID(text []byte) string {
	var id string
	for line := range bytes.Lines(text) {
		fields, isRuntimeLine := bytes.CutPrefix(line, []byte("Runtime: "))
		if !isRuntimeLine {
			continue
		}
		valuesByKey := map[string]string{}
		for field := range strings.SplitSeq(string(fields), "|") {
			key, value, _ := strings.Cut(strings.TrimSpace(field), "=")
			valuesByKey[key] = value
		}
		id = cmp.Or(valuesByKey["sessionId"], valuesByKey["session"], id)
	}
	return id
}

// computeDigest returns the first 16 hex digits of the SHA-256 hash of the length-prefixed fields.
func computeDigest(fields ...[]byte) string {
	hash := sha256.New()
	for _, field := range fields {
		hash.Write(binary.AppendUvarint(nil, uint64(len(field))))
		hash.Write(field)
	}
	const digestBytes = 8 // session IDs contain the digest, so another length would change them
	return hex.EncodeToString(hash.Sum(nil)[:digestBytes])
}
