package mcpserver

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/secateur/secateur/internal/wire"
)

const noRetryHint = " Do not ask for it again; repeat the original call if you need it."

// handleRecall runs one call of the recall tool. It returns every error in the tool result, where the model can read
// it.
func handleRecall(ctx context.Context, recall RecallFunc, arguments []byte) *mcp.CallToolResult {
	var params struct {
		ID, Query     string
		Offset, Match int
	}
	if len(arguments) > 0 && json.Unmarshal(arguments, &params) != nil {
		return newErrorResult("id and query must be strings, and offset and match whole numbers.")
	}
	request := wire.RecallRequest{ID: trimID(params.ID), Query: params.Query, Offset: params.Offset, Match: params.Match}
	page, err := recall(ctx, request)
	if rejection, ok := errors.AsType[*wire.Error](err); ok && (rejection.Code == wire.CodeBadRequest || rejection.Code == wire.CodeDamaged) {
		return newErrorResult("Refused: " + rejection.Message + ".")
	}
	switch {
	case err != nil:
		return newErrorResult(fmt.Sprintf("Secateur cannot look for the result just now (%v). Try once more, or repeat the original call.", err))
	case page.Status == wire.RecallFound:
		return &mcp.CallToolResult{Content: buildContent(&request, page)}
	case page.Status == wire.RecallExpired:
		return newErrorResult("That result has expired: its session was idle for too long, or was forgotten." + noRetryHint)
	case page.Status == wire.RecallNeverStored:
		return newErrorResult("That result was never stored: Secateur is set to keep no message bodies." + noRetryHint)
	case request.ID == "":
		return newErrorResult("Unknown: no call in your sessions has that path or command." + noRetryHint)
	}
	return newErrorResult("Unknown id: it must be copied exactly from a placeholder." + noRetryHint)
}

// trimID strips the surrounding recall("…") syntax that a model may copy with an ID.
func trimID(id string) string {
	return strings.Trim(strings.TrimPrefix(strings.TrimSpace(id), "recall("), `"')]`)
}

func newErrorResult(text string) *mcp.CallToolResult {
	return &mcp.CallToolResult{IsError: true, Content: []mcp.Content{&mcp.TextContent{Text: text}}}
}

// base64Normalizer converts URL-safe base64 to the standard alphabet. Google's APIs accept both.
var base64Normalizer = strings.NewReplacer("-", "+", "_", "/")

// buildContent returns the recalled text and files as separate content blocks, followed by any pagination notes.
func buildContent(request *wire.RecallRequest, page *wire.RecallReply) (content []mcp.Content) {
	appendNote := func(format string, args ...any) {
		content = append(content, &mcp.TextContent{Text: fmt.Sprintf(format, args...)})
	}
	if page.Text != "" {
		content = append(content, &mcp.TextContent{Text: page.Text})
	}
	for i, file := range page.Files {
		switch data, err := base64.RawStdEncoding.DecodeString(base64Normalizer.Replace(strings.TrimRight(file.Data, "=\r\n"))); {
		case err != nil:
			appendNote("[File %d of the result is not valid base64.]", i+1)
		case strings.HasPrefix(file.MediaType, "image/"):
			content = append(content, &mcp.ImageContent{MIMEType: file.MediaType, Data: data})
		default:
			content = append(content, &mcp.EmbeddedResource{Resource: &mcp.ResourceContents{
				URI: fmt.Sprint("secateur:file/", i+1), MIMEType: file.MediaType, Blob: data,
			}})
		}
	}
	if len(content) == 0 {
		appendNote("[No text is left: the result has %d characters.]", page.Chars)
	}
	if page.Next != 0 {
		appendNote(`[For the rest, repeat this call with "offset": %d. The result has %d characters.]`, page.Next, page.Chars)
	}
	if len(page.Matches) > 1 && request.Offset == 0 {
		var matchList strings.Builder
		for i, match := range page.Matches {
			fmt.Fprintf(&matchList, "\n%d. %s", i+1, match)
		}
		appendNote(`[This was match %d. For another, repeat this call with its number as "match":%s]`, max(request.Match, 1), &matchList)
	}
	return content
}
