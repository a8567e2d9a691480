package wire

import (
	"bytes"
	jsonv1 "encoding/json"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/vmihailenco/msgpack/v5"
)

// NATS header names and values.
const (
	HeaderContentType = "Content-Type"
	// HeaderRevision carries the session's revision in the acknowledgement of an outcome, whose body is always {}.
	HeaderRevision     = "Secateur-Revision"
	ContentTypeMsgpack = "application/msgpack"
)

// Encoding selects JSON or msgpack for a message body.
type Encoding bool

// The encodings. Both take their field names from the json tags.
const (
	JSON    Encoding = false
	Msgpack Encoding = true
)

// ParseEncoding returns the encoding for a Content-Type header value: Msgpack for ContentTypeMsgpack, otherwise JSON.
func ParseEncoding(contentType string) Encoding {
	mediaType, _, _ := strings.Cut(contentType, ";")
	return Encoding(strings.EqualFold(strings.TrimSpace(mediaType), ContentTypeMsgpack))
}

// jsonOptions allows lone surrogates and duplicate keys, because JavaScript clients can send them and providers accept
// them.
var jsonOptions = json.JoinOptions(
	jsontext.AllowInvalidUTF8(true),
	jsontext.AllowDuplicateNames(true),
	jsonv1.OmitEmptyWithLegacySemantics(true),
)

// Marshal encodes a wire or stored type.
func (e Encoding) Marshal(value any) ([]byte, error) {
	const initialBufferBytes = 256 // a smaller encoding needs no reallocation
	return e.Append(make([]byte, 0, initialBufferBytes), value)
}

// Append appends the encoding of value to dst, so that the caller controls the allocation.
func (e Encoding) Append(dst []byte, value any) ([]byte, error) {
	buffer := bytes.NewBuffer(dst)
	if e == JSON {
		err := json.MarshalWrite(buffer, value, jsonOptions)
		return buffer.Bytes(), err
	}
	encoder := msgpack.GetEncoder()
	defer msgpack.PutEncoder(encoder)
	encoder.Reset(buffer)
	encoder.SetCustomStructTag("json")
	encoder.UseCompactInts(true)
	err := loadPlan(reflect.TypeOf(value)).encode(encoder, reflect.ValueOf(value))
	return buffer.Bytes(), err
}

// MarshalAnswer encodes answer and preserves answer.Messages byte for byte.
func (e Encoding) MarshalAnswer(answer Answer) ([]byte, error) {
	messages := answer.Messages
	if e == Msgpack || messages == nil {
		return e.Marshal(&answer)
	}
	// The JSON encoder would reformat the messages, so they are appended to its output.
	answer.Messages = nil
	body, err := e.Marshal(&answer)
	if err != nil {
		return nil, err
	}
	body = append(body[:len(body)-1], `,"messages":`...)
	return append(messages.AppendJSON(body), '}'), nil
}

// Unmarshal decodes untrusted data into the pointer value and skips unknown keys. Decoded Messages may alias data.
func (e Encoding) Unmarshal(data []byte, value any) error { return e.unmarshal(data, value, false) }

// UnmarshalStrict is Unmarshal, except that an unknown key is an error.
func (e Encoding) UnmarshalStrict(data []byte, value any) error {
	return e.unmarshal(data, value, true)
}

func (e Encoding) unmarshal(data []byte, value any, isStrict bool) error {
	if len(data) == 0 {
		return errors.New("decode body: the body is empty")
	}
	if e == JSON {
		return RewordJSONError(json.Unmarshal(data, value, jsonOptions, json.RejectUnknownMembers(isStrict)))
	}
	if err := validateMsgpack(data); err != nil {
		return fmt.Errorf("invalid msgpack: %w", err)
	}
	decoder := msgpack.GetDecoder()
	defer msgpack.PutDecoder(decoder)
	body, target := bytes.NewBuffer(data), reflect.ValueOf(value).Elem()
	decoder.Reset(body)
	decoder.SetCustomStructTag("json")
	decoder.DisallowUnknownFields(isStrict)
	return loadPlan(target.Type()).decode(decoder, body, target, isStrict)
}

// RewordJSONError describes a decoding error by key path and JSON type, without Go type names or input text.
func RewordJSONError(err error) error {
	if syntaxErr, ok := errors.AsType[*jsontext.SyntacticError](err); ok {
		return fmt.Errorf("invalid JSON at byte %d: %w", syntaxErr.ByteOffset, syntaxErr.Err)
	}
	semanticErr, ok := errors.AsType[*json.SemanticError](err)
	if !ok || semanticErr.GoType == nil {
		return err
	}
	key := strings.ReplaceAll(strings.TrimPrefix(string(semanticErr.JSONPointer), "/"), "/", ".")
	if errors.Is(err, json.ErrUnknownName) {
		return fmt.Errorf("unknown key %q; valid keys are %s", key, strings.Join(ListKeys(semanticErr.GoType), ", "))
	}
	if key == "" {
		key = "the top level"
	}
	return fmt.Errorf("%s must be %s", key, describeJSONType(semanticErr.GoType))
}

func describeJSONType(goType reflect.Type) string {
	switch goType.Kind() {
	case reflect.Struct, reflect.Map:
		return "an object"
	case reflect.Slice:
		if goType.Elem().Kind() == reflect.Uint8 {
			return "a base64 string"
		}
		return "a list"
	case reflect.String:
		return "a string"
	case reflect.Bool:
		return "true or false"
	case reflect.Float64:
		return "a number"
	default:
		return "a whole number in range"
	}
}

// AppendJSON appends the messages to dst as a JSON array.
func (m Messages) AppendJSON(dst []byte) []byte {
	dst = append(dst, '[')
	for i, message := range m {
		if i > 0 {
			dst = append(dst, ',')
		}
		dst = append(dst, message...)
	}
	return append(dst, ']')
}

// MarshalJSON writes the messages as JSON values, not as base64.
func (m Messages) MarshalJSON() ([]byte, error) { return m.AppendJSON(nil), nil }

// DecodeMsgpack decodes without copying: each message aliases the data that was passed to Unmarshal.
func (m *Messages) DecodeMsgpack(decoder *msgpack.Decoder) error {
	body, ok := decoder.Buffered().(*bytes.Buffer)
	if !ok {
		return decoder.Decode((*[][]byte)(m))
	}
	count, err := decoder.DecodeArrayLen()
	if *m = nil; err != nil || count < 0 {
		return err
	}
	*m = make(Messages, count)
	for i := range *m {
		size, err := decoder.DecodeBytesLen()
		if err != nil {
			return err
		}
		(*m)[i] = slices.Clip(body.Next(max(size, 0)))
	}
	return nil
}

// UnmarshalJSONFrom preserves the text of each array element byte for byte.
func (m *Messages) UnmarshalJSONFrom(decoder *jsontext.Decoder) error {
	var values []jsontext.Value
	if err := json.UnmarshalDecode(decoder, &values); err != nil || values == nil {
		return err
	}
	*m = make(Messages, len(values))
	for i, value := range values {
		(*m)[i] = value
	}
	return nil
}
