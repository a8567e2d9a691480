// Package architecture_test checks the module's imports against the package table of docs/architecture.md.
package architecture_test

import (
	"fmt"
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
)

const modulePrefix = "github.com/secateur/secateur/"

var (
	// layerRowPattern matches a row of the package table, and captures its number and its package names.
	layerRowPattern = regexp.MustCompile(`(?m)^\| (\d+) \| ([^|]+) \|`)
	// packageNamePattern matches one name in such a row.
	packageNamePattern = regexp.MustCompile("`([^`]+)`")
)

// layerTable maps a directory, or a directory tree ending in "/...", to its layer number.
type layerTable map[string]int

// readLayerTable parses the package table. A name is relative to internal/ unless it starts with a slash.
func readLayerTable(t *testing.T) layerTable {
	page, err := fs.ReadFile(os.DirFS(testenv.ModuleRoot()), "docs/architecture.md")
	check.NoError(t, err)
	table := layerTable{}
	for _, row := range layerRowPattern.FindAllStringSubmatch(string(page), -1) {
		for _, name := range packageNamePattern.FindAllStringSubmatch(row[2], -1) {
			directory, isTopLevel := strings.CutPrefix(name[1], "/")
			if !isTopLevel {
				directory = "internal/" + directory
			}
			table[directory] = check.Must(strconv.Atoi(row[1]))
		}
	}
	return table
}

// findLayer returns the layer number of the package in directory, or 0 if the table does not list it.
func (l layerTable) findLayer(directory string) int {
	layer := l[directory]
	for ; layer == 0 && directory != "."; directory = path.Dir(directory) {
		layer = l[directory+"/..."]
	}
	return layer
}

// findViolations lists the non-test files in module that break the layer order. It parses every file instead of
// calling go list, so that it covers all operating systems and a changed file invalidates the test cache.
func (l layerTable) findViolations(t *testing.T, module fs.FS) (violations []string) {
	check.NoError(t, fs.WalkDir(module, ".", func(filePath string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		isHidden := filePath != "." && strings.HasPrefix(entry.Name(), ".")
		if entry.IsDir() && (isHidden || entry.Name() == "node_modules" || entry.Name() == "testdata") {
			return fs.SkipDir
		}
		if !strings.HasSuffix(filePath, ".go") || strings.HasSuffix(filePath, "_test.go") {
			return nil
		}
		file, err := parser.ParseFile(token.NewFileSet(), filePath, check.Must(fs.ReadFile(module, filePath)), parser.ImportsOnly)
		if err != nil {
			return err
		}
		layer := l.findLayer(path.Dir(filePath))
		if layer == 0 {
			violations = append(violations, filePath+" is in no layer")
			return nil
		}
		for _, importSpec := range file.Imports {
			directory, isInModule := strings.CutPrefix(check.Must(strconv.Unquote(importSpec.Path.Value)), modulePrefix)
			importedLayer := l.findLayer(directory)
			mayImportCLI := strings.HasPrefix(filePath, "cmd/") || layer == importedLayer
			switch {
			case !isInModule:
			case importedLayer == 0:
				violations = append(violations, fmt.Sprintf("%s imports %s, which is in no layer", filePath, directory))
			case importedLayer > layer:
				violations = append(violations, fmt.Sprintf("%s in layer %d imports %s in layer %d", filePath, layer, directory, importedLayer))
			case importedLayer == l.findLayer("internal/cli") && !mayImportCLI:
				violations = append(violations, fmt.Sprintf("%s is outside cmd and imports %s", filePath, directory))
			}
		}
		return nil
	}))
	return violations
}

func TestImports_FollowLayerOrder(t *testing.T) {
	for _, violation := range readLayerTable(t).findViolations(t, os.DirFS(testenv.ModuleRoot())) {
		t.Errorf("%s; see the package table in docs/architecture.md", violation)
	}
}

func TestLayerTable_ListsOnlyExistingDirectories(t *testing.T) {
	for name := range readLayerTable(t) {
		_, err := fs.Stat(os.DirFS(testenv.ModuleRoot()), strings.TrimSuffix(name, "/..."))
		check.NoError(t, err)
	}
}

func TestFindViolations_ReportsOnlyForbiddenImports(t *testing.T) {
	table := readLayerTable(t)
	for _, testCase := range []struct {
		filePath, importedDirectory string
		isViolation                 bool
	}{
		{"internal/store/new.go", "internal/engine", false},
		{"internal/gateway/new/new.go", "internal/gateway/body", false},
		{"internal/engine/new_test.go", "internal/store", false},
		{"cmd/worker/new.go", "internal/cli", false},
		{"internal/engine/new.go", "internal/store", true},
		{"internal/engine/new_windows.go", "internal/store", true},
		{"internal/gateway/body/new.go", "client", true},
		{"cmd/worker/new.go", "internal/testkit/check", true},
		{"internal/testkit/check/new.go", "internal/cli", true},
		{"pipeline/new.go", "internal/settingsstatus", true},
		{"internal/wire/new.go", "testdata/unlisted", true},
		{"internal/unlisted/new.go", "internal/wire", true},
	} {
		source := fmt.Appendf(nil, "package p\nimport %q\n", modulePrefix+testCase.importedDirectory)
		violations := table.findViolations(t, fstest.MapFS{testCase.filePath: {Data: source}})
		containsFilePath := func(violation string) bool { return strings.HasPrefix(violation, testCase.filePath) }
		if actual := slices.ContainsFunc(violations, containsFilePath); actual != testCase.isViolation {
			t.Errorf("%s importing %s: violation = %t, expected %t", testCase.filePath, testCase.importedDirectory, actual, testCase.isViolation)
		}
	}
}
