package wire

import (
	"bytes"
	"fmt"
	"math"
	"math/rand/v2"
	"reflect"
	"testing"
	"time"

	"github.com/vmihailenco/msgpack/v5"
)

type (
	arrayRow struct {
		_msgpack struct{} `msgpack:",as_array"` //nolint:unused // read by the encoder
		Count    uint8
		Ratio    float32
	}
	customEncodedText struct{ Text string }
	embeddedStruct    struct {
		Name string `json:"name,omitempty"`
	}
	// storedTypeSample has the field kinds that occur in stored types but in no wire type.
	storedTypeSample struct {
		embeddedStruct
		Row          arrayRow            `json:"row,omitempty"`
		OptionalRow  *arrayRow           `json:"maybeRow,omitempty"`
		Inner        embeddedStruct      `json:"inner,omitempty"`
		Custom       customEncodedText   `json:"own"`
		CustomList   []customEncodedText `json:"ownList,omitempty"`
		Time         time.Time           `json:"time,omitempty"`
		Array        [2]int32            `json:"array,omitempty"`
		IgnoredField int                 `json:"-"`
		Children     []*storedTypeSample `json:"then,omitempty"`
	}
)

func (r arrayRow) IsZero() bool { return r.Count == 0 }

func (o customEncodedText) EncodeMsgpack(encoder *msgpack.Encoder) error {
	return encoder.EncodeString(o.Text)
}

// fillRandomly sets value to random data and leaves about a third of the fields empty. A map gets one key, so that its
// encoding is deterministic.
func fillRandomly(random *rand.Rand, value reflect.Value, depth int) {
	switch kind := value.Kind(); {
	case kind == reflect.Struct:
		for _, field := range value.Fields() {
			fillRandomly(random, field, depth)
		}
	case !value.CanSet() || depth == 0 || random.IntN(3) == 0:
	case value.CanInt():
		value.SetInt(int64(random.Uint64()) >> random.IntN(64))
	case value.CanUint():
		value.SetUint(random.Uint64() >> random.IntN(64))
	case value.CanFloat():
		value.SetFloat([]float64{1, 0.1, math.Copysign(0, -1)}[random.IntN(3)])
	case kind == reflect.Bool:
		value.SetBool(true)
	case kind == reflect.String:
		value.SetString(string(make([]byte, random.IntN(40))))
	case kind == reflect.Pointer:
		value.Set(reflect.New(value.Type().Elem()))
		fillRandomly(random, value.Elem(), depth-1)
	case kind == reflect.Slice:
		value.Set(reflect.MakeSlice(value.Type(), random.IntN(3), 2))
		for i := range value.Len() {
			fillRandomly(random, value.Index(i), depth-1)
		}
	case kind == reflect.Map:
		value.Set(reflect.MakeMap(value.Type()))
		value.SetMapIndex(reflect.Zero(value.Type().Key()), reflect.Zero(value.Type().Elem()))
	}
}

func TestTypePlan_EncodingMatchesLibrary(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for range 500 {
		for _, value := range []any{new(Request), new(Answer), new(Outcome), new(ErrorReply), new(storedTypeSample)} {
			fillRandomly(random, reflect.ValueOf(value).Elem(), 5)
			var expected bytes.Buffer
			libraryEncoder := msgpack.NewEncoder(&expected)
			libraryEncoder.SetCustomStructTag("json")
			libraryEncoder.UseCompactInts(true)
			if err := libraryEncoder.Encode(value); err != nil {
				t.Fatal(err)
			}
			if actual := mustMarshal(t, Msgpack, value); !bytes.Equal(actual, expected.Bytes()) {
				t.Fatalf("Marshal(%T):\n  actual %q\nexpected %q", value, actual, expected.Bytes())
			}
		}
	}
}

func TestTypePlan_DecodingMatchesLibrary(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for range 20_000 {
		value := reflect.New([]reflect.Type{reflect.TypeFor[Request](), reflect.TypeFor[Answer]()}[random.IntN(2)])
		fillRandomly(random, value.Elem(), random.IntN(4))
		data := mustMarshal(t, Msgpack, value.Interface())
		if data[random.IntN(len(data))] = byte(random.Uint32()); validateMsgpack(data) != nil {
			continue
		}
		actual, expected := reflect.New(value.Type().Elem()).Interface(), reflect.New(value.Type().Elem()).Interface()
		libraryDecoder := msgpack.NewDecoder(bytes.NewBuffer(data))
		libraryDecoder.SetCustomStructTag("json")
		err, expectedErr := Msgpack.Unmarshal(data, actual), libraryDecoder.Decode(expected)
		if fmt.Sprint(err) != fmt.Sprint(expectedErr) || err == nil && !reflect.DeepEqual(actual, expected) {
			t.Fatalf("Unmarshal(%q):\n  actual %+v, %v\nexpected %+v, %v", data, actual, err, expected, expectedErr)
		}
	}
}

func TestLoadPlan_UnsupportedStructPanics(t *testing.T) {
	for _, value := range []any{
		struct{ *arrayRow }{},
		struct {
			embeddedStruct
			DuplicateName string `json:"name"`
		}{},
		struct {
			Count int `json:"count,omitempty,string"`
		}{},
	} {
		func() {
			defer func() {
				if recover() == nil {
					t.Errorf("loadPlan(%T) returned, expected a panic", value)
				}
			}()
			loadPlan(reflect.TypeOf(value))
		}()
	}
}
