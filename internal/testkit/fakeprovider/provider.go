// Package fakeprovider is a strict test double for Anthropic Messages, OpenAI Chat Completions, OpenAI Responses,
// Gemini, and Claude on Vertex and Bedrock. A Provider validates each Request, simulates the prompt cache, renders a
// scripted Reply and records an Exchange. The package shares no code with the product, so that it is an independent
// test oracle. Its rules come from the providers' documentation and were not compared with a live API.
//
// Tokens are counted per block: the characters of text divided by 2.9 and rounded up, plus ImageTokens for each image.
// Tool definitions and tool inputs count as compact JSON. Roles, types, ids, signatures and cache breakpoints are not
// counted.
//
// One Provider simulates one workspace: credentials are recorded but do not partition the cache, and their issuer is
// checked only if Provider.Vendor is set.
package fakeprovider

import (
	"cmp"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"time"
)

// API identifies an endpoint by its path. An unknown path returns status 404.
type API string

// The supported endpoints.
const (
	Messages    API = "/v1/messages"
	CountTokens API = "/v1/messages/count_tokens"
	Chat        API = "/v1/chat/completions"
	Responses   API = "/v1/responses"
	Compact     API = "/v1/responses/compact"
)

// Request is a received HTTP request and the fields parsed from it.
type Request struct {
	Method          string
	Path            string
	Query           string
	Host, RawPath   string
	Route           Route // empty for Anthropic's and OpenAI's own APIs
	Header          http.Header
	ContentLength   int64  // -1 for a chunked body
	RawBody         []byte // the body as received
	Body            []byte // RawBody decoded according to Content-Encoding
	API             API    // empty for an unknown path
	Model           string
	IsStreaming     bool
	HasTools        bool // tools are defined in tools or in an additional_tools item
	TurnResultCount int  // tool results since the last user turn
}

// Call is a tool call in a Reply.
type Call struct {
	ID    string // generated if empty
	Name  string
	Input string // a JSON object; {} if empty

	Namespace string // Responses only
	IsCustom  bool   // Responses only: calls a custom tool, whose Input is arbitrary text
}

// Reply is a scripted response. If Text and Calls are both empty, Text defaults to "Done.".
type Reply struct {
	Thinking string // signed on Messages and for Claude on Chat, a reasoning item on Responses
	Text     string // the summary, in response to a compaction request
	Calls    []Call

	// ServerStepCount is the number of additional sampling iterations after server tool calls, on Messages only. The
	// response then reports usage summed over all iterations.
	ServerStepCount int

	Status         int         // 400 or above produces an error response with Text as its message
	Header         http.Header // added to the response
	DropConnection bool        // abort the connection after half of the chunks

	FirstChunkGate <-chan struct{} // delays the whole response until closed
	LastChunkGate  <-chan struct{} // delays the last event, or the second half of a JSON body, until closed
}

// Usage holds token counts in the same form for every API. The prompt size is the sum of UncachedTokens,
// CacheReadTokens, ShortWriteTokens and LongWriteTokens.
type Usage struct {
	UncachedTokens   int `json:"plain"`
	CacheReadTokens  int `json:"read"`
	ShortWriteTokens int `json:"writeShort"` // TTL of 5 minutes (Anthropic) or 30 minutes (OpenAI)
	LongWriteTokens  int `json:"writeLong"`  // TTL of 1 hour (Anthropic) or 12 hours (OpenAI)
	OutputTokens     int `json:"output"`
}

// CacheWriteTokens returns the tokens that were billed as cache writes.
func (u Usage) CacheWriteTokens() int { return u.ShortWriteTokens + u.LongWriteTokens }

// PromptTokens returns the token count of the whole prompt.
func (u Usage) PromptTokens() int { return u.UncachedTokens + u.CacheReadTokens + u.CacheWriteTokens() }

// Exchange records one request and its response. Status is 0 if the response never started, and Usage and Cost are zero
// for an error response.
type Exchange struct {
	Request
	Time                 time.Time
	Status               int
	Rejection            string  // the validation error message; empty for a scripted error
	Response             []byte  // the complete uncompressed body, even if only part was sent
	Usage                Usage   // usage of the first iteration, regardless of Reply.ServerStepCount
	Cost                 float64 // input cost, in units of uncached input tokens
	ClearedResultCount   int     // tool results removed by context management
	DroppedThinkingCount int     // thinking blocks removed by drop_block
	ClientDisconnected   bool    // the client disconnected before the response ended
}

// Provider is an http.Handler. Its zero value is ready to use. The fields are
// optional and must be set before it serves. The functions may be called concurrently.
type Provider struct {
	Now           func() time.Time    // the cache's clock; time.Now by default
	Script        func(Request) Reply // called for each valid request except token counts
	OnExchangeEnd func(Exchange)      // called when an exchange ends

	BindsThinking func(model string) bool // selects the models with prefix-bound thinking; the documented models by default
	ContextWindow int                     // maximum prompt size in tokens; unlimited if 0
	Vendor        Vendor                  // the simulated host; by default a gateway that accepts every path and key

	Faults           Faults
	DisableRecording bool // stores no exchanges, to bound memory in long runs

	cache promptCache

	mu           sync.Mutex
	requestCount int
	exchanges    []Exchange
	doneChannels []chan struct{}
}

// Exchanges returns the recorded exchanges in arrival order. Every field except ClientDisconnected is recorded before
// the first byte of the response is sent.
func (p *Provider) Exchanges() []Exchange {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.exchanges)
}

// Wait blocks until all requests received so far have ended, and returns their exchanges.
func (p *Provider) Wait() []Exchange {
	p.mu.Lock()
	doneChannels := p.doneChannels
	p.mu.Unlock()
	for _, doneChannel := range doneChannels {
		<-doneChannel
	}
	return p.Exchanges()[:len(doneChannels)]
}

// ServeHTTP validates one request, sends the scripted response and records the exchange.
func (p *Provider) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	exchange := Exchange{Time: p.now()}
	var parsedPrompt *prompt
	var rejection *requestError
	if exchange.Request, rejection = readRequest(r); rejection == nil {
		parsedPrompt, rejection = p.validateRequest(&exchange.Request)
	}
	rejection = cmp.Or(p.Vendor.checkHost(exchange.Request), rejection)
	sequence, doneChannel := p.beginExchange(exchange)
	defer func() {
		p.recordExchange(sequence, exchange)
		if p.OnExchangeEnd != nil {
			p.OnExchangeEnd(exchange)
		}
		close(doneChannel)
	}()

	var reply Reply
	var charge inputCharge
	var errorCode string
	switch {
	case rejection != nil:
		exchange.Rejection, errorCode = rejection.message, rejection.code
		reply = Reply{Status: rejection.status, Text: rejection.message}
	case exchange.API != CountTokens:
		charge = p.cache.computeCharge(parsedPrompt, exchange.Time)
		if p.Script != nil {
			reply = p.Script(exchange.Request)
		}
	}
	if !waitForGate(r.Context(), reply.FirstChunkGate) {
		exchange.ClientDisconnected = true
		return
	}

	var response chunkedResponse
	switch {
	case reply.Status >= http.StatusBadRequest:
		response = buildErrorResponse(exchange.Request, reply, errorCode)
	case exchange.API == CountTokens && exchange.Route.isGemini():
		response = newJSONResponse(http.StatusOK, `{"totalTokens":`+strconv.Itoa(parsedPrompt.countTokens())+"}")
	case exchange.API == CountTokens:
		response = newJSONResponse(http.StatusOK, formatTokenCount(parsedPrompt))
	default:
		// Cache entries become readable only when the response starts.
		p.cache.store(charge.entries, exchange.Time)
		modelCompletion := newCompletion(sequence, exchange, parsedPrompt, reply, charge.usage)
		response = modelCompletion.render()
		exchange.Usage, exchange.Cost = modelCompletion.usage, charge.cost+modelCompletion.computeServerStepsCost()
		exchange.ClearedResultCount, exchange.DroppedThinkingCount = parsedPrompt.clearedUseCount, len(parsedPrompt.droppedPaths)
	}
	exchange.Status, exchange.Response = response.status, slices.Concat(response.chunks...)
	p.recordExchange(sequence, exchange)

	exchange.ClientDisconnected = response.send(w, r, reply) != nil
	if reply.DropConnection {
		panic(http.ErrAbortHandler)
	}
}

func (p *Provider) validateRequest(request *Request) (*prompt, *requestError) {
	if request.Route != "" {
		return p.validateCloudRequest(request)
	}
	bindsThinking := p.BindsThinking
	if bindsThinking == nil {
		bindsThinking = hasDocumentedBinding
	}
	parsedPrompt, rejection := parseRequest(request, bindsThinking, p.Faults)
	if rejection != nil {
		return nil, rejection
	}
	parsedPrompt.removeAddedBreakpoints()
	return parsedPrompt, parsedPrompt.checkContextWindow(p.ContextWindow)
}

func (p *Provider) now() time.Time {
	if p.Now == nil {
		return time.Now()
	}
	return p.Now()
}

func (p *Provider) beginExchange(exchange Exchange) (sequence int, doneChannel chan struct{}) {
	p.mu.Lock()
	defer p.mu.Unlock()
	doneChannel = make(chan struct{})
	if p.requestCount++; !p.DisableRecording {
		p.exchanges = append(p.exchanges, exchange)
		p.doneChannels = append(p.doneChannels, doneChannel)
	}
	return p.requestCount - 1, doneChannel
}

func (p *Provider) recordExchange(sequence int, exchange Exchange) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.DisableRecording {
		p.exchanges[sequence] = exchange
	}
}
