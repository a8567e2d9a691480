package wire

import (
	"bytes"
	"reflect"
	"unsafe"

	"github.com/vmihailenco/msgpack/v5"
)

// Encoding traverses a value together with its typePlan. Scalars, pointers, slices and structs are written directly,
// and every other type is delegated to its msgpack.CustomEncoder or to the msgpack library. A struct takes two passes,
// because its header contains the field count: appendEncodedFields selects the fields, and encodeStruct writes them as
// an array if asArray is set, and otherwise as a map.

func (p *typePlan) encode(encoder *msgpack.Encoder, value reflect.Value) error {
	switch p.kind {
	case reflect.Bool:
		return encoder.EncodeBool(value.Bool())
	case reflect.Int, reflect.Int8, reflect.Int16, reflect.Int32, reflect.Int64:
		return encoder.EncodeInt(value.Int())
	case reflect.Uint, reflect.Uint8, reflect.Uint16, reflect.Uint32, reflect.Uint64:
		return encoder.EncodeUint(value.Uint())
	case reflect.Float64:
		return encoder.EncodeFloat64(value.Float())
	case reflect.String:
		return encoder.EncodeString(value.String())
	case reflect.Pointer:
		if value.IsNil() {
			return encoder.EncodeNil()
		}
		return p.element.encode(encoder, value.Elem())
	case reflect.Slice:
		return p.encodeSlice(encoder, value)
	case reflect.Struct:
		return p.encodeStruct(encoder, value)
	}
	if value.Kind() == reflect.Struct && value.CanAddr() { // avoids the library's type lookup and its copy of the value
		if customEncoder, ok := value.Addr().Interface().(msgpack.CustomEncoder); ok {
			return customEncoder.EncodeMsgpack(encoder)
		}
	}
	return encoder.EncodeValue(value)
}

func (p *typePlan) encodeSlice(encoder *msgpack.Encoder, value reflect.Value) error {
	switch {
	case value.IsNil():
		return encoder.EncodeNil()
	case p.element == nil:
		return encoder.EncodeBytes(value.Bytes())
	}
	err := encoder.EncodeArrayLen(value.Len())
	for i := 0; i < value.Len() && err == nil; i++ {
		err = p.element.encode(encoder, value.Index(i))
	}
	return err
}

func (p *typePlan) encodeStruct(encoder *msgpack.Encoder, value reflect.Value) (err error) {
	const initialFieldCapacity = 32 // a struct with more encoded fields grows the slice
	encodedFields := p.appendEncodedFields(make([]*fieldPlan, 0, initialFieldCapacity), value)
	if p.asArray {
		err = encoder.EncodeArrayLen(len(encodedFields))
	} else {
		err = encoder.EncodeMapLen(len(encodedFields))
	}
	for _, field := range encodedFields {
		if !p.asArray && err == nil {
			err = encoder.EncodeString(field.name)
		}
		if err == nil {
			err = field.encode(encoder, field.selectValue(value))
		}
	}
	return err
}

// appendEncodedFields appends to fields the fields of the struct value that omitempty does not omit.
func (p *typePlan) appendEncodedFields(fields []*fieldPlan, value reflect.Value) []*fieldPlan {
	var structBytes []byte // comparing raw bytes detects a zero field much faster than reflection
	if value.CanAddr() {
		structBytes = unsafe.Slice((*byte)(unsafe.Pointer(value.UnsafeAddr())), value.Type().Size())
	}
	for i := range p.fields {
		switch field := &p.fields[i]; {
		case p.asArray || !field.omitEmpty:
			fields = append(fields, field)
		case structBytes != nil && field.zeroBytes != nil && bytes.HasPrefix(structBytes[field.offset:], field.zeroBytes):
		case !field.isEmpty(field.selectValue(value)):
			fields = append(fields, field)
		}
	}
	return fields
}

func (p *typePlan) isEmpty(value reflect.Value) bool {
	switch kind := value.Kind(); {
	case kind == reflect.Pointer && value.IsNil():
		return true
	case p.hasIsZero:
		return value.Interface().(zeroer).IsZero()
	case kind == reflect.Slice, kind == reflect.Map, kind == reflect.Array:
		return value.Len() == 0
	case kind == reflect.Struct:
		return p.kind == reflect.Struct && len(p.appendEncodedFields(nil, value)) == 0
	}
	return value.IsZero()
}
