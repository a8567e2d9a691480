package wire

import (
	"encoding/json/jsontext"
	"regexp"
)

// Config is OpenClaw's contextPruning object, extended with Secateur's keys. An empty or nil field is unset.
type Config struct {
	// Mode is "off", "cache-ttl", "payback" or "auto".
	Mode                 string      `json:"mode,omitempty"`
	TTL                  Duration    `json:"ttl,omitempty"`
	Tools                *ToolPolicy `json:"tools,omitempty"`
	HardClear            *HardClear  `json:"hardClear,omitempty"`
	SoftTrim             *SoftTrim   `json:"softTrim,omitempty"`
	KeepLastAssistants   *int        `json:"keepLastAssistants,omitempty"`
	SoftTrimRatio        *float64    `json:"softTrimRatio,omitempty"`
	HardClearRatio       *float64    `json:"hardClearRatio,omitempty"`
	MinPrunableToolChars *int64      `json:"minPrunableToolChars,omitempty"`
	// Side is "auto", "client" or "server".
	Side string `json:"side,omitempty"`
	// ImageCleanup is "every-turn", "with-rounds" or "off".
	ImageCleanup string `json:"imageCleanup,omitempty"`
	// BoundThinking is "skip", "drop" or "server".
	BoundThinking     string     `json:"boundThinking,omitempty"`
	SpareInstructions *bool      `json:"spareInstructions,omitempty"`
	Heartbeat         *Heartbeat `json:"heartbeat,omitempty"`

	// The settings in which mode "auto" differs from "payback": `Guard` enables the cost limit, `FrontierMark` the
	// cache breakpoint at the prune boundary, and `ChooseLifetimes` the choice of cache TTLs. `Patience` is the
	// break-even factor, and `SparePlans` protects plans from pruning.
	Guard           *bool    `json:"guard,omitempty"`
	FrontierMark    *bool    `json:"frontierMark,omitempty"`
	ChooseLifetimes *bool    `json:"chooseLifetimes,omitempty"`
	Patience        *float64 `json:"patience,omitempty"`
	SparePlans      *bool    `json:"sparePlans,omitempty"`

	// Observe and Holdout determine the experiment group of a new session.
	Observe *bool    `json:"observe,omitempty"`
	Holdout *float64 `json:"holdout,omitempty"`
}

var variableReference = regexp.MustCompile(`\$\{[A-Za-z_]\w*\}`)

// HasUnexpandedVariable reports whether value contains a ${NAME}. Agents send such a reference literally if the variable is unset.
func HasUnexpandedVariable(value string) bool { return variableReference.MatchString(value) }

// ToolPolicy selects the tools whose results may be pruned, by patterns with the wildcard "*". A nil list is unset; an
// empty list overrides the worker's list.
type ToolPolicy struct {
	Allow []string `json:"allow,omitzero"`
	Deny  []string `json:"deny,omitzero"`
}

// HardClear configures the replacement of entire results by a placeholder.
type HardClear struct {
	Enabled     *bool   `json:"enabled,omitempty"`
	Placeholder *string `json:"placeholder,omitempty"`
}

// SoftTrim configures the truncation of long results. Lengths are in UTF-16 code units.
type SoftTrim struct {
	MaxChars  *int `json:"maxChars,omitempty"`
	HeadChars *int `json:"headChars,omitempty"`
	TailChars *int `json:"tailChars,omitempty"`
}

// Heartbeat is the interval at which an agent runs without user input.
type Heartbeat struct {
	Every Duration `json:"every,omitempty"`
}

// Duration is a duration in OpenClaw's syntax, such as "1h30m". A number without a unit is in minutes.
type Duration string

// UnmarshalJSON accepts any JSON value and stores its text, because an invalid ttl causes a warning and not a rejection
// of the request.
func (d *Duration) UnmarshalJSON(value []byte) error {
	switch jsontext.Value(value).Kind() {
	case 'n':
		value = nil
	case '"':
		value, _ = jsontext.AppendUnquote(nil, value) // a lone surrogate becomes U+FFFD
	}
	*d = Duration(value)
	return nil
}
