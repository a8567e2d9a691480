package mcpserver

import (
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/wire"
)

func TestBuildContent_DecodesBothBase64Alphabets(t *testing.T) {
	for _, data := range []string{"+/8=", "-_8=", "-_8"} {
		content := buildContent(new(wire.RecallRequest), &wire.RecallReply{Files: []wire.File{{MediaType: "image/png", Data: data}}})
		check.Equal(t, data, content, []mcp.Content{&mcp.ImageContent{MIMEType: "image/png", Data: []byte{0xfb, 0xff}}})
	}
}
