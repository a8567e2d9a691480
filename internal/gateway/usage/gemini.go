package usage

import (
	"encoding/json/jsontext"
	"io"

	"github.com/tidwall/gjson"

	"github.com/secateur/secateur/internal/wire"
)

// addGeminiUsage parses a response or one stream chunk. Only the final chunks report cached tokens and the total
// output.
func (r *Report) addGeminiUsage(root gjson.Result) {
	r.IsComplete = r.IsComplete || root.Get("candidates.0.finishReason").Str != ""
	counts := root.Get("usageMetadata")
	if promptTokens := sumCounts(counts, "promptTokenCount"); promptTokens > 0 {
		r.Usage = &wire.Usage{
			PromptTokens: promptTokens, CacheReadTokens: min(promptTokens, sumCounts(counts, "cachedContentTokenCount")),
			OutputTokens: sumCounts(counts, "candidatesTokenCount", "thoughtsTokenCount"),
		}
		r.isCacheUnreported = r.Usage.CacheReadTokens == 0
	}
}

// readJSONArray parses a Gemini stream that was requested as a JSON array instead of server-sent events.
func (p *Parser) readJSONArray(body io.Reader) {
	decoder := jsontext.NewDecoder(io.LimitReader(body, maxDocumentBytes), jsontext.AllowInvalidUTF8(true), jsontext.AllowDuplicateNames(true))
	_, err := decoder.ReadToken()
	for err == nil && !p.isFinished {
		var chunk jsontext.Value
		if chunk, err = decoder.ReadValue(); err == nil {
			p.isFinished = p.report.addDocument(chunk)
		}
	}
}
