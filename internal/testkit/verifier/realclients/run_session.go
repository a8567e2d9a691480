package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/secateur/secateur/internal/testkit/fakeprovider"
	"github.com/secateur/secateur/internal/testkit/verifier"
)

// A session this short has a round only with a small context window and without the cost limit.
const runWindowTokens, runSettings = "30000", "{guard: false}"

// runSession runs an agent under `secateur run`, and then resumes it. No verifier.Recorder can be placed between the
// agent and that proxy, so the session is verified from the provider's exchanges alone.
type runSession struct {
	runAgent
	// startsWithoutProxy runs the first turn without Secateur.
	startsWithoutProxy bool

	mu sync.Mutex
	// steps is the queue of functions that produce the model's next tool calls.
	steps []func(fakeprovider.Request) fakeprovider.Call
}

func (s *runSession) buildReply(request fakeprovider.Request) fakeprovider.Reply {
	if reply, isModelChoice := buildModelChoiceReply(request); isModelChoice {
		return reply
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if !request.HasTools || len(s.steps) == 0 {
		return fakeprovider.Reply{Text: finalReplyText}
	}
	nextCall := s.steps[0](request)
	s.steps = s.steps[1:]
	return fakeprovider.Reply{Thinking: verifier.ThinkingText, Calls: []fakeprovider.Call{nextCall}}
}

func (s *runSession) enqueueCalls(calls ...fakeprovider.Call) {
	for _, call := range calls {
		s.steps = append(s.steps, func(fakeprovider.Request) fakeprovider.Call { return call })
	}
}

var stubHandlePattern = regexp.MustCompile(`recall\(\\"([\w-]{12,})\\"\)\]`)

// recallFirstLog returns a recall call with the stub's handle, or with the log's path if the provider has cleared the
// result.
func (s *runSession) recallFirstLog(request fakeprovider.Request) fakeprovider.Call {
	if match := stubHandlePattern.FindSubmatch(request.Body); match != nil {
		return s.newMCPCall("secateur", "recall", fmt.Sprintf(`{"id":%q}`, match[1]))
	}
	return s.newMCPCall("secateur", "recall", `{"query":"project/0.log"}`)
}

func (s *runSession) run(opts options, name string) (summary string, problems []string, err error) {
	dir := filepath.Join(opts.workDir, name)
	homeDir := filepath.Join(dir, "home")
	provider := &fakeprovider.Provider{Script: s.buildReply, Vendor: s.vendor}
	upstream := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Upgrade") != "" {
			w.WriteHeader(http.StatusUpgradeRequired)
			return
		}
		provider.ServeHTTP(w, r)
	}))
	defer upstream.Close()
	settingsFiles := s.buildSettingsFiles(upstream.URL, opts.nodePath, filepath.Join(homeDir, "own.cjs"))
	files := map[string]string{"tmp/.keep": "", "own.cjs": userMCPServerScript, "pruning.json5": runSettings}
	for logIndex := range logCount {
		files[formatLogPath("project", logIndex)] = buildLogText(logIndex)
	}
	program := filepath.Join(homeDir, strings.Split(s.name, "-")[0]) // The program's name selects the launch configuration.
	if err := errors.Join(writeFiles(homeDir, files), writeFiles(homeDir, settingsFiles), os.Symlink(filepath.Join(opts.modulesDir, s.program), program)); err != nil {
		return "", nil, err
	}
	ctx, cancel := context.WithTimeout(context.Background(), 2*turnTimeout)
	defer cancel()
	logFile, err := os.Create(filepath.Join(dir, "turns.log"))
	if err != nil {
		return "", nil, err
	}
	defer logFile.Close()
	runArgs := []string{opts.secateurPath, "run", "--config", filepath.Join(homeDir, "pruning.json5"), "--context-window", runWindowTokens, "--deadline", "20s", "--log-level", "debug", "--"}
	newCommand := func(env []string, args ...string) *exec.Cmd {
		cmd := exec.CommandContext(ctx, args[0], args[1:]...)
		cmd.Dir, cmd.Stdout, cmd.Stderr, cmd.Env = filepath.Join(homeDir, "project"), logFile, logFile, append(env, buildBaseEnv(opts, homeDir)...)
		return cmd
	}
	readLog := func(logIndex int) fakeprovider.Call {
		return s.newReadCall(formatLogPath(filepath.Join(homeDir, "project"), logIndex))
	}

	// A second `secateur run` starts the pool, and is killed during the agent's second turn.
	poolOwner := newCommand(nil, append(slices.Clone(runArgs), "sleep", "600")...)
	if err := poolOwner.Start(); err != nil {
		return "", nil, err
	}
	killPoolOwner := sync.OnceFunc(func() { _, _ = poolOwner.Process.Kill(), poolOwner.Wait() })
	defer killPoolOwner()
	for turnIndex, prompt := range []string{taskPrompt, followUpPrompt} {
		config := s.buildRunLaunchConfig(upstream.URL, turn{prompt: prompt, isResume: turnIndex > 0})
		args := slices.Concat(includeIf(turnIndex > 0 || !s.startsWithoutProxy, runArgs...), []string{program}, config.args)
		if turnIndex == 0 {
			s.enqueueCalls(readLog(0), readLog(1), readLog(2), readLog(3), readLog(4), readLog(5))
		} else {
			s.steps = append(s.steps, func(fakeprovider.Request) fakeprovider.Call { killPoolOwner(); return readLog(6) })
			if s.newMCPCall != nil {
				s.enqueueCalls(s.newMCPCall("own", "greet", "{}"))
			}
			if s.newMCPCall != nil && !s.startsWithoutProxy {
				s.steps = append(s.steps, s.recallFirstLog)
			}
		}
		if err := newCommand(config.env, args...).Run(); err != nil || len(s.steps) > 0 {
			problems = append(problems, fmt.Sprintf("turn %d ended with %d scripted tool calls remaining: %v", turnIndex, len(s.steps), err))
			break
		}
	}
	for name, text := range settingsFiles {
		if currentText, _ := os.ReadFile(filepath.Join(homeDir, name)); string(currentText) != text {
			problems = append(problems, "settings file "+name+" was modified")
		}
	}
	summary, exchangeProblems := s.verifyExchanges(provider.Exchanges())
	return summary, append(problems, exchangeProblems...), nil
}
