package provider

import (
	"encoding/json/jsontext"
	"regexp"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"
)

// A Rejection is the cause parsed from the body of a 400, 413 or 422 response. It is zero for a cause unrelated to
// pruning.
type Rejection struct {
	// IsBoundThinking is set if a thinking block no longer matches the history that precedes it.
	IsBoundThinking bool
	// IsTooLong is set if the prompt exceeds the context window.
	IsTooLong bool
	// PromptTokens and LimitTokens are 0 if the error text omits them. LimitTokens is the maximum prompt size: the
	// context window minus any output tokens that the provider counts against it.
	PromptTokens, LimitTokens int64
}

const (
	boundThinkingText = "bound to a different conversation"
	// maxRejectionBytes and maxRejectionDepth bound the work on an error body that quotes its request or is deeply
	// nested.
	maxRejectionBytes = 64 << 10
	maxRejectionDepth = 12
)

// tooLongPatterns apply to every provider, because gateways relay one provider's errors through another's API. Patterns
// that capture prompt and output tokens separately precede those that capture their sum.
var tooLongPatterns = compilePatterns(
	// Anthropic
	`prompt (?:is )?too long(?:: PROMPT tokens > LIMIT maximum)?`,
	`input length and .?max_tokens.? exceed context limit(?:: PROMPT \+ OUTPUT > LIMIT)?`,
	// vLLM, and OpenAI's older models
	`maximum context length is LIMIT tokens.*\(PROMPT in (?:the messages|your prompt)[,;] OUTPUT (?:in|for) the completion`,
	`maximum context length is LIMIT tokens.*requested OUTPUT output tokens.*contains (?:at least )?PROMPT input tokens`,
	`maximum context length is LIMIT tokens and your request has PROMPT input tokens \(OUTPUT >`,
	// OpenRouter and OpenAI
	`maximum context length is LIMIT tokens.*requested (?:about )?SUM tokens(?:.*? OUTPUT in the (?:output|completion))?`,
	`maximum context length is LIMIT tokens(?:.*(?:resulted in|request has) PROMPT)?`,
	`input tokens exceed the configured limit of LIMIT tokens(?:.*resulted in PROMPT)?`,
	`context_length_exceeded|exceeds the context window`,
	// llama.cpp, LM Studio and SGLang
	`(?:\(PROMPT tokens\) )?exceeds the available context size(?: \(LIMIT tokens)?`,
	`initial prompt is greater than the context length`,
	`\(PROMPT tokens\) (?:is longer than the model's context|exceeds the maximum allowed) length \(LIMIT tokens`,
	`(?:\(PROMPT\) )?exceeds (?:the )?model's maximum context length(?: (?:of |\()LIMIT)?`,
	// Bedrock, Gemini, xAI, Mistral, Copilot, Kimi, MiniMax and Groq
	`input is too long for requested model`,
	`input token count (?:\(PROMPT\) )?exceeds the maximum number of tokens allowed(?: \(?LIMIT)?`,
	`maximum prompt length is LIMIT but the request contains PROMPT`,
	`prompt contains PROMPT tokens.*too large for model with LIMIT maximum context length`,
	`prompt token count of PROMPT exceeds the limit of LIMIT`,
	`exceeded model token limit: LIMIT(?: \(requested: PROMPT)?`,
	`context window exceeds limit|reduce the length of the messages`,
)

// compilePatterns compiles case-insensitive patterns in which PROMPT, OUTPUT, SUM and LIMIT each become a named group
// that captures a number.
func compilePatterns(patterns ...string) []*regexp.Regexp {
	placeholder := regexp.MustCompile(`PROMPT|OUTPUT|SUM|LIMIT`)
	compiledPatterns := make([]*regexp.Regexp, len(patterns))
	for i, pattern := range patterns {
		compiledPatterns[i] = regexp.MustCompile(`(?i)` + placeholder.ReplaceAllString(pattern, `(?P<$0>\d{1,12})`))
	}
	return compiledPatterns
}

// ParseRejection classifies an error body, which must be decompressed and need not be JSON.
func ParseRejection(body []byte) Rejection {
	var errorText strings.Builder
	collectErrorText(&errorText, gjson.Result{Type: gjson.String, Str: string(body)}, maxRejectionDepth)
	text := errorText.String()
	if strings.Contains(text, boundThinkingText) {
		return Rejection{IsBoundThinking: true}
	}
	for _, pattern := range tooLongPatterns {
		match := pattern.FindStringSubmatch(text)
		if match == nil {
			continue
		}
		parseGroup := func(name string) (tokenCount int64) {
			if i := pattern.SubexpIndex(name); i >= 0 {
				tokenCount, _ = strconv.ParseInt(match[i], 10, 64) // An unmatched group yields 0.
			}
			return tokenCount
		}
		outputTokens := parseGroup("OUTPUT")
		return Rejection{IsTooLong: true, PromptTokens: max(parseGroup("PROMPT"), parseGroup("SUM")-outputTokens), LimitTokens: max(0, parseGroup("LIMIT")-outputTokens)}
	}
	return Rejection{}
}

// errorKeys are the members that hold error text. They exclude the members in which a validator quotes the request,
// whose content could match a pattern.
var errorKeys = []string{"error", "message", "Message", "msg", "detail", "code", "metadata", "raw"}

// collectErrorText writes the strings under errorKeys to builder, one per line. It also descends into strings that hold
// JSON, because gateways nest an upstream error in a string of their own error.
func collectErrorText(builder *strings.Builder, value gjson.Result, remainingDepth int) {
	switch {
	case remainingDepth == 0, builder.Len() >= maxRejectionBytes:
	case value.IsObject():
		for _, key := range errorKeys {
			collectErrorText(builder, value.Get(key), remainingDepth-1)
		}
	case value.IsArray():
		for _, element := range value.Array() {
			collectErrorText(builder, element, remainingDepth-1)
		}
	case value.Type != gjson.String:
	case jsontext.Value(value.Str).IsValid(jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true)):
		collectErrorText(builder, gjson.Parse(value.Str), remainingDepth-1)
	default:
		builder.WriteString(value.Str[:min(len(value.Str), maxRejectionBytes)])
		builder.WriteByte('\n')
	}
}
