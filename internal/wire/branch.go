package wire

// BranchOptInSuffix is appended to Request.Format to enable branches. It is part of the format because a worker of
// format version 1 ignores unknown fields, but rejects an unknown format.
const BranchOptInSuffix = "/2"

// BranchRequest contains the additional fields of a Request whose Format ends in BranchOptInSuffix.
type BranchRequest struct {
	// CacheKey identifies the inputs of the provider's cache other than the history, such as the model and the tools.
	CacheKey string `json:"cache,omitempty"`
	// ID is the branch that Request.Version refers to.
	ID uint64 `json:"id,omitempty"`
	// AcceptedOnly excludes from a peek the rounds that no provider has accepted yet.
	AcceptedOnly bool `json:"accepted,omitempty"`
	// Overflow requests a round even if the cache is warm.
	Overflow *Overflow `json:"overflow,omitempty"`
	// IsBackfill is true if the model request was sent during a pool outage. Request.Outcome is then the outcome of
	// this same request.
	IsBackfill bool `json:"past,omitempty"`
	// LegacySession is a session ID under which a proxy of format version 1 may have stored this conversation.
	LegacySession string `json:"formerly,omitempty"`
	// ParentSession is the ID of the session that started this session as a sub-agent.
	ParentSession string `json:"parent,omitempty"`
	// Capabilities lists the capabilities that the gateway supports for this request.
	Capabilities []Capability `json:"can,omitempty"`
}

// Overflow describes a provider's prompt-too-long error. Tokens and Limit are 0 if the error did not state them.
type Overflow struct {
	Tokens int64 `json:"tokens,omitempty"`
	Limit  int64 `json:"limit,omitempty"`
}

// BranchAnswer describes the branch that a request was assigned to.
type BranchAnswer struct {
	ID uint64 `json:"id"`
	// ViewVersion is the version of the latest active round, or 0 if there is none.
	ViewVersion uint64 `json:"view"`
	// IsUnconfirmed is true if no provider has accepted the round of ViewVersion yet.
	IsUnconfirmed bool `json:"untried,omitempty"`
	// CharsRemoved is the number of characters that all active edits remove.
	CharsRemoved int64 `json:"charsRemoved,omitempty"`

	Breakpoints          *BreakpointPlan `json:"marks,omitempty"`
	ServerClearing       *ServerClearing `json:"steering,omitempty"`
	DisabledCapabilities []Capability    `json:"givenUp,omitempty"`
}

// BranchOutcome identifies the view that was finally sent to the provider.
type BranchOutcome struct {
	ID          uint64 `json:"id"`
	ViewVersion uint64 `json:"view"`
	// EditsEnd, in a backfill, is the index after the last edited message, or 0 if unknown.
	EditsEnd int `json:"editsEnd,omitempty"`
	// IsRejected is true if the provider rejected the answer's view and ViewVersion is a fallback.
	IsRejected bool   `json:"refused,omitempty"`
	DropBlock  bool   `json:"dropBlock,omitempty"`
	Model      string `json:"model,omitempty"`
	// IsComplete is true if the response was read to its end, where the provider reports server-side clearing.
	IsComplete bool `json:"whole,omitempty"`
}

// RollbackCause states why a round was rolled back.
type RollbackCause string

// The values of Event.Cause. The cause is empty for a round that never reached the model.
const (
	CauseRejected RollbackCause = "refused"
	CauseOutage   RollbackCause = "outage"
	CauseRestored RollbackCause = "restored"
	// CauseUnchangedFile restores only the results that a client has referred the model to as unchanged.
	CauseUnchangedFile      RollbackCause = "unchanged-file"
	CauseCapabilityDisabled RollbackCause = "given-up"
)
