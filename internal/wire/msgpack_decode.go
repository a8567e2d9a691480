package wire

import (
	"bytes"
	"fmt"
	"reflect"

	"github.com/vmihailenco/msgpack/v5"
	"github.com/vmihailenco/msgpack/v5/msgpcode"
)

// decode reads one value into target. The decoder must read from body, which must have passed validateMsgpack. An
// unknown key is skipped, or is an error if isStrict is true.
func (p *typePlan) decode(decoder *msgpack.Decoder, body *bytes.Buffer, target reflect.Value, isStrict bool) error {
	if p.hasCustomDecoder || body.Len() == 0 {
		return decoder.DecodeValue(target)
	}
	switch code := body.Bytes()[0]; p.kind {
	case reflect.Bool:
		value, err := decoder.DecodeBool()
		target.SetBool(value)
		return err
	case reflect.Int, reflect.Int64:
		value, err := decoder.DecodeInt64()
		target.SetInt(value)
		return err
	case reflect.Uint32, reflect.Uint64:
		value, err := decoder.DecodeUint64()
		target.SetUint(value)
		return err
	case reflect.String:
		value, err := decoder.DecodeString()
		target.SetString(value)
		return err
	case reflect.Pointer:
		if code != msgpcode.Nil && target.IsNil() {
			target.Set(reflect.New(target.Type().Elem()))
			return p.element.decode(decoder, body, target.Elem(), isStrict)
		}
	case reflect.Struct:
		if msgpcode.IsFixedMap(code) || code == msgpcode.Map16 {
			return p.decodeFields(decoder, body, target, isStrict)
		}
	}
	return decoder.DecodeValue(target)
}

func (p *typePlan) decodeFields(decoder *msgpack.Decoder, body *bytes.Buffer, target reflect.Value, isStrict bool) error {
	keyCount, err := decoder.DecodeMapLen()
	for startIndex := 0; keyCount > 0 && err == nil; keyCount-- {
		var nameBytes int
		if nameBytes, err = decoder.DecodeBytesLen(); err != nil {
			return err
		}
		name := body.Next(max(nameBytes, 0))
		switch fieldIndex := p.findField(name, startIndex); {
		case fieldIndex >= 0:
			field := &p.fields[fieldIndex]
			startIndex, err = fieldIndex+1, field.decode(decoder, body, field.selectValue(target), isStrict)
		case isStrict:
			err = fmt.Errorf("unknown key %.100q", name)
		default:
			err = decoder.Skip()
		}
	}
	return err
}

// findField returns the index of the field called name, or -1. The search starts at startIndex and wraps around, so it
// succeeds at once for input in the field order of this package's encoder.
func (p *typePlan) findField(name []byte, startIndex int) int {
	for i := startIndex; i < startIndex+len(p.fields); i++ {
		fieldIndex := i
		if fieldIndex >= len(p.fields) {
			fieldIndex -= len(p.fields)
		}
		if p.fields[fieldIndex].name == string(name) {
			return fieldIndex
		}
	}
	return -1
}
