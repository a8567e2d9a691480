//go:build unix

package launcher_test

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
)

func fetchPage(address string) string {
	response, err := http.Get(address)
	if err != nil {
		panic(err)
	}
	defer response.Body.Close()
	return fmt.Sprint(response.StatusCode, " ", string(check.Must(io.ReadAll(response.Body))))
}

func TestDashboard_RequiresSecretPath(t *testing.T) {
	t.Parallel()
	fixture := newUserFixture(t)
	run := fixture.startRun("--anthropic-url", fixture.upstreamURL, "claude")
	run.postMessages("my-session", buildConversation(1))
	dashboardProcess := testenv.StartCommand(t, fixture.buildCommand("dashboard", "--listen", "127.0.0.1:0", "--run-pool", filepath.Join(fixture.homeDir, "secateur", "data")))
	testenv.WaitUntil(t, "the command prints its address", func() bool { return strings.HasSuffix(dashboardProcess.Stdout(), "/\n") })
	for _, output := range []string{run.readStderr(), dashboardProcess.Stdout()} {
		submatches := regexp.MustCompile(`(http://127\.0\.0\.1:\d+/)(\w{26})/\n`).FindStringSubmatch(output)
		if submatches == nil {
			t.Fatalf("expected a dashboard URL with a secret path in:\n%s", output)
		}
		origin, secret := submatches[1], submatches[2]
		assertContains(t, fetchPage(origin+secret+"/sessions"), "200 ", "my-session")
		assertContains(t, fetchPage(origin+"sessions"), "403 This dashboard is private")
		logsAndAgentInput := fmt.Sprint(run.Args, run.Env, dashboardProcess.Stderr(), string(check.Must(os.ReadFile(filepath.Join(fixture.homeDir, "secateur", "run.log")))))
		check.Equal(t, "secret appears in a log or the agent's arguments or environment", strings.Contains(logsAndAgentInput, secret), false)
	}
	check.Equal(t, "exit code", dashboardProcess.Stop(), 0)

	check.Equal(t, "stderr mentions a disabled dashboard", strings.Contains(fixture.startRun("--dashboard-listen=", "other").readStderr(), "dashboard"), false)
	portConflictRun := fixture.startRun("--dashboard-listen", strings.TrimPrefix(fixture.upstreamURL, "http://"), "other")
	assertContains(t, portConflictRun.readStderr(), "mode auto through", "this run has no dashboard")
}
