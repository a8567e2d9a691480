package client

import "github.com/secateur/secateur/internal/wire"

// Types used in a Request. docs/protocol.md describes their fields.
type (
	// Format identifies the schema of a history's messages.
	Format = wire.Format
	// Route describes the destination of a model request: Provider, API, Model, BaseURL and Auth.
	Route = wire.Route
	// Config is OpenClaw's contextPruning object. docs/settings.md lists its keys.
	Config = wire.Config
	// ToolPolicy selects the tools whose results may be pruned, by Allow and Deny patterns.
	ToolPolicy = wire.ToolPolicy
	// HardClear configures the replacement of entire results by a placeholder: Enabled and Placeholder.
	HardClear = wire.HardClear
	// SoftTrim configures the truncation of long results: MaxChars, HeadChars and TailChars.
	SoftTrim = wire.SoftTrim
	// ModelPatch is a row of modelTable. docs/settings.md lists its fields.
	ModelPatch = wire.ModelPatch
	// PriceTier multiplies the input prices by Factor for a prompt with more than Above tokens.
	PriceTier = wire.PriceTier
	// Presumed contains the gateway's defaults: a default Mode, and whether the Request's CacheTTL and ContextWindow
	// are defaults. Any explicit setting overrides them.
	Presumed = wire.GatewayDefaults
	// Heartbeat is the interval, Every, at which an agent runs without user input.
	Heartbeat = wire.Heartbeat
	// Duration is a duration string such as "5m" or "1h30m".
	Duration = wire.Duration
	// CallerEdits lists the Types of the edits in the context_management that the caller supplied.
	CallerEdits = wire.CallerEdits
	// Overflow describes a provider's prompt-too-long error: the prompt's Tokens and the Limit. Both are 0 if the error
	// did not state them.
	Overflow = wire.Overflow
	// Lever is a capability: an optional optimization that the gateway performs in addition to applying edits.
	Lever = wire.Capability
)

// Types used in a View and in an Outcome.
type (
	// Reason states why a view was or was not pruned. docs/protocol.md lists the pool's reasons.
	Reason = wire.Reason
	// ContextManagement marshals to the JSON of a Messages request's context_management.
	ContextManagement = wire.ContextManagement
	// ClearToolUses marshals to the JSON of one element of context_management.edits.
	ClearToolUses = wire.ClearToolUses
	// Payback contains the inputs of a decision under the payback policy.
	Payback = wire.Payback
	// Usage contains a provider's token counts. PromptTokens includes CacheReadTokens and CacheWriteTokens.
	Usage = wire.Usage
	// ServerCleared contains the ToolUses and InputTokens that a provider reports as cleared server-side.
	ServerCleared = wire.ServerCleared
	// Marks is a cache breakpoint plan. `At` lists the indexes of the messages that get a breakpoint, `Settled` is the
	// TTL of those and all earlier breakpoints, and `Rest` is the TTL of later ones.
	Marks = wire.BreakpointPlan
	// Steering directs Anthropic's server-side clearing: results are cleared up to the message index Through, except
	// those of ExcludeTools.
	Steering = wire.ServerClearing
	// Error is a rejected request, with a Code and a Message.
	Error = wire.Error
)

// The formats that the pool supports.
const (
	FormatOpenClaw        = wire.FormatOpenClaw
	FormatAnthropic       = wire.FormatAnthropic
	FormatOpenAIChat      = wire.FormatOpenAIChat
	FormatOpenAIResponses = wire.FormatOpenAIResponses
	FormatGemini          = wire.FormatGemini
	FormatBedrockConverse = wire.FormatBedrockConverse
)

// BetaContextManagement must be in the anthropic-beta header of a request that includes [View.SteeringEdit].
const BetaContextManagement = wire.BetaContextManagement

// The capabilities: `LeverMarks` sets a cache breakpoint at the prune boundary, `LeverLifetimes` sets the TTLs of the
// breakpoints, and `LeverSteering` performs rounds through server-side clearing. docs/protocol.md specifies what each
// requires of a gateway.
const (
	LeverMarks     = wire.CapabilityBreakpoints
	LeverLifetimes = wire.CapabilityTTLs
	LeverSteering  = wire.CapabilityServerClearing
)

const (
	// ReasonPruned means that this request started a round.
	ReasonPruned = wire.ReasonPruned
	// ReasonWarm means that a round would have invalidated the provider's cache.
	ReasonWarm = wire.ReasonWarm
	// ReasonDegraded means that the view was built without an answer from the pool.
	ReasonDegraded Reason = "degraded"
)

// The values of Error.Code that a gateway can receive. docs/protocol.md defines each.
const (
	CodeBadRequest  = wire.CodeBadRequest
	CodeTooLarge    = wire.CodeTooLarge
	CodeOverloaded  = wire.CodeOverloaded
	CodeUnavailable = wire.CodeUnavailable
	CodeStorageFull = wire.CodeStorageFull
	CodeDamaged     = wire.CodeDamaged
	CodeUpgrade     = wire.CodeUpgrade
	CodeMoved       = wire.CodeMoved
	CodeInternal    = wire.CodeInternal
)
