//go:build unix

package cluster

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/secateur/secateur/integration/cluster/internal/checker"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
)

// TestChecker_DetectsEachMutant repeats the short fault run with one safeguard removed from the product. A build overlay
// substitutes the mutated copy of the source file.
func TestChecker_DetectsEachMutant(t *testing.T) {
	skipUnlessLong(t)
	for _, mutant := range []struct {
		name, file, oldText, newText string
		expectedRule                 checker.Rule
	}{
		{"no compare-and-set", "internal/store/append.go", "jetstream.ExpectedLastSubjSeqHeader:", `"Ignored-" + jetstream.ExpectedLastSubjSeqHeader:`, checker.RuleReplay},
		{"no fallback", "client/view.go", "diff.remapEdits()", "nil", checker.RuleStablePrefix},
		{"no recovery", "internal/proxy/recovery.go", "!isRejection(response) {\n\t\treturn response", "true {\n\t\treturn response", checker.RuleNoFailures},
		{"unreported losses", "internal/store/loss.go", "watcher == nil {", "watcher == nil || loss.Kind != LostBucket {", checker.RuleLossReported},
	} {
		t.Run(mutant.name, func(t *testing.T) {
			dir, originalPath := t.TempDir(), filepath.Join(testenv.ModuleRoot(), mutant.file)
			source, err := os.ReadFile(originalPath)
			check.NoError(t, err)
			if matchCount := strings.Count(string(source), mutant.oldText); matchCount != 1 {
				t.Fatalf("%s contains %q %d times, expected once", mutant.file, mutant.oldText, matchCount)
			}
			mutatedPath, overlayPath := filepath.Join(dir, "changed.go"), filepath.Join(dir, "overlay.json")
			check.NoError(t, os.WriteFile(mutatedPath, []byte(strings.Replace(string(source), mutant.oldText, mutant.newText, 1)), 0o600))
			overlayJSON, err := json.Marshal(map[string]map[string]string{"Replace": {originalPath: mutatedPath}})
			check.NoError(t, err)
			check.NoError(t, os.WriteFile(overlayPath, overlayJSON, 0o600))

			command := exec.Command("go", "test", "-count=1", "-run=^TestShortFaultRun_/server", ".")
			// GOFLAGS, unlike a flag, also applies when the test builds the programs.
			command.Env = append(os.Environ(), "GOFLAGS="+os.Getenv("GOFLAGS")+" -overlay="+overlayPath)
			output, err := command.CombinedOutput()
			violation := regexp.MustCompile("violation of " + string(mutant.expectedRule) + ".*").Find(output)
			if err == nil || violation == nil {
				t.Fatalf("go test output has no violation of %s, expected one:\n%s", mutant.expectedRule, output)
			}
			t.Logf("%s\n%s", violation, regexp.MustCompile(`violations: .*`).Find(output))
		})
	}
}
