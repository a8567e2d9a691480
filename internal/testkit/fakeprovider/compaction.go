package fakeprovider

import (
	"fmt"
	"net/http"

	"github.com/tidwall/gjson"
)

// findLastCompaction returns the position of the last compaction block, where the model's history starts. A block
// without content is a failed compaction and is ignored.
func findLastCompaction(messages gjson.Result) (messageIndex, blockIndex int) {
	for i, message := range messages.Array() {
		for j, part := range listContentParts(message.Get("content")) {
			if part.Get("type").Str == "compaction" && part.Get("content").Str != "" {
				messageIndex, blockIndex = i, j
			}
		}
	}
	return messageIndex, blockIndex
}

func (p *prompt) isCompactionRequest() bool { return p.body.Get("compaction").Type != gjson.Null }

func buildCompactionBlock(summary string) contentBlock {
	const blockFormat = `{"type":%q,"content":%s}`
	return contentBlock{
		fmt.Sprintf(blockFormat, "compaction", quoteJSON(summary)), fmt.Sprintf(blockFormat, "compaction", "null"),
		[]string{fmt.Sprintf(blockFormat, "compaction_delta", quoteJSON(summary))},
	}
}

// renderCompact renders the response of OpenAI's compact endpoint: the user messages, and one compaction item that
// replaces all other input.
func (c completion) renderCompact() chunkedResponse {
	var outputItems []string
	for _, block := range c.prompt.blocks {
		if block.role == "user" {
			outputItems = append(outputItems, block.value.Raw)
		}
	}
	outputItems = append(outputItems, fmt.Sprintf(`{"type":"compaction","id":"cmp_%s","encrypted_content":%q}`, c.id, computeDigest(c.Text)))
	return newJSONResponse(http.StatusOK, fmt.Sprintf(`{"id":"resp_%s","object":"response.compaction","created_at":%d,"output":%s,"usage":%s}`,
		c.id, c.createdUnix, formatArray(outputItems), c.formatOpenAIUsage("input", "output")))
}
