package provider

import "encoding/json/jsontext"

// A Failure is the HTTP status and error code of a response that the proxy generates.
type Failure struct {
	Status int
	Code   string
}

// FormatErrorBody returns failure and message as JSON in the provider's error schema, which its clients can parse.
func (p *Provider) FormatErrorBody(failure Failure, message string) string {
	quotedMessage, _ := jsontext.AppendQuote(nil, message) // Invalid UTF-8 is replaced.
	return p.formatError(failure, quotedMessage)
}
