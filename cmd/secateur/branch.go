package main

import (
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/pipeline"
)

// branchFlag is the --branch flag, which selects one branch of a session.
type branchFlag struct {
	cmd      *cobra.Command
	branchID *uint64
}

func addBranchFlag(cmd *cobra.Command) branchFlag {
	return branchFlag{cmd, cmd.Flags().Uint64("branch", 0, "`number` of the branch (default: the most recently used branch)")}
}

func (f branchFlag) summarizeSelectedBranch(sessionID string, state *pipeline.State) (pipeline.Summary, error) {
	if !f.cmd.Flags().Changed("branch") {
		return state.Summarize(), nil
	}
	summary, found := state.SummarizeBranch(*f.branchID)
	if !found {
		return summary, fmt.Errorf("session %q has no branch %d; `secateur session` lists its branches", sessionID, *f.branchID)
	}
	return summary, nil
}

func containsMessage(state *pipeline.State, digest wire.Digest) bool {
	for _, branch := range state.Summarize().Branches {
		if digests, _ := state.ListBranchDigests(branch.ID); slices.Contains(digests, digest) {
			return true
		}
	}
	return false
}
