package agentlog

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
)

// LogDirectory is a directory in which an agent stores its logs on this machine.
type LogDirectory struct {
	Agent, Dir string
	Files      []string
}

// FindDefaultLogDirectories returns the agents' log directories that contain logs, using each agent's default path or
// the environment variable that overrides it.
func FindDefaultLogDirectories() (directories []LogDirectory, errs []error) {
	homeDir, _ := os.UserHomeDir() // without a home directory, only the environment variables apply
	resolveBaseDir := func(envName string, defaultPath ...string) string {
		if homeDir == "" {
			return os.Getenv(envName)
		}
		return cmp.Or(os.Getenv(envName), filepath.Join(homeDir, filepath.Join(defaultPath...)))
	}
	for _, layout := range []struct {
		agent, baseDir, dir string
		// pattern is a glob that separates the logs from other state in dir.
		pattern string
	}{
		{"Claude Code", resolveBaseDir("CLAUDE_CONFIG_DIR", ".claude"), "projects", "."},
		{"Codex", resolveBaseDir("CODEX_HOME", ".codex"), "", "*sessions"},
		{"opencode", resolveBaseDir("XDG_DATA_HOME", ".local", "share"), "opencode", "opencode*.db"},
		{"Gemini CLI", resolveBaseDir("GEMINI_CLI_HOME"), ".gemini/tmp", "*/chats"},
		{"Qwen Code", resolveBaseDir("QWEN_HOME", ".qwen"), "projects", "*/chats"},
		{"pi", resolveBaseDir("PI_CODING_AGENT_DIR", ".pi", "agent"), "sessions", "."},
		{"OpenClaw", resolveBaseDir("OPENCLAW_STATE_DIR", ".openclaw"), "agents", "."},
	} {
		if layout.baseDir == "" {
			continue
		}
		directory := LogDirectory{Agent: layout.agent, Dir: filepath.Join(layout.baseDir, layout.dir)}
		matches, _ := fs.Glob(os.DirFS(directory.Dir), layout.pattern) // the patterns are well-formed
		for _, match := range matches {
			files, findErrs := Find(filepath.Join(directory.Dir, match))
			directory.Files = append(directory.Files, files...)
			errs = append(errs, slices.DeleteFunc(findErrs, func(err error) bool { return errors.Is(err, errNoLogs) })...)
		}
		if directory.Files != nil {
			directories = append(directories, directory)
		}
	}
	return directories, errs
}
