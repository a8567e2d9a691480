package wire

import (
	"fmt"
	"slices"
	"strings"
)

// Edit types and anthropic-beta header values of Anthropic's API.
const (
	EditClearToolUses     = "clear_tool_uses_20250919"
	EditCompact           = "compact_20260112"
	BetaContextManagement = "context-management-2025-06-27"
	BetaCompact           = "compact-2026-01-12"
	BetaThinkingBinding   = "thinking-binding-controls-2026-08-01"
)

// ContextManagement is the value of a Messages request's context_management.
type ContextManagement struct {
	Edits []ClearToolUses `json:"edits"`
}

// ClearToolUses is Anthropic's server-side clearing edit.
type ClearToolUses struct {
	Type            string   `json:"type"`
	Trigger         Quantity `json:"trigger"`
	Keep            Quantity `json:"keep"`
	ClearAtLeast    Quantity `json:"clear_at_least,omitzero"`
	ExcludeTools    []string `json:"exclude_tools"`
	ClearToolInputs bool     `json:"clear_tool_inputs"`
}

// NewOpenClawClearingEdit returns the server-side clearing edit that OpenClaw sends for a context window of
// contextWindow tokens (0 if unknown). The thresholds are OpenClaw's.
func NewOpenClawClearingEdit(contextWindow int64, excludeTools []string) ClearToolUses {
	return ClearToolUses{
		Type:         EditClearToolUses,
		Trigger:      Quantity{Type: "input_tokens", Value: max(50_000, int64(float64(contextWindow)*0.3))},
		Keep:         Quantity{Type: "tool_uses", Value: 3},
		ClearAtLeast: Quantity{Type: "input_tokens", Value: max(12_500, int64(float64(contextWindow)*0.05))},
		ExcludeTools: excludeTools,
	}
}

// Quantity is a number of input tokens or tool uses.
type Quantity struct {
	Type  string `json:"type"`
	Value int64  `json:"value"`
}

// MergeBetas returns an anthropic-beta header value with the values of header followed by betas, without duplicates. If
// betas is empty, header is returned unchanged.
func MergeBetas(header string, betas []string) string {
	if len(betas) == 0 {
		return header
	}
	var mergedBetas []string
	for _, beta := range append(strings.Split(header, ","), betas...) {
		if beta = strings.TrimSpace(beta); beta != "" && !slices.Contains(mergedBetas, beta) {
			mergedBetas = append(mergedBetas, beta)
		}
	}
	return strings.Join(mergedBetas, ",")
}

// String returns the line that OpenClaw logs for a server-side clearing.
func (c ServerCleared) String() string {
	return fmt.Sprintf("[anthropic] server-side context edit: cleared %d tool results (%d input tokens)", c.ToolUses, c.InputTokens)
}
