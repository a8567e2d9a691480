package settings

import "testing"

func TestIsRecall_MatchesEachAgentPrefix(t *testing.T) {
	for name, expected := range map[string]bool{
		"mcp__secateur__recall": true, // Claude Code and Codex
		"secateur_recall":       true, // opencode
		"mcp_secateur_recall":   true, // Gemini CLI
		"secateur__recall":      true, // OpenClaw
		"recall":                false,
		"memory__recall":        false,
		"not_secateur__recall":  false,
	} {
		if actual := IsRecall(name); actual != expected {
			t.Errorf("IsRecall(%q) is %t, expected %t", name, actual, expected)
		}
	}
}
