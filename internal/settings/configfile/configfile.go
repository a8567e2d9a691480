// Package configfile reads a worker's settings from a JSON5 file in one of three shapes: a plain contextPruning object,
// an object with that key, or a complete openclaw.json. Load reads a file, ReadInline reads a request's config, which
// has the same shapes, and Flags provides --config and --mode.
package configfile

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"reflect"
	"regexp"
	"slices"
	"strings"

	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/wire"
)

const (
	keyPruning    = "contextPruning"
	keyModelTable = "modelTable"
	keyTenants    = "tenants"
)

// pruningOnlyKeys are the keys that are valid only inside contextPruning.
var pruningOnlyKeys = slices.DeleteFunc(wire.ListKeys(reflect.TypeFor[wire.Config]()), func(key string) bool {
	return key == "tools" || key == "heartbeat" // OpenClaw also uses these two keys outside contextPruning.
})

// openClawKeys distinguish an openclaw.json without contextPruning from a plain object with misspelled keys. "tools" is
// omitted because both shapes can have it.
var openClawKeys = []string{
	"agents", "approvals", "auth", "bindings", "browser", "channels", "commands", "cron", "diagnostics",
	"discovery", "env", "gateway", "hooks", "logging", "mcp", "memory", "messages", "meta", "models",
	"plugins", "secrets", "session", "skills", "talk", "telemetry", "ui", "update", "wizard",
}

// pruningObject is the contextPruning object of a file.
type pruningObject struct {
	tenantSection
	Tenants map[string]tenantSection `json:"tenants"`
}

type tenantSection struct {
	wire.Config
	ModelTable settings.Table `json:"modelTable"`
}

// Load reads and validates the file at path. An empty path returns empty settings.
func Load(path string) (settings.Defaults, error) {
	if path == "" {
		return settings.Defaults{}, nil
	}
	root, err := loadRootNode(path)
	if err != nil {
		return settings.Defaults{}, err
	}
	return decodeSettings(root)
}

func decodeSettings(root node) (settings.Defaults, error) {
	object, parents, err := findPruningObject(root)
	if err != nil {
		return settings.Defaults{}, err
	}
	var mergedObject pruningObject
	for _, parent := range parents {
		// Keys outside contextPruning are applied first, so that the keys inside it take precedence.
		for _, key := range [...]string{keyModelTable, keyTenants} {
			if err := mergedObject.applyOverlay(parent.findChild(key), key); err != nil {
				return settings.Defaults{}, err
			}
		}
		if err := mergedObject.applyOverlay(parent.findChild("heartbeat").findChild("every"), "heartbeat", "every"); err != nil {
			return settings.Defaults{}, err
		}
	}
	if err := mergedObject.applyOverlay(object); err != nil {
		return settings.Defaults{}, err
	}
	return mergedObject.buildDefaults(), nil
}

// findPruningObject returns the contextPruning object, which may be absent, and the parent objects that may contain
// modelTable, tenants and heartbeat. parents is nil for the plain shape.
func findPruningObject(root node) (object node, parents []node, err error) {
	agentDefaults := root.findChild("agents").findChild("defaults")
	nestedObject, wrappedObject := agentDefaults.findChild(keyPruning), root.findChild(keyPruning)
	if nestedObject.err != nil {
		return node{}, nil, nestedObject.err
	}
	misplacedIndex := slices.IndexFunc(pruningOnlyKeys, root.hasKey)
	switch {
	case nestedObject.isPresent() && wrappedObject.isPresent():
		return node{}, nil, root.errorf("%s is both at the top level and in agents.defaults; remove one of the two", keyPruning)
	case misplacedIndex >= 0 && (nestedObject.isPresent() || wrappedObject.isPresent()):
		return node{}, nil, root.errorf("%s is at the top level; move it into %s", pruningOnlyKeys[misplacedIndex], keyPruning)
	case root.hasKey(keyPruning):
		return wrappedObject, []node{root, agentDefaults}, nil
	case misplacedIndex < 0 && slices.ContainsFunc(openClawKeys, root.hasKey):
		return nestedObject, []node{root, agentDefaults}, nil
	}
	return root, nil, nil
}

// applyOverlay decodes source into p at the path given by keys, and validates the merged result.
func (p *pruningObject) applyOverlay(source node, keys ...string) error {
	value, err := source.resolve()
	if err != nil || value == nil {
		return err
	}
	for _, key := range slices.Backward(keys) {
		value = map[string]any{key: value}
	}
	if _, isObject := value.(map[string]any); !isObject {
		return source.errorf("%s must be an object", source.formatPath())
	}
	encodedValue, err := json.Marshal(value, json.Deterministic(true))
	if err == nil {
		err = wire.RewordJSONError(json.Unmarshal(encodedValue, p, json.RejectUnknownMembers(true)))
	}
	if err == nil {
		defaults := p.buildDefaults()
		err = defaults.Validate()
	}
	if err == nil {
		return nil
	}
	if parentPath := source.path[:len(source.path)-len(keys)]; len(parentPath) > 0 {
		return source.errorf("in %s: %w", strings.Join(parentPath, "."), err)
	}
	return source.errorf("%w", err)
}

func (p *pruningObject) buildDefaults() settings.Defaults {
	defaults := settings.Defaults{Config: p.Config, Models: p.ModelTable}
	if len(p.Tenants) > 0 {
		defaults.Tenants = map[string]settings.Section{}
	}
	for name, section := range p.Tenants {
		defaults.Tenants[name] = settings.Section{Config: section.Config, Models: section.ModelTable}
	}
	return defaults
}

// FormatFile formats JSON settings as a file from which Load returns the same settings. It escapes ${NAME} references.
func FormatFile(value jsontext.Value) ([]byte, error) {
	if err := value.Indent(jsontext.WithIndent("  "), jsontext.ReorderRawObjects(true)); err != nil {
		return nil, err
	}
	return append(unescapedVariablePattern.ReplaceAll(value, []byte("$$$0")), '\n'), nil
}

var unescapedVariablePattern = regexp.MustCompile(`\$\{[A-Z_][A-Z0-9_]*\}`)
