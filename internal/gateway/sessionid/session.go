package sessionid

import (
	"cmp"
	"net/http"
	"strings"
	"unicode"

	"github.com/secateur/secateur/internal/gateway/body"
)

// randomCallIDLength is the minimum length of a provider's random call ID. Shorter IDs are treated as sequential, and
// clients renumber those.
const randomCallIDLength = 20

// Request holds the parts of a model request that determine its session.
type Request struct {
	Tenant string
	// TrustTenant is set if only the tenant can send requests under its name.
	TrustTenant bool
	Header      http.Header
	Body        *body.Body
	Tools       []string
	// Model is used if the body has no model. Upstream is the name under /u/, and QueryKey is a credential from the URL
	// query.
	Model, Upstream, QueryKey string
}

// Session holds the identifiers from which the pool finds a request's session and branch.
type Session struct {
	ID string
	// IsProvisional is set if the request has no ID, and no tool result to complete its fingerprint.
	IsProvisional bool
	// CacheKey is a digest of the model, the tools and the system prompt prefix. Each combination has its own prompt
	// cache.
	CacheKey string
	// LegacyID is the session ID that format version 1 uses for a conversation that is a branch of ID, or "".
	LegacyID string
	// ParentID is the session ID of the agent that started this agent, or "".
	ParentID string
}

// Identify returns the session of request. It depends only on request, so that all proxies derive the same result.
func Identify(request Request) Session {
	model, fingerprint := []byte(request.Body.Model()), computeFingerprint(request.Body)
	session := Session{ID: buildSessionID(request, fingerprint), CacheKey: computeDigest(model, []byte(strings.Join(request.Tools, "\n")), request.Body.ExtractSystemPromptPrefix())}
	if len(model) == 0 || request.Upstream != "" {
		session.CacheKey = computeDigest([]byte(session.CacheKey), []byte(request.Model), []byte(request.Upstream))
	}
	threadID, sharedID := cmp.Or(request.Header.Get("Thread-Id"), request.Header.Get("Thread_id")), cmp.Or(request.Header.Get("Session-Id"), request.Header.Get("Session_id"))
	isCodexSubAgent := threadID != "" && sharedID != "" && threadID != sharedID
	switch {
	case isFingerprint(session.ID):
		session.IsProvisional = fingerprint.toolUseDigest == ""
	case isCodexSubAgent:
		// A Codex sub-agent starts from its parent's history, so it is a branch of the parent's session and inherits
		// its edits.
		request.Header = request.Header.Clone()
		request.Header.Set("Thread-Id", sharedID)
		session = Session{ID: buildSessionID(request, fingerprint), CacheKey: computeDigest([]byte(session.CacheKey), []byte(threadID)), LegacyID: session.ID}
	default:
		session.LegacyID = session.ID + "," + computeDigest([]byte(computeDigest(model)), []byte(fingerprint.promptDigest))
	}
	if parentID, _, isSubAgent := strings.Cut(session.ID, "+"); isSubAgent {
		session.ParentID = parentID
	} else if parentID := request.Header.Get("X-Parent-Session-Id"); parentID != "" {
		request.Header = request.Header.Clone()
		request.Header.Set(clientHeaders[0], parentID)
		session.ParentID = buildSessionID(request, fingerprint)
	}
	return session
}

// A conversationFingerprint holds the digests that identify a conversation: of its first prompt and its first tool use.
type conversationFingerprint struct {
	// toolUseDigest is empty until the history has a tool result.
	promptDigest, toolUseDigest string
}

func computeFingerprint(requestBody *body.Body) conversationFingerprint {
	fingerprint := conversationFingerprint{promptDigest: computeDigest(requestBody.FindFirstPrompt())}
	if toolUse, found := requestBody.FindFirstToolUse(); found {
		fingerprint.toolUseDigest = computeDigest(normalizeCallID(string(toolUse.ID)), toolUse.Name, toolUse.Input, toolUse.Result)
	}
	return fingerprint
}

// normalizeCallID returns the part of a provider's call ID that is stable when a client sanitizes or truncates the ID,
// or nil for a short ID.
func normalizeCallID(id string) []byte {
	id = strings.Join(strings.FieldsFunc(id, func(char rune) bool { return !unicode.IsLetter(char) && !unicode.IsDigit(char) }), "")
	if len(id) < randomCallIDLength {
		return nil
	}
	return []byte(id[:randomCallIDLength])
}

// IsSubAgent reports whether ID has an agent part. A substring search suffices, because "+" is escaped within the
// parts.
func (s Session) IsSubAgent() bool { return strings.Contains(s.ID, "+") }
