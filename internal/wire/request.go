// Package wire defines the protocol between gateways and workers: the message types (Request, Answer, Outcome, Event,
// Error), their JSON and msgpack Encoding, the history Digest, the byte splice Edit and the workers' MemberList. Its
// only project import is codec, so that a gateway links neither the server nor the pipeline.
package wire

// Format identifies the schema of a history's messages.
type Format string

// The formats that the pool supports.
const (
	FormatOpenClaw        Format = "openclaw"
	FormatAnthropic       Format = "anthropic"
	FormatOpenAIChat      Format = "openai-chat"
	FormatOpenAIResponses Format = "openai-responses"
	FormatGemini          Format = "gemini"
	FormatBedrockConverse Format = "bedrock-converse"
)

// Request is the body of session.<id>.pre-request.
type Request struct {
	ID            string     `json:"id,omitempty"`
	TimestampMs   int64      `json:"at,omitempty"`
	Format        Format     `json:"format,omitempty"`
	Messages      Messages   `json:"messages"`
	Route         *Route     `json:"route,omitempty"`
	ContextWindow *int64     `json:"contextWindow,omitempty"`
	DropThinking  bool       `json:"dropThinking,omitempty"`
	Config        *Config    `json:"config,omitempty"`
	Heartbeat     *Heartbeat `json:"heartbeat,omitempty"`
	IsPeek        bool       `json:"peek,omitempty"`
	IncludeView   bool       `json:"view,omitempty"`

	// Tenant is the owner of the session, for settings and the ledger.
	Tenant string `json:"tenant,omitempty"`
	// ModelTable contains the rows of the gateway's model table that apply to Route.Model.
	ModelTable      map[string]ModelPatch `json:"modelTable,omitempty"`
	GatewayDefaults *GatewayDefaults      `json:"presumed,omitempty"`
	// CacheTTL is the cache TTL that the model request specifies.
	CacheTTL Duration `json:"cacheTtl,omitempty"`
	// Tools lists the names of the tools that the model request declares.
	Tools []string `json:"tools,omitempty"`
	// RecallSecret lets a recall with the same secret search this conversation. Only its hash is stored.
	RecallSecret string `json:"recallSecret,omitempty"`
	// CallerEdits is set if the model request already has a context_management field.
	CallerEdits *CallerEdits `json:"callerEdits,omitempty"`

	Base *Base `json:"base,omitempty"`
	// HasMore is true for a page of a history that continues in the next request.
	HasMore bool `json:"more,omitempty"`
	// Fragment is a byte range of the single message that follows Base.
	Fragment *Fragment `json:"fragment,omitempty"`

	// Epoch and Revision are the latest that the caller has observed for the session.
	Epoch    int64   `json:"epoch,omitempty"`
	Revision *uint64 `json:"revision,omitempty"`
	// Version is the version of the edits that the caller last sent to the model.
	Version *uint64 `json:"version,omitempty"`
	// IsIncremental is true if the caller still has every edit of Version.
	IsIncremental bool `json:"incremental,omitempty"`
	// EditsChecksum echoes the Answer.EditsChecksum of Version, because a version number can recur after data loss.
	EditsChecksum *uint32 `json:"editsSum,omitempty"`
	// EditsFrom omits the edits of messages before this index, to continue a paginated answer.
	EditsFrom int `json:"editsFrom,omitempty"`
	// Outcome is an earlier outcome that was not acknowledged.
	Outcome *Outcome `json:"outcome,omitempty"`
	// Branch is ignored unless Format ends in BranchOptInSuffix.
	Branch *BranchRequest `json:"branch,omitempty"`
}

// Messages is a list of JSON texts, each preserved byte for byte.
type Messages [][]byte

// Base identifies a prefix of a history by its message count and digest.
type Base struct {
	Count  int    `json:"count"`
	Digest string `json:"digest"`
}

// Fragment is a byte range of a message that is too large for one request.
type Fragment struct {
	Digest string `json:"digest"` // of the whole message
	Size   int    `json:"size"`   // of the whole message
	Offset int    `json:"offset"`
	Data   []byte `json:"data"`
}

// Route describes the destination of a model request.
type Route struct {
	Provider string `json:"provider,omitempty"`
	API      string `json:"api,omitempty"`
	Model    string `json:"model,omitempty"`
	BaseURL  string `json:"baseUrl,omitempty"`
	// Auth is the kind of credential: "api-key", "oauth" or "none".
	Auth string `json:"auth,omitempty"`
	// SupportsPromptCacheKey overrides what BaseURL implies for provider "openai".
	SupportsPromptCacheKey *bool `json:"supportsPromptCacheKey,omitempty"`
}

// CallerEdits describes a context_management that the caller supplied.
type CallerEdits struct {
	// Types lists the type of each edit in context_management.edits, in order.
	Types []string `json:"types,omitempty"`
}

// Outcome is the body of session.<id>.outcome.
type Outcome struct {
	ID            string         `json:"id,omitempty"`
	Success       *bool          `json:"success"`
	StartedAtMs   int64          `json:"startedAt,omitempty"`
	Epoch         int64          `json:"epoch,omitempty"`
	Revision      uint64         `json:"revision,omitempty"`
	Version       *uint64        `json:"version,omitempty"`
	Usage         *Usage         `json:"usage,omitempty"`
	ServerCleared *ServerCleared `json:"serverCleared,omitempty"`
	// Branch is set if Request.Format ended in BranchOptInSuffix.
	Branch *BranchOutcome `json:"branch,omitempty"`
}

// Usage contains the token counts that a provider reports for one request.
type Usage struct {
	// PromptTokens counts the entire prompt, including cache reads and writes.
	PromptTokens     int64 `json:"promptTokens"`
	CacheReadTokens  int64 `json:"cacheReadTokens,omitempty"`
	CacheWriteTokens int64 `json:"cacheWriteTokens,omitempty"`
	// LongWriteTokens is the part of CacheWriteTokens that has the long TTL, or nil if the provider does not report it.
	LongWriteTokens *int64 `json:"longWriteTokens,omitempty"`
	OutputTokens    int64  `json:"outputTokens,omitempty"`
}

// ServerCleared contains the counts that a provider reports for server-side clearing.
type ServerCleared struct {
	ToolUses    int64 `json:"toolUses"`
	InputTokens int64 `json:"inputTokens"`
}
