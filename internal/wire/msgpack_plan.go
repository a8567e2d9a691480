package wire

import (
	"cmp"
	"encoding"
	"reflect"
	"slices"
	"strings"
	"sync"
	"unsafe"

	"github.com/vmihailenco/msgpack/v5"
)

// typePlan is a precomputed msgpack encoder and decoder for one type. It produces the same bytes and values as the
// msgpack library at a fraction of the cost: the library looks up the type of each value, and copies each field to the
// heap to test for emptiness, although most fields are empty. loadPlan builds each plan once by reflection and caches
// it.
type typePlan struct {
	// kind is reflect.Invalid for a type that is delegated to the library.
	kind    reflect.Kind
	element *typePlan
	fields  []fieldPlan
	asArray bool
	// hasCustomDecoder delegates only decoding to the library.
	hasCustomDecoder bool
	// hasIsZero is true if the type has an IsZero method, which then defines emptiness.
	hasIsZero bool
}

type zeroer interface{ IsZero() bool }

type fieldPlan struct {
	name      string
	index     []int
	omitEmpty bool
	// offset is the field's byte offset in the struct. zeroBytes is the memory of its zero value, or nil if that memory
	// does not imply an empty field.
	offset    uintptr
	zeroBytes []byte
	*typePlan
}

func (f *fieldPlan) selectValue(value reflect.Value) reflect.Value {
	for _, i := range f.index {
		value = value.Field(i)
	}
	return value
}

var (
	plansByType sync.Map // reflect.Type to *typePlan
	zeroBuffer  [unsafe.Sizeof([]byte{})]byte
)

func loadPlan(goType reflect.Type) *typePlan {
	plan, found := plansByType.Load(goType)
	if !found {
		plan, _ = plansByType.LoadOrStore(goType, newPlan(goType, map[reflect.Type]*typePlan{}))
	}
	return plan.(*typePlan)
}

// newPlan builds the plan for goType. pendingPlans contains the plans under construction, so that recursive types
// terminate.
func newPlan(goType reflect.Type, pendingPlans map[reflect.Type]*typePlan) *typePlan {
	if plan := pendingPlans[goType]; plan != nil {
		return plan
	}
	plan := &typePlan{kind: goType.Kind(), hasIsZero: goType.Implements(reflect.TypeFor[zeroer]())}
	plan.hasCustomDecoder = implementsInterface[msgpack.CustomDecoder](goType) || implementsInterface[msgpack.Unmarshaler](goType) ||
		implementsInterface[encoding.BinaryUnmarshaler](goType) || implementsInterface[encoding.TextUnmarshaler](goType)
	pendingPlans[goType] = plan
	switch {
	case implementsInterface[msgpack.CustomEncoder](goType), implementsInterface[msgpack.Marshaler](goType), implementsInterface[encoding.BinaryMarshaler](goType), implementsInterface[encoding.TextMarshaler](goType):
		plan.kind = reflect.Invalid
	case plan.kind == reflect.Pointer, plan.kind == reflect.Slice && goType.Elem().Kind() != reflect.Uint8:
		plan.element = newPlan(goType.Elem(), pendingPlans)
	case plan.kind == reflect.Struct:
		plan.addFields(goType, nil, 0, pendingPlans)
	}
	return plan
}

func implementsInterface[Interface any](goType reflect.Type) bool {
	return reflect.PointerTo(goType).Implements(reflect.TypeFor[Interface]())
}

// addFields adds the fields of the struct goType. It supports the tags and embeddings that wire and stored types use,
// and panics on others, which it would encode differently from the library. The first test of a new type therefore
// detects them.
func (p *typePlan) addFields(goType reflect.Type, indexPath []int, offset uintptr, pendingPlans map[reflect.Type]*typePlan) {
	for structField := range goType.Fields() {
		name, options, _ := strings.Cut(cmp.Or(structField.Tag.Get("msgpack"), structField.Tag.Get("json")), ",")
		switch index := slices.Concat(indexPath, structField.Index); {
		case structField.Name == "_msgpack" && indexPath == nil && options == "as_array":
			p.asArray = true
		case name == "-", !structField.IsExported() && !structField.Anonymous && (structField.Name != "_msgpack" || indexPath != nil):
		case structField.Anonymous && structField.Type.Kind() == reflect.Struct && options == "inline":
			// With this option the library omits the embedded fields that earlier ones shadow.
			embeddedPlan := new(typePlan)
			embeddedPlan.addFields(structField.Type, index, offset+structField.Offset, pendingPlans)
			p.fields = append(p.fields, slices.DeleteFunc(embeddedPlan.fields, func(field fieldPlan) bool { return p.findField([]byte(field.name), 0) >= 0 })...)
		case structField.Name == "_msgpack", structField.Anonymous && structField.Type.Kind() == reflect.Pointer, strings.Contains(options, ","),
			slices.ContainsFunc(p.fields, func(existingField fieldPlan) bool { return existingField.name == cmp.Or(name, structField.Name) }):
			panic("wire: build msgpack plan: unsupported tag, embedding or duplicate key in field " + structField.Name + " of " + goType.String())
		case structField.Anonymous && structField.Type.Kind() == reflect.Struct:
			p.addFields(structField.Type, index, offset+structField.Offset, pendingPlans)
		default:
			field := fieldPlan{name: cmp.Or(name, structField.Name), index: index, omitEmpty: options == "omitempty", offset: offset + structField.Offset, typePlan: newPlan(structField.Type, pendingPlans)}
			if structField.Type.Kind() != reflect.Struct && structField.Type.Size() <= uintptr(len(zeroBuffer)) && field.isEmpty(reflect.Zero(structField.Type)) {
				field.zeroBytes = zeroBuffer[:structField.Type.Size()]
			}
			p.fields = append(p.fields, field)
		}
	}
}
