package configfile

import (
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/secateur/secateur/internal/wire"
)

const (
	// keyConfig is the field of a request that holds its settings.
	keyConfig = "config"
	// maxSkippedKeys bounds the number of warnings about keys outside the contextPruning object.
	maxSkippedKeys = 8
)

// keyTree holds the keys whose objects are split into members. splitKeys covers the paths to contextPruning and
// heartbeat.every.
type keyTree map[string]keyTree

var splitKeys = keyTree{"heartbeat": nil, "agents": {"defaults": {"heartbeat": nil}}}

// ReadInline returns the pruning settings in the config of a request, which may have any shape that a file can.
// It differs from Load in three ways: it expands neither $include nor ${NAME}, an unknown key is a warning and not
// an error, and it leaves the validation of values to the caller. It decodes no value that it does not use.
func ReadInline(encoding wire.Encoding, data wire.RawValue) (config *wire.Config, warnings []string, err error) {
	members, isObject := splitObjects(encoding, data, splitKeys).(map[string]any)
	if !isObject {
		return nil, nil, errors.New("config must be an object")
	}
	config = new(wire.Config)
	root := node{layers: []layer{{members, &sourceFile{path: keyConfig, isInline: true}}}}
	// An object with a pruning key is the plain shape, whatever other keys it has.
	if !slices.ContainsFunc(pruningOnlyKeys, root.hasKey) {
		object, parents, err := findPruningObject(root)
		if err != nil {
			return nil, nil, err
		}
		if parents != nil {
			if config.Heartbeat, err = readHeartbeat(encoding, parents); err != nil {
				return nil, nil, err
			}
			if warnings = describeSkippedKeys(root, object); !object.isPresent() {
				return config, warnings, nil
			}
			data = object.layers[0].value.(wire.RawValue)
			if encoding.SplitObject(data) == nil {
				return nil, nil, object.errorf("%s must be an object", object.formatPath())
			}
		}
	}
	// Key paths start with "config" in every shape, as they do in the engine's validation errors.
	if err := encoding.Unmarshal(data, config); err != nil {
		if encoding == wire.JSON {
			return nil, nil, fmt.Errorf("%s.%w", keyConfig, err)
		}
		return nil, nil, fmt.Errorf("%s: %w", keyConfig, err)
	}
	unknownKeys := encoding.DescribeUnknownKeys(data, reflect.TypeOf(config), keyConfig+".")
	return config, append(warnings, slices.DeleteFunc(unknownKeys, func(warning string) bool { return strings.Contains(warning, "."+keySchema+`"`) })...), nil
}

// splitObjects returns an object as a map[string]any, and any other value unchanged. In the map a null member is nil,
// a member named in keys is split in turn, and every other member is a wire.RawValue.
func splitObjects(encoding wire.Encoding, data wire.RawValue, keys keyTree) any {
	members := encoding.SplitObject(data)
	if members == nil {
		return data
	}
	object := make(map[string]any, len(members))
	for key, value := range members {
		switch nestedKeys, isSplit := keys[key]; {
		case len(value) == 0:
			object[key] = nil
		case isSplit:
			object[key] = splitObjects(encoding, value, nestedKeys)
		default:
			object[key] = value
		}
	}
	return object
}

// readHeartbeat returns the heartbeat of the last of parents that sets heartbeat.every, or nil.
func readHeartbeat(encoding wire.Encoding, parents []node) (heartbeat *wire.Heartbeat, err error) {
	for _, parent := range parents {
		intervalNode := parent.findChild("heartbeat").findChild("every")
		if intervalNode.err != nil {
			return nil, intervalNode.err
		}
		if intervalNode.isPresent() {
			heartbeat = new(wire.Heartbeat)
			if err := encoding.Unmarshal(intervalNode.layers[0].value.(wire.RawValue), &heartbeat.Every); err != nil {
				return nil, intervalNode.errorf("%s: %w", intervalNode.formatPath(), err)
			}
		}
	}
	return heartbeat, nil
}

// describeSkippedKeys returns warnings for the keys outside the contextPruning object that were probably intended as
// pruning settings. The other keys of an openclaw.json belong to OpenClaw, and are skipped without a warning.
func describeSkippedKeys(root, object node) (warnings []string) {
	agents := root.findChild("agents")
	defaults := agents.findChild("defaults")
	isWrapped := root.hasKey(keyPruning)
	for _, parent := range []node{root, root.findChild("heartbeat"), agents, defaults, defaults.findChild("heartbeat")} {
		if !parent.isPresent() {
			continue
		}
		members, _ := parent.layers[0].value.(map[string]any)
		for _, key := range slices.Sorted(maps.Keys(members)) {
			path, reason := append(slices.Clip(parent.path), key), ""
			_, isSplit := splitKeys[key]
			resemblesPruningKey := strings.Contains(strings.ToLower(key), "prun")
			isWrapperSibling := isWrapped && len(path) == 1 && !isSplit
			isMisplacedSetting := slices.Equal(parent.path, defaults.path) && slices.Contains(pruningOnlyKeys, key)
			switch {
			case members[key] == nil, key == keySchema, slices.Equal(path, object.path):
			case key == keyInclude:
				reason = "a request cannot include files, so send their content instead"
			case key == keyModelTable, key == keyTenants:
				reason = "only a settings file or the pool can set it"
			case resemblesPruningKey, isWrapperSibling, isMisplacedSetting:
				reason = "the settings are read from contextPruning or agents.defaults.contextPruning"
			}
			if reason != "" && len(warnings) < maxSkippedKeys {
				warnings = append(warnings, fmt.Sprintf("%.100q is ignored; %s", keyConfig+"."+strings.Join(path, "."), reason))
			}
		}
	}
	if len(warnings) == 0 && !isWrapped && !object.isPresent() {
		return []string{"config is read as an openclaw.json and has no agents.defaults.contextPruning, so it sets no pruning settings; " +
			"the top-level tools of such a file is not read"}
	}
	return warnings
}
