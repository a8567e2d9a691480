package bench

import (
	"encoding/json/jsontext"
	"errors"
	"fmt"
	"io"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/secateur/secateur/internal/wire"
)

// ReadHistory reads a JSON array of messages, or a sequence of concatenated JSON messages.
func ReadHistory(input io.Reader) (history [][]byte, err error) {
	decoder := jsontext.NewDecoder(transform.NewReader(input, unicode.BOMOverride(transform.Nop)),
		jsontext.AllowInvalidUTF8(true), jsontext.AllowDuplicateNames(true))
	if decoder.PeekKind() == '[' {
		_, err = decoder.ReadToken()
	}
	for err == nil && decoder.PeekKind() != ']' {
		var message jsontext.Value
		if message, err = decoder.ReadValue(); err == nil {
			history = append(history, message.Clone())
		}
	}
	switch {
	case err != nil && !errors.Is(err, io.EOF):
		return nil, fmt.Errorf("read message %d: %w", len(history), wire.RewordJSONError(err))
	case len(history) == 0:
		return nil, errors.New("read history: input contains no messages")
	}
	return history, nil
}
