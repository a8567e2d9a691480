package format

import (
	"slices"

	"github.com/secateur/secateur/internal/jsonspan"
)

// indexedObject caches the member offsets of a JSON object, so that any number of lookups need only one scan. A lookup
// rescans the object if it has more members than memberOffsets can hold, or an escaped key.
type indexedObject struct {
	object jsonspan.Value
	// memberOffsets is a fixed-size array of offsets instead of jsonspan.Value, because one indexedObject is created
	// for every block.
	memberOffsets [12]struct{ keyFrom, keyTo, from, to int }
	memberCount   int
	// hasEscapedKeys is rarely true. Keys need decoding only in that case.
	hasEscapedKeys bool
}

func indexObject(object jsonspan.Value) (objectIndex indexedObject) {
	objectIndex.object = object
	for key, value := range object.Members() {
		if objectIndex.memberCount < len(objectIndex.memberOffsets) {
			member := &objectIndex.memberOffsets[objectIndex.memberCount]
			member.keyFrom, member.keyTo, member.from, member.to = key.From, key.To, value.From, value.To
		}
		objectIndex.memberCount++
		objectIndex.hasEscapedKeys = objectIndex.hasEscapedKeys || slices.Contains(key.EscapedText(), '\\')
	}
	return objectIndex
}

func (o *indexedObject) findMember(name string) (key, value jsonspan.Value) {
	if o.memberCount > len(o.memberOffsets) || o.hasEscapedKeys {
		for memberKey, memberValue := range o.object.Members() {
			if memberKey.Is(name) {
				key, value = memberKey, memberValue
			}
		}
		return key, value
	}
	for i := o.memberCount - 1; i >= 0; i-- {
		if member := &o.memberOffsets[i]; member.keyTo-member.keyFrom == len(`""`)+len(name) {
			if candidate := o.sliceValue(member.keyFrom, member.keyTo); string(candidate.EscapedText()) == name {
				return candidate, o.sliceValue(member.from, member.to)
			}
		}
	}
	return key, value
}

func (o *indexedObject) get(name string) jsonspan.Value {
	_, value := o.findMember(name)
	return value
}

// getFirstSet returns the first of the named members that is present and not null.
func (o *indexedObject) getFirstSet(names ...string) jsonspan.Value {
	for _, name := range names {
		if value := o.get(name); isSet(value) {
			return value
		}
	}
	return jsonspan.Value{}
}

func (o *indexedObject) sliceValue(from, to int) jsonspan.Value {
	value := o.object
	value.From, value.To = from, to
	return value
}
