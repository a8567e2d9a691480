package launcher

import (
	"cmp"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/tidwall/gjson"
	"github.com/tidwall/pretty"
	"github.com/tidwall/sjson"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// A setting is a user-configured value, with the file, flag or environment variable that defines it.
type setting struct{ value, source string }

// settingsLayers holds an agent's settings as JSON objects. A later layer overrides an earlier layer.
type settingsLayers []setting

// addJSON appends text as a layer. The JSON may contain comments and trailing commas. The error never quotes text,
// which may contain API keys.
func (l *settingsLayers) addJSON(source, text string) error {
	if text = strings.TrimSpace(string(pretty.Spec([]byte(text)))); text == "" {
		return nil
	}
	if !gjson.Valid(text) || text[0] != '{' {
		return fmt.Errorf("read the base URL: %s is not a JSON object", source)
	}
	*l = append(*l, setting{text, source})
	return nil
}

// addFiles appends each file as a layer, and skips files that do not exist.
func (l *settingsLayers) addFiles(paths ...string) error {
	for _, path := range paths {
		text, err := readText(path)
		if err == nil {
			err = l.addJSON(path, text)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// lookup returns the value at the nested keys from the last layer in which that value is not null.
func (l settingsLayers) lookup(keys ...string) setting {
	for _, layer := range slices.Backward(l) {
		if result := gjson.Get(layer.value, buildJSONPath(keys)); result.Type != gjson.Null {
			return setting{result.String(), layer.source}
		}
	}
	return setting{}
}

func buildJSONPath(keys []string) string {
	escapedKeys := make([]string, len(keys))
	for i, key := range keys {
		escapedKeys[i] = gjson.Escape(key)
	}
	return strings.Join(escapedKeys, ".")
}

// setJSONMember sets a nested member of a JSON object. It preserves the order of the other members, which is
// significant to some agents.
func setJSONMember(object, value string, keys ...string) string {
	updatedObject, _ := sjson.SetRaw(object, buildJSONPath(keys), value) // SetRaw fails only for an empty path.
	return updatedObject
}

func marshalJSON[T any](value T) string {
	text, _ := json.Marshal(value, json.Deterministic(true), jsontext.AllowInvalidUTF8(true)) // Strings, and slices and maps of strings, always marshal.
	return string(text)
}

// readText returns "" for a file that does not exist.
func readText(path string) (string, error) {
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) {
		return "", nil
	}
	if err == nil {
		data, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	}
	return string(data), err
}

// resolveDir returns the directory in the environment variable, or homeRelativePath under the user's home directory if
// the variable is empty.
func (a *Agent) resolveDir(variable string, homeRelativePath ...string) string {
	return resolvePath("", cmp.Or(a.getenv(variable), "~/"+filepath.Join(homeRelativePath...)))
}

// resolvePath expands a leading ~/ in path, and resolves a relative path against dir.
func resolvePath(dir, path string) string {
	if relativePath, hasHomePrefix := strings.CutPrefix(path, "~/"); hasHomePrefix {
		homeDir, _ := os.UserHomeDir() // Without a home directory, the agent has no settings there either.
		return filepath.Join(homeDir, relativePath)
	}
	if filepath.IsAbs(path) {
		return path
	}
	return filepath.Join(dir, path)
}

// listProjectDirs returns the directories from the repository root down to the working directory.
func listProjectDirs() (dirs []string) {
	dir, err := os.Getwd()
	for err == nil {
		dirs = slices.Insert(dirs, 0, dir)
		if _, statErr := os.Stat(filepath.Join(dir, ".git")); statErr == nil || filepath.Dir(dir) == dir {
			break
		}
		dir = filepath.Dir(dir)
	}
	return dirs
}
