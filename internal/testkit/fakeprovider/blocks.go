package fakeprovider

// A Block is one unit of a prompt. The cache and thinking signatures treat blocks with equal digests as identical,
// regardless of JSON formatting and cache breakpoints.
type Block struct{ Path, Digest string }

// ParseBlocks returns the prompt of a valid request body as sent, before the server drops thinking or clears tool
// results.
func ParseBlocks(api API, body []byte) []Block {
	// Without beta headers the server edits nothing. A rejection for a missing beta is ignored, because it occurs only
	// after the history has been parsed.
	parsedPrompt, _ := parseRequest(&Request{API: api, Body: body}, func(string) bool { return false }, Faults{})
	return parsedPrompt.exportBlocks()
}

func (p *prompt) exportBlocks() []Block {
	if p == nil {
		return nil
	}
	blocks := make([]Block, len(p.blocks))
	for i, block := range p.blocks {
		blocks[i] = Block{block.path, block.digest}
	}
	return blocks
}
