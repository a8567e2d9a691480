package configfile

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
)

// maxKeyDepth bounds recursion. The deepest valid key,
// agents.defaults.contextPruning.tenants.NAME.modelTable.ID.priceTiers.0.above, has depth 10.
const maxKeyDepth = 12

// node is the value of one key. Includes and variables are resolved lazily, only in the nodes that are visited, so an
// error in an unrelated part of an openclaw.json does not fail Load.
type node struct {
	path []string
	// layers holds the value from each file; later layers take precedence.
	layers []layer
	// err is an error that occurred on the path to this node.
	err error
}

type layer struct {
	value any
	file  *sourceFile
}

func (n node) isPresent() bool { return len(n.layers) > 0 }

func (n node) hasKey(key string) bool {
	return slices.ContainsFunc(n.layers, func(sourceLayer layer) bool {
		object, _ := sourceLayer.value.(map[string]any)
		_, found := object[key]
		return found
	})
}

// findChild returns the node for key in n.
func (n node) findChild(key string) node {
	child := node{path: append(slices.Clip(n.path), key), err: n.err}
	for _, sourceLayer := range n.layers {
		object, isObject := sourceLayer.value.(map[string]any)
		if !isObject {
			return node{err: n.errorf("%s must be an object", n.formatPath())}
		}
		if value := object[key]; value != nil {
			layers, err := sourceLayer.file.expandIncludes(value)
			child.layers, child.err = append(child.layers, layers...), cmp.Or(child.err, err)
		}
	}
	return child
}

// resolve returns the value with its includes and variables expanded. As in OpenClaw, the objects of the layers are
// merged and their lists are concatenated.
func (n node) resolve() (any, error) {
	if n.err != nil || !n.isPresent() {
		return nil, n.err
	}
	if len(n.path) > maxKeyDepth {
		return nil, n.errorf("%s is nested deeper than any setting", n.formatPath())
	}
	switch topValue := n.layers[len(n.layers)-1].value.(type) {
	case map[string]any:
		return n.resolveObject()
	case []any:
		return n.resolveList()
	case string:
		text, err := expandVariables(topValue)
		if err != nil {
			return nil, n.errorf("%s: %w", n.formatPath(), err)
		}
		return text, nil
	case float64:
		if math.IsInf(topValue, 0) || math.IsNaN(topValue) {
			return nil, n.errorf("%s is %v; it must be a finite number", n.formatPath(), topValue)
		}
		return topValue, nil
	default:
		return topValue, nil
	}
}

func (n node) resolveObject() (any, error) {
	mergedObject := map[string]any{}
	for _, sourceLayer := range n.layers {
		object, _ := sourceLayer.value.(map[string]any)
		maps.Copy(mergedObject, object)
	}
	delete(mergedObject, keySchema)
	for _, key := range slices.Sorted(maps.Keys(mergedObject)) {
		var err error
		if mergedObject[key], err = n.findChild(key).resolve(); err != nil {
			return nil, err
		}
	}
	return mergedObject, nil
}

func (n node) resolveList() (any, error) {
	joinedList := []any{}
	for _, sourceLayer := range n.layers {
		list, _ := sourceLayer.value.([]any)
		for i, element := range list {
			layers, err := sourceLayer.file.expandIncludes(element)
			value, err := node{append(slices.Clip(n.path), fmt.Sprint(i)), layers, err}.resolve()
			if err != nil {
				return nil, err
			}
			joinedList = append(joinedList, value)
		}
	}
	return joinedList, nil
}

func (n node) formatPath() string { return cmp.Or(strings.Join(n.path, "."), "the top level") }

// errorf returns an error prefixed with the paths of the files that define the value.
func (n node) errorf(format string, args ...any) error {
	var paths []string
	for _, sourceLayer := range n.layers {
		if !slices.Contains(paths, sourceLayer.file.path) {
			paths = append(paths, sourceLayer.file.path)
		}
	}
	return fmt.Errorf("%s: %w", strings.Join(paths, ", "), fmt.Errorf(format, args...))
}
