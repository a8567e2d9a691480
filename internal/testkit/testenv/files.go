// Package testenv locates test data and optional tools, and builds and runs the programs in cmd. Process is a running
// program whose output a test can wait for.
package testenv

import (
	"compress/gzip"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"testing"
)

// ModuleRoot returns the directory that contains go.mod.
func ModuleRoot() string {
	_, sourcePath, _, _ := runtime.Caller(0)
	return filepath.Join(filepath.Dir(sourcePath), "..", "..", "..")
}

// FindTestdata returns the path of a file in the module's testdata directory.
func FindTestdata(t testing.TB, name string) string {
	t.Helper()
	path := filepath.Join(ModuleRoot(), "testdata", name)
	if _, err := os.Stat(path); err != nil {
		t.Fatal(err)
	}
	return path
}

// FindCorpusFile returns the path of a file in the corpus directory ../shared, which is outside the repository because
// it may not be redistributed. It skips the test if the file does not exist.
func FindCorpusFile(t testing.TB, name string) string {
	t.Helper()
	path := filepath.Join(ModuleRoot(), "..", "shared", name)
	if _, err := os.Stat(path); err != nil {
		SkipMissing(t, err)
	}
	return path
}

// FindTool returns the path of a program that .ci/run installs. It skips the test if the program is not on the PATH.
func FindTool(t testing.TB, name string) string {
	t.Helper()
	path, err := exec.LookPath(name)
	if err != nil {
		SkipMissing(t, err)
	}
	return path
}

// SkipMissing skips a test that lacks an optional prerequisite. If SECATEUR_TEST_ALL is set, as it is in CI, it fails
// the test instead.
func SkipMissing(t testing.TB, cause error) {
	t.Helper()
	if os.Getenv("SECATEUR_TEST_ALL") != "" {
		t.Fatalf("SECATEUR_TEST_ALL is set and a prerequisite is missing: %v", cause)
	}
	t.Skip(cause)
}

// ReadGzipJSONLines decodes a gzipped JSON Lines file.
func ReadGzipJSONLines[Row any](t testing.TB, path string) []Row {
	t.Helper()
	file, err := os.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	gzipReader, err := gzip.NewReader(file)
	if err != nil {
		t.Fatal(err)
	}
	var rows []Row
	for decoder := json.NewDecoder(gzipReader); decoder.More(); {
		var row Row
		if err := decoder.Decode(&row); err != nil {
			t.Fatalf("decode row of %s: %v", path, err)
		}
		rows = append(rows, row)
	}
	return rows
}
