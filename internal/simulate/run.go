package simulate

import (
	"context"
	"encoding/json/jsontext"
	"fmt"
	"os"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/secateur/secateur/internal/agentlog"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/wire"
)

// maxConcurrentLogs limits memory use, because each log is fully in memory during its replay.
const maxConcurrentLogs = 2

// logResult is the simulation result of one log file.
type logResult struct {
	sessions []Session
	errs     []error
	// pipedSessions retains the parsed log if the file is not a regular file and so cannot be read again.
	pipedSessions []agentlog.Session
}

// Run simulates the logs in paths, which are files or directories. An unreadable log is reported in Result.Errors.
func Run(ctx context.Context, paths []string, options Options) (*Result, error) {
	files, errs := agentlog.Find(paths...)
	logs := replayLogs(ctx, files, &options)
	excludeDuplicates(ctx, files, logs, &options)
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	var agentSessions []Session
	for _, log := range logs {
		agentSessions, errs = append(agentSessions, log.sessions...), append(errs, log.errs...)
	}
	result := &Result{Sessions: nestSubAgents(agentSessions), Assumptions: options.listAssumptions()}
	for _, err := range errs {
		result.Errors = append(result.Errors, err.Error())
	}
	for i := range result.Sessions {
		result.Total.Add(result.Sessions[i].Totals)
	}
	result.DistributionByMode = map[string]SavingDistribution{}
	for _, mode := range Modes {
		result.DistributionByMode[mode.Name] = computeDistribution(result.Sessions, mode)
	}
	return result, result.recommendSettings(&options)
}

func computeDistribution(sessions []Session, policy Policy) SavingDistribution {
	savings := policy.ListNetSavings(sessions)
	if len(savings) == 0 {
		return SavingDistribution{}
	}
	slices.Sort(savings)
	computeLossShare := func(threshold float64) float64 {
		count, _ := slices.BinarySearch(savings, -threshold)
		return float64(count) / float64(len(savings))
	}
	return SavingDistribution{Median: (savings[(len(savings)-1)/2] + savings[len(savings)/2]) / 2, Minimum: savings[0], Over2PercentShare: computeLossShare(0.02), Over5PercentShare: computeLossShare(0.05)}
}

func replayLogs(ctx context.Context, files []string, options *Options) []logResult {
	var mu sync.Mutex
	completedCount := 0
	reportProgress := func(increment int) {
		mu.Lock()
		defer mu.Unlock()
		if completedCount += increment; options.OnProgress != nil {
			options.OnProgress(completedCount, len(files))
		}
	}
	reportProgress(0)
	logs := make([]logResult, len(files))
	var group errgroup.Group
	group.SetLimit(maxConcurrentLogs)
	for i := 0; i < len(files) && ctx.Err() == nil; i++ {
		group.Go(func() error {
			logs[i] = replayLog(ctx, files[i], options)
			reportProgress(1)
			return nil
		})
	}
	_ = group.Wait() // errors are recorded in logs
	return logs
}

func replayLog(ctx context.Context, path string, options *Options) (log logResult) {
	sessions, err := agentlog.Read(path)
	if err != nil {
		return logResult{errs: []error{err}}
	}
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		log.pipedSessions = sessions
	}
	for i := range sessions {
		switch session, err := Replay(ctx, &sessions[i], options); {
		case err != nil:
			log.errs = append(log.errs, fmt.Errorf("%s: %w", sessions[i].Name, err))
		case session.RequestCount == 0:
			log.errs = append(log.errs, fmt.Errorf("%s: every model request in the log failed", session.Name))
		default:
			log.sessions = append(log.sessions, session)
		}
	}
	return log
}

// nestSubAgents adds each sub-agent to its parent session, because users regard both as one session. A sub-agent whose
// parent is missing becomes a top-level session.
func nestSubAgents(agentSessions []Session) []Session {
	var sessions []Session
	indexByName := map[string]int{}
	for _, agent := range agentSessions {
		if agent.parentName == "" {
			indexByName[agent.Name] = len(sessions)
			sessions = append(sessions, agent)
		}
	}
	for _, agent := range agentSessions {
		if agent.parentName == "" {
			continue
		}
		if index, found := indexByName[agent.parentName]; found {
			parent := &sessions[index]
			parent.Add(agent.Totals)
			parent.BindsThinking = parent.BindsThinking || agent.BindsThinking
			parent.SubAgents = append(parent.SubAgents, agent)
			continue
		}
		agent.Notes = append(agent.Notes, "a sub-agent whose main session is not among the logs")
		sessions = append(sessions, agent)
	}
	return sessions
}

// recommendSettings sets r.BestMode to the mode with the lowest net cost, and r.Settings to the settings file for that
// mode.
func (r *Result) recommendSettings(options *Options) (err error) {
	r.BestMode = settings.ModeOff
	// A saving within floating-point error does not count.
	minCost := r.Total.Baseline.Cost * (1 - 1e-9)
	for _, mode := range Modes {
		if cost := mode.selectTotals(&r.Total).NetCost; cost < minCost {
			r.BestMode, minCost = mode.Name, cost
		}
	}
	recommendedSettings := options.buildSettings(r.BestMode)
	if !slices.ContainsFunc(r.Sessions, func(session Session) bool { return session.BindsThinking }) {
		recommendedSettings.BoundThinking = options.Defaults.BoundThinking
	}
	r.Settings, err = wire.JSON.Marshal(struct {
		wire.Config
		Models settings.Table `json:"modelTable,omitempty"`
	}{recommendedSettings.Config, recommendedSettings.Models})
	if err != nil {
		return err
	}
	// Sorted keys make the output deterministic.
	return r.Settings.Indent(jsontext.WithIndent("  "), jsontext.ReorderRawObjects(true))
}
