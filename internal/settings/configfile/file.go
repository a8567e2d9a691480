package configfile

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const (
	keyInclude = "$include"
	// keySchema is a JSON Schema reference for editors, not a setting.
	keySchema = "$schema"
	// maxFileBytes bounds the size of one file. Typical files have a few kilobytes.
	maxFileBytes = 1 << 20
	// maxIncludeDepth equals OpenClaw's limit.
	maxIncludeDepth = 10
	// maxIncludes bounds the total, because lists of includes can grow exponentially with depth.
	maxIncludes = 256
)

// sourceFile is the settings file or a file that it includes.
type sourceFile struct {
	path  string
	depth int
	// includeCount is shared by all files of one Load call.
	includeCount *int
	// isInline is true for a value from a request, whose $include keys are never expanded.
	isInline bool
}

func loadRootNode(path string) (node, error) {
	root := &sourceFile{path: path, includeCount: new(int)}
	layers, err := root.readLayers()
	return node{layers: layers}, err
}

func (f *sourceFile) readLayers() ([]layer, error) {
	value, err := parseFile(f.path)
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathErr.Err
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", f.path, err)
	}
	return f.expandIncludes(value)
}

func parseFile(path string) (any, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	utf8Reader := transform.NewReader(file, unicode.BOMOverride(unicode.UTF8.NewDecoder()))
	text, err := io.ReadAll(io.LimitReader(utf8Reader, maxFileBytes+1))
	switch {
	case err != nil:
		return nil, err
	case len(text) > maxFileBytes:
		return nil, fmt.Errorf("a settings file may have at most %d bytes", maxFileBytes)
	case len(bytes.TrimSpace(text)) == 0:
		return nil, errors.New(`the file is empty; expected an object such as {mode: "cache-ttl"}`)
	}
	return parseJSON5(text)
}

// expandIncludes returns the layers of a value in f: first the included files, then the value's other keys.
func (f *sourceFile) expandIncludes(value any) ([]layer, error) {
	object, _ := value.(map[string]any)
	includeValue, found := object[keyInclude]
	if !found || f.isInline {
		return []layer{{value, f}}, nil
	}
	names, isList := includeValue.([]any)
	if !isList {
		names = []any{includeValue}
	}
	var layers []layer
	for _, name := range names {
		includedLayers, err := f.readInclude(name)
		if err != nil {
			return nil, fmt.Errorf("%s: %s: %w", f.path, keyInclude, err)
		}
		layers = append(layers, includedLayers...)
	}
	if len(object) > 1 {
		localMembers := maps.Clone(object)
		delete(localMembers, keyInclude)
		layers = append(layers, layer{localMembers, f})
	}
	return layers, nil
}

func (f *sourceFile) readInclude(name any) ([]layer, error) {
	path, isString := name.(string)
	*f.includeCount++
	switch {
	case !isString:
		return nil, fmt.Errorf("got a value of type %T, expected a path or a list of paths", name)
	case f.depth == maxIncludeDepth:
		return nil, fmt.Errorf("the include depth exceeds the limit of %d; check for an include cycle", maxIncludeDepth)
	case *f.includeCount > maxIncludes:
		return nil, fmt.Errorf("there are more than %d includes", maxIncludes)
	}
	path, err := expandVariables(path)
	if err != nil {
		return nil, err
	}
	if !filepath.IsAbs(path) {
		path = filepath.Join(filepath.Dir(f.path), path)
	}
	return (&sourceFile{path: path, depth: f.depth + 1, includeCount: f.includeCount}).readLayers()
}

// variablePattern implements OpenClaw's syntax, which differs from the shell's: names are upper case, braces are
// required, and $${ escapes a literal.
var variablePattern = regexp.MustCompile(`\$?\$\{[A-Z_][A-Z0-9_]*\}`)

func expandVariables(text string) (string, error) {
	var err error
	text = variablePattern.ReplaceAllStringFunc(text, func(reference string) string {
		if reference[1] == '$' {
			return reference[1:]
		}
		name := reference[2 : len(reference)-1]
		value := os.Getenv(name)
		if value == "" {
			err = fmt.Errorf("the environment variable %s is not set", name)
		}
		return value
	})
	return text, err
}
