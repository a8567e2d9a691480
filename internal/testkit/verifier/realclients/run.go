package main

import (
	"context"
	"fmt"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/secateur/secateur/internal/testkit/fakeprovider"
	"github.com/secateur/secateur/internal/testkit/verifier"
)

const turnTimeout = 5 * time.Minute

// run runs the session and returns its problems. An error means that the setup, or writing the capture, failed.
func (s proxySession) run(opts options) (result verifier.Result, problems []string, err error) {
	dir := filepath.Join(opts.workDir, s.name)
	homeDir := filepath.Join(dir, "home")
	projectDir := filepath.Join(homeDir, "project")
	files := map[string]string{"tmp/.keep": ""}
	for logIndex := range logCount {
		files[formatLogPath("project", logIndex)] = buildLogText(logIndex)
	}
	if err := writeFiles(homeDir, files); err != nil {
		return result, nil, err
	}

	turns, subAgentReplies := s.driver.buildScenario(projectDir)
	model := &scriptedModel{subAgentReplies: subAgentReplies}
	recorder := &verifier.Recorder{Provider: &fakeprovider.Provider{Script: model.buildReply, Vendor: s.driver.vendor}, ProxyURL: "http://" + proxyAddress}
	upstream, recorderServer := httptest.NewServer(recorder.Provider), httptest.NewServer(recorder)
	defer upstream.Close()
	defer recorderServer.Close()
	proxyArgs := append([]string{"--context-window", "40000"}, includeIf(s.driver.urlFlag != "", s.driver.urlFlag, upstream.URL)...)
	stopProxy, err := startProxy(opts.secateurPath, dir, upstream.URL, fmt.Sprintf(`{mode: "cache-ttl", ttl: "%s", %s}`, cacheTTL, s.extraSettings), proxyArgs...)
	if err != nil {
		return result, nil, err
	}
	defer stopProxy()

	for turnIndex, turn := range turns {
		if turn.isAfterCacheExpiry {
			time.Sleep(cacheTTL + time.Second)
		}
		recorder.StartTurn(turnIndex)
		model.swapReplies(turn.replies)
		err := s.driver.runTurn(opts, agentEnvironment{homeDir, recorderServer.URL}, turn, filepath.Join(dir, fmt.Sprintf("turn-%d.log", turnIndex)))
		if unusedCount := model.swapReplies(nil); err == nil && unusedCount > 0 {
			err = fmt.Errorf("%d scripted replies were not requested", unusedCount)
		}
		if err != nil {
			problems = append(problems, fmt.Sprintf("turn %d did not finish: %v", turnIndex, err))
			break
		}
	}
	entries := recorder.ListEntries()
	result = verifier.Verify(entries)
	problems = append(problems, result.ListProblems(s.expected)...)
	// After a rejection an agent rewrites its history, so such a capture would not represent its normal behaviour.
	if s.hasCapture && opts.captureDir != "" && len(result.Violations) == 0 {
		err = writeCapture(filepath.Join(opts.captureDir, s.name+".jsonl.gz"), entries, homeDir, opts.modulesDir)
	}
	return result, problems, err
}

func (d agentDriver) runTurn(opts options, environment agentEnvironment, turn turn, logPath string) error {
	config := d.buildLaunchConfig(environment, turn)
	if err := writeFiles(environment.homeDir, config.files); err != nil {
		return err
	}
	logFile, err := os.Create(logPath)
	if err != nil {
		return err
	}
	defer logFile.Close()
	ctx, cancel := context.WithTimeout(context.Background(), turnTimeout)
	defer cancel()
	command := exec.CommandContext(ctx, filepath.Join(opts.modulesDir, d.program), config.args...)
	command.Dir, command.Stdout, command.Stderr = filepath.Join(environment.homeDir, "project"), logFile, logFile
	command.Env = append(config.env, buildBaseEnv(opts, environment.homeDir)...)
	return command.Run()
}

func buildBaseEnv(opts options, homeDir string) []string {
	return []string{"PATH=" + filepath.Dir(opts.nodePath) + ":/usr/bin:/bin", "TZ=UTC", "HOME=" + homeDir, "TMPDIR=" + homeDir + "/tmp"}
}

func writeFiles(dir string, files map[string]string) error {
	for name, text := range files {
		path := filepath.Join(dir, name)
		if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
			return err
		}
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			return err
		}
	}
	return nil
}
