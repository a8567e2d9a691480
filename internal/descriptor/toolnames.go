package descriptor

// ProtectedResult replaces Slot.Tool when the result's content protects it from pruning. No provider accepts the value
// as a tool name.
const ProtectedResult = "(spared)"

// RecallTool is the qualified name of the recall tool in Claude Code and Codex.
const RecallTool = "mcp__secateur__recall"

// DispatchTool is the tool through which OpenClaw calls the tools that its Tool Search hides, such as those of MCP servers.
const DispatchTool = "tool_call"
