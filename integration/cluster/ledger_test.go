//go:build unix

package cluster

import (
	"time"

	"github.com/secateur/secateur/integration/cluster/internal/checker"
	"github.com/secateur/secateur/internal/ledger"
	"github.com/secateur/secateur/internal/rollup"
)

// readLedger reads each request's entry, and the totals that `secateur savings` shows.
func (f *faultFixture) readLedger(reader *rollup.Reader, sessions []*session) {
	f.retryForEachSession(sessions, "read the ledger's entries", func(agentSession *session) error {
		entries, err := reader.ReadRequests(f.t.Context(), agentSession.poolID, "")
		agentSession.LedgerEntries = nil
		for i := range entries {
			agentSession.LedgerEntries = append(agentSession.LedgerEntries, checker.LedgerEntry{RequestedAt: time.UnixMilli(entries[i].FirstRequestMs), Usage: convertCounts(&entries[i].Counts)})
		}
		return err
	})
	var fullLedger *rollup.Ledger
	retryUntilSuccess(f.t, "read the ledger's totals", func() (err error) {
		fullLedger, err = reader.Read(f.t.Context(), rollup.Filter{})
		return err
	})
	totalBySession := map[string]checker.Usage{}
	for _, sessionTotal := range fullLedger.ListSessions("") {
		totalBySession[sessionTotal.Session] = convertCounts(&sessionTotal.Counts)
	}
	for _, agentSession := range sessions {
		agentSession.LedgerTotal = totalBySession[agentSession.poolID]
	}
}

func convertCounts(counts *ledger.Counts) checker.Usage {
	return checker.Usage{
		RequestCount: counts.RequestCount, CostUSD: counts.Cost,
		PromptTokens: counts.PromptTokens, ReadTokens: counts.ReadTokens, WriteTokens: counts.WriteTokens, LongWriteTokens: counts.LongWriteTokens, OutputTokens: counts.OutputTokens,
	}
}
