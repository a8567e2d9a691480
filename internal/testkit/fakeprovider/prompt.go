package fakeprovider

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json/jsontext"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/tidwall/gjson"
)

// ImageTokens is the token count of an image of any size.
const ImageTokens = 1600

// CountTextTokens returns the token count of one text block.
func CountTextTokens(text string) int { return convertCharsToTokens(utf8.RuneCountInString(text)) }

// convertCharsToTokens divides charCount by 2.9 and rounds up.
func convertCharsToTokens(charCount int) int { return (charCount*10 + 28) / 29 }

// A prompt is a parsed request: the sequence of blocks that the model receives.
type prompt struct {
	api    API
	body   gjson.Result
	blocks []promptBlock
	faults Faults

	modelName       string // cached by the model method
	hasTools        bool
	turnResultCount int

	bindsThinking  bool           // thinking signatures are bound to their prefix
	signer         thinkingSigner // signer state at the end of the prompt
	hasBindingBeta bool           // the response reports dropped thinking
	droppedPaths   []string       // paths of the removed thinking blocks

	hasContextManagement bool
	clearedUseCount      int
	clearedTokens        int
}

// A promptBlock is the unit of caching: a tool definition, an Anthropic content block, or an OpenAI message or item.
type promptBlock struct {
	path        string
	role        string // "tools" for a tool definition
	kind        string
	value       gjson.Result
	digest      string // hash of the role and the canonical value
	tokens      int
	breakpoints []gjson.Result // cache breakpoints, nested ones first
	toolName    string         // for a tool_result, the name of the called tool
}

func parseRequest(request *Request, bindsThinking func(model string) bool, faults Faults) (*prompt, *requestError) {
	// IsValid also rejects invalid UTF-8, unpaired surrogates and duplicate keys, which are typical results of an
	// incorrect edit.
	if !jsontext.Value(request.Body).IsValid() {
		return nil, newBadRequestError("the request body is not valid JSON")
	}
	// The capacity of 32 blocks is only a preallocation.
	parsedPrompt := &prompt{api: request.API, faults: faults, blocks: make([]promptBlock, 0, 32), body: gjson.ParseBytes(request.Body)}
	request.Model, request.IsStreaming = parsedPrompt.model(), parsedPrompt.body.Get("stream").Bool()
	if request.Model == "" {
		return nil, newBadRequestError("model: field required")
	}
	parsedPrompt.bindsThinking = bindsThinking(request.Model)
	rejection := parsedPrompt.addTools("tools", parsedPrompt.body.Get("tools"))
	if rejection != nil {
		return nil, rejection
	}
	betas := splitHeaderValues(request.Header, "Anthropic-Beta")
	switch request.API {
	case Chat:
		rejection = cmp.Or(parsedPrompt.parseChat(), parsedPrompt.checkThinking(betas))
	case Responses, Compact:
		parsedPrompt.api = Responses // Responses and Compact share one cache.
		rejection = parsedPrompt.parseResponses()
	default:
		rejection = parsedPrompt.parseAnthropic(betas)
	}
	request.HasTools, request.TurnResultCount = parsedPrompt.hasTools, parsedPrompt.turnResultCount
	return parsedPrompt, rejection
}

func (p *prompt) model() string {
	if p.modelName == "" {
		p.modelName = p.body.Get("model").Str
	}
	return p.modelName
}

func (p *prompt) countTokens() int {
	totalTokens := 0
	for _, block := range p.blocks {
		totalTokens += block.tokens
	}
	return totalTokens
}

func (p *prompt) addTools(path string, tools gjson.Result) *requestError {
	for i, tool := range tools.Array() {
		p.hasTools = true
		block := p.appendBlock(fmt.Sprintf("%s.%d", path, i), "tools", tool)
		if block.kind == "namespace" && (tool.Get("name").Str == "" || !tool.Get("tools").IsArray()) {
			return newBadRequestError("%s: a namespace needs a name and tools", block.path)
		}
	}
	return nil
}

func (p *prompt) appendBlock(path, role string, value gjson.Result) *promptBlock {
	summary := summarizeBlock(role, value)
	block := promptBlock{path: path, role: role, kind: summary.kind, value: value, digest: summary.digest, tokens: p.faults.scaleTokens(summary.tokens)}
	if summary.mayHaveBreakpoints {
		for _, candidate := range slices.Concat(value.Get("content").Array(), value.Get("output").Array(), []gjson.Result{value}) {
			if breakpoint := candidate.Get(p.selectBreakpointKey()); candidate.IsObject() && breakpoint.IsObject() {
				block.breakpoints = append(block.breakpoints, breakpoint)
			}
		}
	}
	p.blocks = append(p.blocks, block)
	return &p.blocks[len(p.blocks)-1]
}

func (p *prompt) selectBreakpointKey() string {
	if p.api == Chat || p.api == Responses {
		return "prompt_cache_breakpoint"
	}
	return "cache_control"
}

// startUserTurn resets turnResultCount, unless content is only the internal context message that OpenClaw appends to
// every request.
func (p *prompt) startUserTurn(content gjson.Result) {
	for _, part := range listContentParts(content) {
		if !strings.HasPrefix(part.Get("text").Str, "<<<BEGIN_OPENCLAW_INTERNAL_CONTEXT>>>") {
			p.turnResultCount = 0
		}
	}
}

// listContentParts returns content as a list of parts. A string becomes one text block.
func listContentParts(content gjson.Result) []gjson.Result {
	if content.Type == gjson.String {
		return []gjson.Result{buildTextBlock(content)}
	}
	return content.Array()
}

func buildTextBlock(text gjson.Result) gjson.Result {
	return gjson.Parse(`{"type":"text","text":` + text.Raw + `}`)
}

func isEmptyText(part gjson.Result) bool {
	partType := part.Get("type").Str
	return (partType == "text" || partType == "input_text") && part.Get("text").Str == ""
}

// canonicalizeJSON serializes value independently of whitespace, escapes and key order. If isBlock is true, meaning
// that value is a block and not caller-defined data such as a tool input, it also omits cache breakpoints and converts
// string content to a text block.
func canonicalizeJSON(value gjson.Result, isBlock bool) string {
	var members []string
	switch {
	case value.IsObject():
		for key, member := range value.Map() {
			if isBlock && (key == "cache_control" || key == "prompt_cache_breakpoint") {
				continue
			}
			isContent := isBlock && (key == "content" || key == "output")
			if isBlock && key == "type" && member.Str == "input_text" {
				member = gjson.Parse(`"text"`)
			}
			if isContent && member.Type == gjson.String {
				member = gjson.Parse("[" + buildTextBlock(member).Raw + "]")
			}
			members = append(members, strconv.Quote(key)+":"+canonicalizeJSON(member, isContent))
		}
		slices.Sort(members)
		return "{" + strings.Join(members, ",") + "}"
	case value.IsArray():
		for _, element := range value.Array() {
			members = append(members, canonicalizeJSON(element, isBlock))
		}
		return "[" + strings.Join(members, ",") + "]"
	case value.Type == gjson.String:
		return strconv.Quote(value.Str)
	}
	return value.Raw
}

// measureContent counts the billable characters and images in value. Roles, types, ids, signatures and breakpoints are
// not billable.
func measureContent(value gjson.Result) (charCount, imageCount int) {
	if !value.IsObject() && !value.IsArray() {
		return utf8.RuneCountInString(value.Str), 0
	}
	if slices.Contains([]string{"image", "image_url", "input_image"}, value.Get("type").Str) {
		return 0, 1
	}
	value.ForEach(func(key, member gjson.Result) bool {
		switch key.Str {
		case "type", "role", "status", "id", "call_id", "tool_use_id", "tool_call_id",
			"signature", "encrypted_content", "cache_control", "prompt_cache_breakpoint":
		case "input":
			charCount += utf8.RuneCountInString(canonicalizeJSON(member, false))
		default:
			memberChars, memberImageCount := measureContent(member)
			charCount, imageCount = charCount+memberChars, imageCount+memberImageCount
		}
		return true
	})
	return charCount, imageCount
}

// computeDigest returns the first 12 bytes of the SHA-256 hash of the length-prefixed fields, in hexadecimal.
func computeDigest(fields ...string) string {
	hashInput := make([]byte, 0, 256)
	for _, field := range fields {
		hashInput = append(append(strconv.AppendInt(hashInput, int64(len(field)), 10), ':'), field...)
	}
	sum := sha256.Sum256(hashInput)
	return hex.EncodeToString(sum[:12])
}

// A pendingCallList holds the tool calls that have no result yet. It allows duplicate ids, because real clients send
// them.
type pendingCallList []pendingCall

type pendingCall struct {
	id    string
	value gjson.Result
}

func (calls *pendingCallList) remove(id string) (call gjson.Result, found bool) {
	i := slices.IndexFunc(*calls, func(call pendingCall) bool { return call.id == id })
	if i < 0 {
		return gjson.Result{}, false
	}
	call = (*calls)[i].value
	*calls = slices.Delete(*calls, i, i+1)
	return call, true
}
