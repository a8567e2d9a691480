package launcher

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
)

// An Agent is the user's command, with the arguments and environment variables that the launcher adds.
type Agent struct {
	launchConfig launchConfig
	program      string
	args         []string
	// envOverrides takes precedence over the environment of this process.
	envOverrides map[string]string
	// tempDir contains the files generated for the agent. It is "" until the first file is written.
	tempDir string
	// onClose, if not nil, saves the files that the agent wrote to tempDir.
	onClose func() error
}

// New returns an Agent for command, which is the program followed by its arguments.
func New(command []string) *Agent {
	return &Agent{launchConfig: findLaunchConfig(command[0]), program: command[0], args: slices.Clone(command[1:]), envOverrides: map[string]string{}}
}

// HasRecall reports whether the agent receives the recall tool, which changes the `tools` field of its requests.
func (a *Agent) HasRecall() bool { return a.launchConfig.hasMCP }

// Prepare declares the recall tool and points routes at the proxy. If proxyURL is "", routes must come from
// ResolveDirectRoutes.
func (a *Agent) Prepare(proxyURL string, routes []Route, recall RecallServer) error {
	if proxyURL != "" && len(routes) > 0 {
		routes, recall.url = slices.Clone(routes), proxyURL+"/mcp"
		for i := range routes {
			routes[i].agentBaseURL = proxyURL + routes[i].pathSuffix
		}
		a.exemptFromHTTPProxy(proxyURL)
	}
	if a.HasRecall() {
		maps.Copy(a.envOverrides, recall.Env)
	}
	return a.launchConfig.configureAgent(a, routes, recall)
}

// exemptFromHTTPProxy adds the host of proxyURL to NO_PROXY, because a corporate HTTP proxy cannot reach this machine's
// loopback interface.
func (a *Agent) exemptFromHTTPProxy(proxyURL string) {
	isSet := func(name string) bool { return a.getenv(name)+a.getenv(strings.ToLower(name)) != "" }
	if !slices.ContainsFunc([]string{"HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"}, isSet) {
		return
	}
	upperCaseList, lowerCaseList := a.getenv("NO_PROXY"), a.getenv("no_proxy")
	for name, hostLists := range map[string][]string{"NO_PROXY": {upperCaseList, lowerCaseList}, "no_proxy": {lowerCaseList, upperCaseList}} {
		if hostList := cmp.Or(hostLists...); hostList != "*" {
			a.setenv(name, strings.TrimPrefix(hostList+","+parseHostname(proxyURL), ","))
		}
	}
}

// Close removes the temporary directory. If saving the agent's files fails, Close keeps the directory, which has their
// only copy.
func (a *Agent) Close() error {
	if a.onClose != nil {
		if err := a.onClose(); err != nil {
			return fmt.Errorf("save the files that %s wrote, which remain in %s: %w", a.program, a.tempDir, err)
		}
	}
	return os.RemoveAll(a.tempDir)
}

func (a *Agent) getenv(name string) string {
	if value, found := a.envOverrides[name]; found {
		return value
	}
	return os.Getenv(name)
}

func (a *Agent) setenv(name, value string) { a.envOverrides[name] = value }

// buildEnvironment appends envOverrides to the process environment. For a duplicate name, os/exec uses the last value.
func (a *Agent) buildEnvironment() []string {
	environment := os.Environ()
	for name, value := range a.envOverrides {
		environment = append(environment, name+"="+value)
	}
	return environment
}

// writeTempFile creates a file that only the user can read and returns its path. The file exists until Close.
func (a *Agent) writeTempFile(name, text string) (path string, err error) {
	if a.tempDir == "" {
		if a.tempDir, err = os.MkdirTemp("", "secateur-run-"); err != nil {
			return "", err
		}
	}
	path = filepath.Join(a.tempDir, name)
	return path, os.WriteFile(path, []byte(text), 0o600)
}

// formatJSONArgument returns the value for a flag that accepts inline JSON or a path. On Windows it writes text to a
// file, because npm starts agents through a batch file, which corrupts quotes.
func (a *Agent) formatJSONArgument(name, text string) (string, error) {
	if runtime.GOOS == "windows" {
		return a.writeTempFile(name, text)
	}
	return text, nil
}

// A flagOccurrence is one flag with its value, at args[startIndex:endIndex].
type flagOccurrence struct {
	value                string
	startIndex, endIndex int
}

// findFlags returns the occurrences of a flag, under any of its names, that precede "--". The accepted forms are "NAME
// VALUE", "NAME=VALUE" and, for a short name such as -c, "-cVALUE".
func (a *Agent) findFlags(names ...string) (occurrences []flagOccurrence) {
	for i := 0; i < len(a.args) && a.args[i] != "--"; i++ {
		for _, name := range names {
			suffix, hasPrefix := strings.CutPrefix(a.args[i], name)
			isShort := len(name) == 2
			switch {
			case !hasPrefix:
				continue
			case suffix == "" && i+1 < len(a.args):
				occurrences = append(occurrences, flagOccurrence{a.args[i+1], i, i + 2})
				i++
			case strings.HasPrefix(suffix, "="), isShort && suffix != "":
				occurrences = append(occurrences, flagOccurrence{strings.TrimPrefix(suffix, "="), i, i + 1})
			default:
				continue
			}
			break
		}
	}
	return occurrences
}

// findLastFlag returns the last occurrence of a flag, which is the effective one, or the zero value if the flag is
// absent.
func (a *Agent) findLastFlag(names ...string) flagOccurrence {
	if occurrences := a.findFlags(names...); len(occurrences) > 0 {
		return occurrences[len(occurrences)-1]
	}
	return flagOccurrence{}
}
