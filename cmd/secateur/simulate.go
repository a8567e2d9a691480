package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/secateur/secateur/internal/agentlog"
	"github.com/secateur/secateur/internal/report"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/settings/configfile"
	"github.com/secateur/secateur/internal/simulate"
	"github.com/secateur/secateur/internal/textfmt"
	"github.com/secateur/secateur/internal/usageerr"
	"github.com/secateur/secateur/internal/wire"
)

type simulateFlags struct {
	cacheTTL, configPath, htmlPath string
	readPrice                      float64
	keepLastAssistants             int
	asJSON, isSubscription         bool
}

func newSimulateCommand() *cobra.Command {
	var flagValues simulateFlags
	cmd := &cobra.Command{
		Use:   "simulate [FILE|DIR...]",
		Short: "Show what each policy would have saved on recorded sessions",
		Long: `Replay recorded sessions through the pruning pipeline and a model of the prompt cache. Show their
input cost without pruning, and what cache-ttl, payback and auto would have saved: both gross, and net
of refetching pruned results that the agent needs later. No server is required, and no log is modified.

Supported inputs are the logs of Claude Code, Codex, opencode, Gemini CLI, Qwen Code, pi and OpenClaw, and
message histories; plain, gzip or zstd. With no argument, those agents' default log directories are searched.`,
		Example: `  secateur simulate
  secateur simulate ~/.claude/projects
  secateur simulate ~/.openclaw/agents --cache-ttl 1h --html savings.html`,
		RunE: flagValues.runSimulation,
	}
	flags := cmd.Flags()
	flags.StringVar(&flagValues.cacheTTL, "cache-ttl", "", "the cache `TTL`, 5m or 1h, which also sets the cache write price and the policies' ttl (default: as recorded)")
	flags.Float64Var(&flagValues.readPrice, "read-price", 0, "price of a cache read as a `multiple` of the input price, such as 0.1 (default: the model's)")
	flags.IntVar(&flagValues.keepLastAssistants, "keep", 0, "protect the last `N` assistant messages from pruning (default: the policy's value)")
	flags.BoolVar(&flagValues.isSubscription, "subscription", false, "simulate a subscription login, for which auto does not change the agent's cache TTLs")
	flags.StringVar(&flagValues.configPath, "config", "", "settings `file`, as for a worker; its mode and side are ignored")
	flags.BoolVar(&flagValues.asJSON, "json", false, "print JSON instead of a table")
	flags.StringVar(&flagValues.htmlPath, "html", "", "also write an HTML report with charts to this `file`")
	return cmd
}

func (f *simulateFlags) runSimulation(cmd *cobra.Command, paths []string) error {
	options, err := f.buildOptions(cmd)
	if err != nil {
		return err
	}
	if len(paths) == 0 {
		if paths = findDefaultLogs(cmd.ErrOrStderr()); len(paths) == 0 {
			return usageerr.Errorf("found no agent logs in the default directories; name a log or a directory of logs, for example: %s ~/.claude/projects", cmd.CommandPath())
		}
	}
	result, err := simulate.Run(cmd.Context(), paths, options)
	if err != nil {
		return err
	}
	for _, errorText := range result.Errors {
		fmt.Fprintln(cmd.ErrOrStderr(), "skipped:", textfmt.EscapeLine(errorText))
	}
	if len(result.Sessions) == 0 {
		return errors.New("no session could be simulated")
	}
	writeReport := report.WriteSimulationText
	if f.asJSON {
		writeReport = report.WriteSimulationJSON
	}
	if err := writeReport(cmd.OutOrStdout(), result); err != nil || f.htmlPath == "" {
		return err
	}
	if err := writeHTMLReport(f.htmlPath, result); err != nil {
		return fmt.Errorf("--html: %w", err)
	}
	fmt.Fprintln(cmd.ErrOrStderr(), "Charts are in", textfmt.EscapeLine(f.htmlPath))
	return nil
}

func findDefaultLogs(stderr io.Writer) (files []string) {
	directories, searchErrors := agentlog.FindDefaultLogDirectories()
	for _, directory := range directories {
		fmt.Fprintf(stderr, "Found %s of %s in %s\n", textfmt.FormatCount(len(directory.Files), "log"), directory.Agent, textfmt.EscapeLine(directory.Dir))
		files = append(files, directory.Files...)
	}
	for _, searchErr := range searchErrors {
		fmt.Fprintln(stderr, "skipped:", textfmt.EscapeLine(searchErr.Error()))
	}
	return files
}

func (f *simulateFlags) buildOptions(cmd *cobra.Command) (options simulate.Options, err error) {
	options = simulate.Options{CacheTTL: wire.Duration(f.cacheTTL), IsSubscription: f.isSubscription, IncludePoints: f.htmlPath != "", OnProgress: newProgressPrinter(cmd.ErrOrStderr())}
	if err := settings.CheckChoice("--cache-ttl", f.cacheTTL, "5m", "1h"); err != nil {
		return options, usageerr.Errorf("%w", err)
	}
	if cmd.Flags().Changed("read-price") {
		if options.ReadPrice = &f.readPrice; !(0 <= f.readPrice && f.readPrice <= 1) {
			return options, usageerr.Errorf("--read-price is %v; expected a multiple of the input price from 0 to 1, such as 0.1", f.readPrice)
		}
	}
	if cmd.Flags().Changed("keep") {
		if options.KeepLastAssistants = &f.keepLastAssistants; f.keepLastAssistants < 1 || f.keepLastAssistants > wire.MaxHistoryMessages {
			return options, usageerr.Errorf("--keep is %d; expected a value from 1 to %d", f.keepLastAssistants, wire.MaxHistoryMessages)
		}
	}
	// With `--html *.jsonl`, the shell passes the first log as the output path, which would overwrite that log.
	info, err := os.Stat(f.htmlPath)
	isNonEmptyFile := err == nil && info.Size() > 0
	hasHTMLExtension := strings.HasPrefix(strings.ToLower(filepath.Ext(f.htmlPath)), ".htm")
	if isNonEmptyFile && !hasHTMLExtension {
		return options, usageerr.Errorf("--html would overwrite %s, which is not an HTML file; use a name such as savings.html", f.htmlPath)
	}
	options.Defaults, err = configfile.Load(f.configPath)
	return options, err
}

// newProgressPrinter returns a progress callback. If w is a terminal, the callback rewrites a single line; otherwise it
// prints at most one line per second.
func newProgressPrinter(w io.Writer) func(doneCount, totalCount int) {
	var lastPrintTime time.Time
	return func(doneCount, totalCount int) {
		switch isTerminal := textfmt.IsTerminal(w); {
		case isTerminal && doneCount == totalCount:
			fmt.Fprint(w, "\r\x1b[K")
		case isTerminal:
			fmt.Fprintf(w, "\rSimulating log %d of %d", doneCount+1, totalCount)
		case doneCount < totalCount && time.Since(lastPrintTime) >= time.Second:
			fmt.Fprintf(w, "Simulating log %d of %d\n", doneCount+1, totalCount)
			lastPrintTime = time.Now()
		}
	}
}

func writeHTMLReport(path string, result *simulate.Result) error {
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	return errors.Join(report.WriteSimulationHTML(file, result), file.Close())
}
