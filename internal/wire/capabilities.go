package wire

// Capability is an optional optimization that a gateway performs in addition to splicing edits. The protocol's term is
// `lever`.
type Capability string

// The capabilities that a gateway can list in BranchRequest.Capabilities.
const (
	// CapabilityBreakpoints sets a cache breakpoint at the prune boundary, the last message that a round has processed.
	CapabilityBreakpoints Capability = "marks"
	// CapabilityTTLs sets a long cache TTL up to the prune boundary and a short TTL after it.
	CapabilityTTLs Capability = "lifetimes"
	// CapabilityServerClearing performs a round through Anthropic's server-side clearing.
	CapabilityServerClearing Capability = "steering"
)

// BreakpointPlan specifies the cache breakpoints of a model request and their TTLs.
type BreakpointPlan struct {
	// At lists, in ascending order, the indexes of the messages whose last block gets a breakpoint: the prune boundary,
	// preceded by the previous boundary until a provider has accepted the round that moved it.
	At []int `json:"at,omitempty"`
	// Settled is the TTL of the breakpoints in At and of all earlier ones; if At is empty, of the breakpoints before
	// the history. `Rest` is the TTL of the caller's later breakpoints. If a TTL is empty, the caller's breakpoints are
	// unchanged and new breakpoints inherit their TTL.
	Settled Duration `json:"settled,omitempty"`
	Rest    Duration `json:"rest,omitempty"`
}

// ServerClearing directs Anthropic to clear exactly the tool results up to a given message.
type ServerClearing struct {
	// Through is the index of the last message to clear. The edit's keep value is the number of tool uses after that
	// message.
	Through      int      `json:"through"`
	ExcludeTools []string `json:"excludeTools"`
}

// DisabledCapability is a capability that a session has disabled because the provider's usage contradicted its expected
// effect.
type DisabledCapability struct {
	Capability Capability `json:"lever"`
	// Reason is a user-facing sentence that includes the token counts.
	Reason string `json:"why"`
}
