// Package settings resolves the effective settings of one request from the pool's settings, the worker's file, the
// session's config, the route and the model table. Defaults holds one source of settings, Settings is the resolved
// result, Table and Model describe models, and ToolPolicy selects the prunable tools.
package settings

import (
	"cmp"
	"fmt"

	"github.com/secateur/secateur/internal/descriptor"
	"github.com/secateur/secateur/internal/jstext"
	"github.com/secateur/secateur/internal/recallid"
	"github.com/secateur/secateur/internal/wire"
)

// The values of the enumerated settings.
const (
	ModeOff      = "off"
	ModeCacheTTL = "cache-ttl"
	ModePayback  = "payback"
	ModeAuto     = "auto"

	sideAuto   = "auto"
	SideClient = "client"
	SideServer = "server"

	ImagesEveryTurn  = "every-turn"
	ImagesWithRounds = "with-rounds"
	ImagesOff        = "off"

	ThinkingSkip   = "skip"
	ThinkingDrop   = "drop"
	ThinkingServer = "server"
)

const (
	// defaultTTLMs and defaultWindowTokens are the fallbacks for an unknown cache TTL and context window.
	defaultTTLMs        = 5 * MinuteMs
	defaultWindowTokens = 200_000
	defaultPlaceholder  = "[Old tool result content cleared]"
	// defaultKeepAssistants is the default of KeepLastAssistants.
	defaultKeepAssistants = 3
	// A stub retains less content than a trim, so payback protects more assistant messages.
	paybackKeepAssistants = 10
	// defaultMinSavingRatio is the share of the context window that a payback round must free.
	defaultMinSavingRatio = 0.04

	// A cache breakpoint at the prune boundary lowers the cost of a round, so auto allows smaller rounds. Its
	// break-even factor is higher because the session may end before a round is amortized.
	autoKeepAssistants  = 3
	autoBreakEvenFactor = 2
	autoMinSavingRatio  = 0.02
)

// Settings holds the effective settings of one request, with all defaults applied.
type Settings struct {
	Mode string
	// Side is SideClient, SideServer, or empty on a route that is not eligible.
	Side  string
	TTLMs int64
	// CacheTTLMs is the cache TTL that the request specifies to the provider, or 0.
	CacheTTLMs int64
	// UsesCacheTTL is true if the user set no ttl, so that the provider's cache TTL applies.
	UsesCacheTTL bool

	Tools                         ToolPolicy
	KeepLastAssistants            int
	SoftTrimRatio, HardClearRatio float64
	MinPrunableChars              int64
	TrimSizes                     descriptor.TrimSizes
	IsHardClearEnabled            bool
	Placeholder                   string
	ProtectsInstructions          bool
	ImageCleanup, BoundThinking   string
	Heartbeat                     wire.Duration
	// isHeartbeatActive is false if no heartbeat interval is configured and the gateway reports the cache TTL itself,
	// as the proxy does.
	isHeartbeatActive bool

	// These fields hold the keys `guard`, `frontierMark`, `chooseLifetimes` and `sparePlans`.
	HasCostLimit, UsesBoundaryBreakpoint, SelectsCacheTTLs, ProtectsPlans bool
	// BreakEvenFactor is the key `patience`: a round on a warm cache requires the accumulated reread cost to reach this
	// multiple of the round's cost.
	BreakEvenFactor float64
	// MinSavingRatio is the minimum fraction of the context window that a payback round must free.
	MinSavingRatio  float64
	IsObserveOnly   bool
	HoldoutFraction float64
	// HandleGenerator is set by the engine if stubs must include a recall handle.
	HandleGenerator *recallid.Generator

	Model Model
	// WindowTokens is Model.ContextWindow, or defaultWindowTokens if the context window is unknown.
	WindowTokens  int64
	DropsThinking bool
}

// Resolve merges sessionConfig over the file's and the pool's settings, key by key, and applies defaults to the unset
// keys. request.Format must be set.
func (d *Defaults) Resolve(sessionConfig *wire.Config, request *wire.Request) Settings {
	result := Settings{
		SoftTrimRatio: 0.3, HardClearRatio: 0.5, MinPrunableChars: 50_000,
		TrimSizes:          descriptor.TrimSizes{Max: 4000, Head: 1500, Tail: 1500},
		IsHardClearEnabled: true, ProtectsInstructions: true, BoundThinking: ThinkingSkip,
		DropsThinking: request.DropThinking, BreakEvenFactor: 1, MinSavingRatio: defaultMinSavingRatio,
	}
	config, model := d.mergeLayers(sessionConfig, request)
	if config.Mode == ModeAuto {
		result.HasCostLimit, result.UsesBoundaryBreakpoint, result.SelectsCacheTTLs, result.ProtectsPlans = true, true, true, true
		result.KeepLastAssistants, result.BreakEvenFactor, result.MinSavingRatio, result.BoundThinking = autoKeepAssistants, autoBreakEvenFactor, autoMinSavingRatio, ThinkingServer
	}
	result.applyConfig(&config)

	result.Model = model
	assignIfSet(&result.Model.ContextWindow, request.ContextWindow)
	result.WindowTokens = cmp.Or(result.Model.ContextWindow, defaultWindowTokens)

	defaultHeartbeat := selectDefaultHeartbeat(derefOrZero(request.Route))
	result.Heartbeat = cmp.Or(derefOrZero(request.Heartbeat).Every, result.Heartbeat)
	result.isHeartbeatActive, result.Heartbeat = result.Heartbeat != "" || request.CacheTTL == "", cmp.Or(result.Heartbeat, defaultHeartbeat)
	var fallbackTTL wire.Duration
	switch {
	case result.Mode == "" && defaultHeartbeat != "":
		result.Mode, fallbackTTL = ModeCacheTTL, "1h"
	case result.Mode == "":
		result.Mode = ModeOff
	case result.IsCostBased():
		result.KeepLastAssistants, fallbackTTL = cmp.Or(result.KeepLastAssistants, paybackKeepAssistants), result.Model.CacheTTL
	}
	ttlMs, isValidTTL := ParseDuration(cmp.Or(config.TTL, request.CacheTTL, fallbackTTL))
	if result.TTLMs, result.UsesCacheTTL = ttlMs, config.TTL == ""; !isValidTTL {
		result.TTLMs = defaultTTLMs
	}
	result.CacheTTLMs, _ = ParseDuration(request.CacheTTL)

	if result.ImageCleanup == "" && request.Format == wire.FormatOpenClaw {
		result.ImageCleanup = ImagesEveryTurn
	}
	if result.ImageCleanup == "" || result.ImageCleanup == ImagesEveryTurn && result.IsCostBased() {
		result.ImageCleanup = ImagesWithRounds
	}
	result.KeepLastAssistants = cmp.Or(result.KeepLastAssistants, defaultKeepAssistants)
	result.Placeholder = cmp.Or(jstext.TrimSpace(result.Placeholder), defaultPlaceholder)
	if !result.IsCostBased() {
		result.HasCostLimit, result.UsesBoundaryBreakpoint, result.SelectsCacheTTLs = false, false, false
	}
	result.Side = selectSide(result.Side, result.Mode, request)
	return result
}

func (s *Settings) applyConfig(config *wire.Config) {
	s.Mode = cmp.Or(config.Mode, s.Mode)
	s.Side = cmp.Or(config.Side, s.Side)
	s.ImageCleanup = cmp.Or(config.ImageCleanup, s.ImageCleanup)
	s.BoundThinking = cmp.Or(config.BoundThinking, s.BoundThinking)
	s.Heartbeat = cmp.Or(derefOrZero(config.Heartbeat).Every, s.Heartbeat)
	assignIfSet(&s.KeepLastAssistants, config.KeepLastAssistants)
	assignIfSet(&s.SoftTrimRatio, config.SoftTrimRatio)
	assignIfSet(&s.HardClearRatio, config.HardClearRatio)
	assignIfSet(&s.MinPrunableChars, config.MinPrunableToolChars)
	assignIfSet(&s.ProtectsInstructions, config.SpareInstructions)
	assignIfSet(&s.HasCostLimit, config.Guard)
	assignIfSet(&s.UsesBoundaryBreakpoint, config.FrontierMark)
	assignIfSet(&s.SelectsCacheTTLs, config.ChooseLifetimes)
	assignIfSet(&s.BreakEvenFactor, config.Patience)
	assignIfSet(&s.ProtectsPlans, config.SparePlans)
	assignIfSet(&s.IsObserveOnly, config.Observe)
	assignIfSet(&s.HoldoutFraction, config.Holdout)
	assignIfSet(&s.IsHardClearEnabled, derefOrZero(config.HardClear).Enabled)
	assignIfSet(&s.Placeholder, derefOrZero(config.HardClear).Placeholder)
	tools, softTrim := derefOrZero(config.Tools), derefOrZero(config.SoftTrim)
	if tools.Allow != nil {
		s.Tools.Allow = tools.Allow
	}
	if tools.Deny != nil {
		s.Tools.Deny = tools.Deny
	}
	assignSizeIfSet(&s.TrimSizes.Max, softTrim.MaxChars)
	assignSizeIfSet(&s.TrimSizes.Head, softTrim.HeadChars)
	assignSizeIfSet(&s.TrimSizes.Tail, softTrim.TailChars)
}

func assignSizeIfSet(field *uint32, value *int) {
	if value != nil {
		*field = uint32(*value)
	}
}

// IsThinkingProtected reports whether an edit before a thinking block is forbidden.
func (s *Settings) IsThinkingProtected() bool {
	return s.Model.BindsThinking && s.BoundThinking != ThinkingDrop
}

// IsCostBased reports whether the payback policy applies. Mode auto is that policy with different defaults.
func (s *Settings) IsCostBased() bool { return s.Mode == ModePayback || s.Mode == ModeAuto }

// NeedsServerClearing reports whether rounds must be performed by the provider's server-side clearing.
func (s *Settings) NeedsServerClearing() bool {
	return s.Model.BindsThinking && s.BoundThinking == ThinkingServer && s.IsCostBased()
}

// DescribeConflicts returns a warning for each combination of settings in which one makes another ineffective.
func (s *Settings) DescribeConflicts() []string {
	if s.Mode == ModeOff || s.Side != SideClient {
		return nil
	}
	var conflicts []string
	heartbeatMs, _ := ParseDuration(s.Heartbeat)
	heartbeatPreventsExpiry := s.isHeartbeatActive && heartbeatMs > 0 && heartbeatMs < s.TTLMs
	if s.Mode == ModeCacheTTL && heartbeatPreventsExpiry {
		conflicts = append(conflicts, fmt.Sprintf(
			"a heartbeat every %s is shorter than the ttl of %s, so no round starts while heartbeats run; increase heartbeat.every or decrease ttl",
			formatDuration(heartbeatMs), formatDuration(s.TTLMs)))
	}
	if 0 < s.TTLMs && s.TTLMs < s.CacheTTLMs {
		conflicts = append(conflicts, fmt.Sprintf(
			"the ttl of %s is shorter than the cache TTL of %s, so a round can invalidate a warm cache; leave ttl unset",
			formatDuration(s.TTLMs), formatDuration(s.CacheTTLMs)))
	}
	if s.Mode == ModeCacheTTL && s.BoundThinking == ThinkingServer {
		conflicts = append(conflicts, `boundThinking "server" is treated as "skip" under cache-ttl; set mode to "auto"`)
	}
	if s.Mode == ModeCacheTTL && s.TTLMs == 0 {
		conflicts = append(conflicts, `a ttl of 0 prevents every round; to stop pruning, set mode to "off"`)
	}
	return conflicts
}

// DescribeInvalidDurations returns a warning for each of the request's ttl and cacheTtl that cannot be parsed.
func DescribeInvalidDurations(request *wire.Request) []string {
	var warnings []string
	for _, err := range [...]error{checkDuration("ttl", derefOrZero(request.Config).TTL), checkDuration("cacheTtl", request.CacheTTL)} {
		if err != nil {
			warnings = append(warnings, err.Error()+"; the default of 5 minutes applies")
		}
	}
	return warnings
}

func formatDuration(durationMs int64) string {
	switch {
	case durationMs%HourMs == 0:
		return fmt.Sprintf("%dh", durationMs/HourMs)
	case durationMs%MinuteMs == 0:
		return fmt.Sprintf("%dm", durationMs/MinuteMs)
	}
	return fmt.Sprintf("%gs", float64(durationMs)/1000)
}
