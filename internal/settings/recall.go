package settings

import (
	"slices"
	"strings"

	"github.com/secateur/secateur/internal/descriptor"
)

// IsRecall reports whether tool or any of otherNames is Secateur's recall tool. Each agent prefixes the tool name with
// the MCP server name in a different syntax. An unprefixed "recall" belongs to another server.
func IsRecall(tool string, otherNames ...string) bool {
	return isRecallName(tool) || slices.ContainsFunc(otherNames, isRecallName)
}

func isRecallName(name string) bool {
	switch strings.TrimPrefix(name, "mcp_") {
	case "secateur_recall", "secateur__recall":
		return true
	}
	return name == descriptor.RecallTool
}
