package ledger

import (
	"errors"
	"reflect"
	"testing"

	"github.com/secateur/secateur/internal/codec"
	"github.com/secateur/secateur/internal/testkit/check"
)

// newPopulatedEntry sets each field of Counts to a distinct value by reflection, so that a field missing from
// listIntegerFields or listCostFields fails the test.
func newPopulatedEntry() Entry {
	entry := Entry{Session: "s", RootSession: "f", Tenant: "t", Model: "m", Group: "g", HoldoutFraction: 0.1, FirstRequestMs: 5, LastRequestMs: 9, Branch: 2, Round: 3, Reason: "warm", DisabledCapabilities: []string{"marks"}}
	counts := reflect.ValueOf(&entry.Counts).Elem()
	for i := range counts.NumField() {
		counts.Field(i).Set(reflect.ValueOf(i - 1).Convert(counts.Field(i).Type()))
	}
	return entry
}

func TestEncode_RoundTripsAllFields(t *testing.T) {
	data := Encode([]Entry{newPopulatedEntry(), {}})
	check.Equal(t, "entries", check.Must(Decode(nil, data)), []Entry{newPopulatedEntry(), {}})
	_, err := Decode(nil, data[:len(data)-1])
	check.Equal(t, "truncated data returns ErrMalformed", errors.Is(err, ErrMalformed), true)
	data[0]++
	_, err = Decode(nil, data)
	check.Equal(t, "newer version returns ErrNewerFormat", errors.Is(err, codec.ErrNewerFormat), true)
}

func FuzzDecode(f *testing.F) {
	f.Add(Encode([]Entry{newPopulatedEntry()}))
	f.Fuzz(func(t *testing.T, data []byte) {
		if entries, err := Decode(nil, data); err == nil {
			check.Equal(t, "entries", check.Must(Decode(nil, Encode(entries))), entries)
		}
	})
}

func TestDecode_Version1HasNoHoldout(t *testing.T) {
	expected := []Entry{{Session: "s", Group: GroupControl, RequestCount: 1, Cost: 2}}
	data := Encode(expected)
	data[0] = 1
	actual, err := Decode(nil, data[:len(data)-1])
	check.NoError(t, err)
	check.Equal(t, "entries", actual, expected)
}
