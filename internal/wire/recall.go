package wire

// MaxQueryBytes bounds a recall's query. A command with a here-document can be long.
const MaxQueryBytes = 16 << 10

// RecallRequest is the body of a request on secateur.recall. It has either an ID or a Query.
type RecallRequest struct {
	// ID is the handle in a stub.
	ID string `json:"id,omitempty"`
	// Query is all or part of the path or command of the result's tool call.
	Query string `json:"query,omitempty"`
	// Match is the 1-based rank of the result to return among the matches of Query. The default is 1, the best match.
	Match int `json:"match,omitempty"`
	// Offset is the number of characters of the text, or of the File's data, that the caller has already received.
	Offset int `json:"offset,omitempty"`
	// PageBytes, if positive, lowers the size limit of a page's text, for an agent that truncates long tool results.
	PageBytes int `json:"pageBytes,omitempty"`
	// File, if not 0, is the 1-based index of a file; the reply then contains only further data of that file.
	File int `json:"file,omitempty"`
	// Secret is the Request.RecallSecret of the caller's model requests. Query requires it.
	Secret string `json:"secret,omitempty"`
	// Tenant, if set, restricts the recall to that tenant's results.
	Tenant string `json:"tenant,omitempty"`
}

// RecallStatus states whether a result was found. Every status is final: a retry does not change it.
type RecallStatus string

// The values of RecallReply.Status.
const (
	RecallFound       RecallStatus = "found"
	RecallUnknown     RecallStatus = "unknown"
	RecallExpired     RecallStatus = "expired"
	RecallNeverStored RecallStatus = "never-stored"
)

// RecallReply is the reply to a successful RecallRequest.
type RecallReply struct {
	Status RecallStatus `json:"status"`
	// Text is one page of the result's text, whose total length is Chars characters.
	Text  string `json:"text,omitempty"`
	Chars int    `json:"chars,omitempty"`
	// Next, if not 0, is the offset of the next page.
	Next int `json:"next,omitempty"`
	// Files contains the result's images and documents. Only the first page has them.
	Files []File `json:"files,omitempty"`
	// Matches describes the tool calls of the best matches of a query, best first.
	Matches []string `json:"matches,omitempty"`
}

// File is an image or a document in a result.
type File struct {
	MediaType string `json:"mediaType"`
	// Data is base64 text: as many of the file's Size characters as fit in the reply.
	Data string `json:"data"`
	Size int    `json:"size"`
}
