package simulate

// Point is the chart data of one request.
type Point struct {
	TimestampMs               int64
	IsAfterPause, IsCompacted bool
	// PromptByPolicy is keyed by policy name, which is also the CSS class of the policy's chart line.
	PromptByPolicy map[string]Prompt
}

// Prompt describes the prompt of one request under one policy.
type Prompt struct {
	Tokens int64
	// HasRound reports that a round ran since the previous request.
	HasRound bool
}
