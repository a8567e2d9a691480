package wire

import (
	"bytes"
	"fmt"
	"strings"

	"github.com/vmihailenco/msgpack/v5"

	"github.com/secateur/secateur/internal/codec"
)

// UnmarshalStored decodes stored msgpack into value. It returns codec.ErrNewerFormat if data has a field that value
// lacks.
func UnmarshalStored(data []byte, value any) error {
	if err := validateMsgpack(data); err != nil {
		return fmt.Errorf("invalid msgpack: %w", err)
	}
	decoder := msgpack.GetDecoder()
	defer msgpack.PutDecoder(decoder)
	decoder.Reset(bytes.NewBuffer(data))
	decoder.SetCustomStructTag("json")
	decoder.DisallowUnknownFields(true)
	err := decoder.Decode(value)
	// The msgpack library has no error types for these cases, so the text is matched.
	if err != nil && (strings.Contains(err.Error(), "unknown field") || strings.Contains(err.Error(), "number of fields")) {
		return codec.ErrNewerFormat
	}
	return err
}
