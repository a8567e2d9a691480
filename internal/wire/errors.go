package wire

import "fmt"

// Code classifies an Error. Callers branch on the code, never on Error.Message.
type Code string

// The values of Error.Code. docs/protocol.md defines each.
const (
	CodeBadRequest   Code = "bad-request"
	CodeTooLarge     Code = "too-large"
	CodeBaseMismatch Code = "base-mismatch"
	CodeOverloaded   Code = "overloaded"
	CodeUnavailable  Code = "unavailable"
	CodeStorageFull  Code = "storage-full"
	CodeDamaged      Code = "damaged"
	CodeUpgrade      Code = "upgrade-needed"
	CodeMoved        Code = "moved"
	CodeInternal     Code = "internal"
)

// ErrorReply is the reply to any request that failed.
type ErrorReply struct {
	Error *Error `json:"error,omitempty"`
}

// Error is the pool's rejection of a request.
type Error struct {
	Code    Code   `json:"code"`
	Message string `json:"message"`
	// RequestID is the ID of the rejected pre-request, if it could be decoded.
	RequestID string `json:"requestId,omitempty"`
	// Known describes the stored history. It is set with CodeBaseMismatch.
	Known *StoredHistory `json:"known,omitempty"`
}

// StoredHistory describes the history that the pool has stored.
type StoredHistory struct {
	Epoch    int64  `json:"epoch"`
	Revision uint64 `json:"revision"`
	// Bases lists selected prefixes of the history, longest first.
	Bases []Base `json:"bases"`
}

func (e *Error) Error() string { return string(e.Code) + ": " + e.Message }

// Errorf returns an Error with code and a formatted message.
func Errorf(code Code, format string, args ...any) *Error {
	return &Error{Code: code, Message: fmt.Sprintf(format, args...)}
}
