package wire

// Reason states why a request did or did not start a round.
type Reason string

// The values of Answer.Reason. docs/protocol.md defines each.
const (
	ReasonPruned               Reason = "pruned"
	ReasonOff                  Reason = "off"
	ReasonServerRoute          Reason = "server-route"
	ReasonIneligibleRoute      Reason = "ineligible-route"
	ReasonNoClock              Reason = "no-clock"
	ReasonTTLZero              Reason = "ttl-zero"
	ReasonWarm                 Reason = "warm"
	ReasonFewAssistants        Reason = "few-assistants"
	ReasonNoUser               Reason = "no-user"
	ReasonBelowRatio           Reason = "below-ratio"
	ReasonNothingToPrune       Reason = "nothing-to-prune"
	ReasonBoundThinking        Reason = "bound-thinking"
	ReasonBelowMinimum         Reason = "trifle"
	ReasonEditsRejected        Reason = "edits-refused"
	ReasonCostLimit            Reason = "guard"
	ReasonServerClearingFailed Reason = "steering-failed"
	ReasonObserved             Reason = "observed"
	ReasonControl              Reason = "control"
	ReasonRestored             Reason = "restored"
	ReasonBackfill             Reason = "past"
	ReasonPeek                 Reason = "peek"
	ReasonPage                 Reason = "page"
)

// Answer is the reply to a successful Request.
type Answer struct {
	ID          string   `json:"id,omitempty"`
	Reason      Reason   `json:"reason"`
	Edits       []Edit   `json:"edits"`
	Messages    Messages `json:"messages,omitempty"`
	CharsBefore int64    `json:"charsBefore"`
	CharsAfter  int64    `json:"charsAfter"`
	Warnings    []string `json:"warnings"`

	Epoch    int64  `json:"epoch"`
	Revision uint64 `json:"revision"`
	Version  uint64 `json:"version"`
	// Digest is the digest of the history that Edits applies to.
	Digest string `json:"digest,omitempty"`
	// IsIncremental is true if Edits contains only the changes since Request.Version.
	IsIncremental bool `json:"incremental,omitempty"`
	// EditsChecksum is the checksum of all edits of Version. It is set only if the request had an EditsChecksum.
	EditsChecksum uint32 `json:"editsSum,omitempty"`
	// MoreEditsFrom, if not 0, is the message index of the first edit that did not fit in this reply.
	MoreEditsFrom int `json:"moreEditsFrom,omitempty"`

	// ColdAtMs is the earliest Unix time at which a round can run. It is set with ReasonWarm.
	ColdAtMs          int64              `json:"coldAt,omitempty"`
	Heartbeat         *Heartbeat         `json:"heartbeat,omitempty"`
	ContextManagement *ContextManagement `json:"contextManagement,omitempty"`
	// DropBlock tells the gateway to set thinking.block_binding.prefix_mismatch_behavior to "drop_block".
	DropBlock bool `json:"dropBlock,omitempty"`
	// Betas are the values that the anthropic-beta header must contain.
	Betas   []string `json:"betas,omitempty"`
	Payback *Payback `json:"payback,omitempty"`
	// Branch is set if Request.Format ended in BranchOptInSuffix.
	Branch *BranchAnswer `json:"branch,omitempty"`
}

// Payback contains the inputs of a decision under the payback policy. Costs are in units of one uncached input token.
type Payback struct {
	// Trigger is "cold", "paid-back", "full-window" or "overflow" when a round ran.
	Trigger         string  `json:"trigger,omitempty"`
	PromptTokens    int64   `json:"promptTokens"`
	RemovableTokens int64   `json:"removableTokens"`
	MinimumTokens   int64   `json:"minimumTokens"`
	ContextWindow   int64   `json:"contextWindow"`
	RereadCost      int64   `json:"rereadCost"`
	RewriteCost     int64   `json:"rewriteCost"`
	ReadPrice       float64 `json:"readPrice"`
	WritePrice      float64 `json:"writePrice"`
}

// Event is an audit event, published on pruning.cleared. It never contains message content.
type Event struct {
	Session     string        `json:"session"`
	RequestID   string        `json:"requestId"`
	Side        string        `json:"side"`
	Results     []EventResult `json:"results"`
	CharsBefore int64         `json:"charsBefore"`
	CharsAfter  int64         `json:"charsAfter"`

	TimestampMs int64  `json:"at"`
	Epoch       int64  `json:"epoch"`
	Mode        string `json:"mode,omitempty"`
	// Round is the ordinal of a client-side round within its epoch. A rollback event repeats the ordinal of its round.
	Round      uint64        `json:"round,omitempty"`
	IsRollback bool          `json:"withdrawn,omitempty"`
	Cause      RollbackCause `json:"cause,omitempty"`
	Branch     uint64        `json:"branch,omitempty"`
	// IsOverflow is true if the round ran because the provider rejected the prompt as too long.
	IsOverflow bool `json:"overflow,omitempty"`
	// OmittedResultCount is the number of results beyond MaxEventResults, which Results omits.
	OmittedResultCount int            `json:"omittedResults,omitempty"`
	AgedMediaCount     int            `json:"agedMedia,omitempty"`
	ServerCleared      *ServerCleared `json:"serverCleared,omitempty"`
	Payback            *Payback       `json:"payback,omitempty"`
	// Settings is set only in a settings-change event, which has no Session.
	Settings *SettingsChange `json:"settings,omitempty"`
}

// EventResult is one tool result that a round changed.
type EventResult struct {
	ID          string `json:"id"`
	Index       int    `json:"index"`
	Tool        string `json:"tool"`
	Action      string `json:"action"`
	CharsBefore int64  `json:"charsBefore"`
	CharsAfter  int64  `json:"charsAfter"`
}
