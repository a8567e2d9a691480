// Package mcpserver serves the recall tool over MCP. ServeStdio and HTTPHandler are the transports, and both delegate
// to a RecallFunc.
package mcpserver

import (
	"context"
	"encoding/json"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/secateur/secateur/internal/wire"
)

// These texts are part of the prompt. A change invalidates the prompt cache of every resumed session, and on some
// models its thinking blocks.
const (
	serverInstructions = "Old tool results may have been removed from this conversation to save tokens. If you need one again, the recall tool returns it as it was."
	toolDescription    = `Returns a tool result that was removed or cleared from this conversation, exactly as it was. ` +
		`If its placeholder ends in recall("ID"), pass that id. Otherwise pass the path or command of its call as query. ` +
		`It shows the past: for a file's current state, read the file.`
	inputSchema = `{"type":"object","properties":{` +
		`"id":{"type":"string","description":"The ID in the placeholder"},` +
		`"query":{"type":"string","description":"The call's path or command, or a part of it"},` +
		`"offset":{"type":"integer","description":"Where to continue a long result, in characters"},` +
		`"match":{"type":"integer","description":"Which of a query's matches to return; 1 by default"}}}`
)

// RecallFunc sends a recall request to the pool. With ServeStdio it must add the caller's secret and tenant.
type RecallFunc func(context.Context, wire.RecallRequest) (*wire.RecallReply, error)

// ServeStdio serves one agent until standard input is closed or ctx is done.
func ServeStdio(ctx context.Context, version string, recall RecallFunc) error {
	return newServer(version, recall).Run(ctx, &mcp.StdioTransport{})
}

func newServer(version string, recall RecallFunc) *mcp.Server {
	server := mcp.NewServer(&mcp.Implementation{Name: "secateur", Version: version}, &mcp.ServerOptions{
		Instructions: serverInstructions, Capabilities: &mcp.ServerCapabilities{Tools: &mcp.ToolCapabilities{}},
	})
	server.AddTool(&mcp.Tool{
		Name: "recall", Description: toolDescription, InputSchema: json.RawMessage(inputSchema),
		Annotations: &mcp.ToolAnnotations{ReadOnlyHint: true, IdempotentHint: true, DestructiveHint: new(false), OpenWorldHint: new(false)},
		// Without alwaysLoad, Claude Code defers the tool and changes the request's `tools` when it loads the tool.
		Meta: mcp.Meta{"anthropic/alwaysLoad": true, "anthropic/maxResultSizeChars": 50_000},
	}, func(ctx context.Context, request *mcp.CallToolRequest) (*mcp.CallToolResult, error) {
		return handleRecall(ctx, recall, request.Params.Arguments), nil
	})
	return server
}
