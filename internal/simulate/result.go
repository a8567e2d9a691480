// Package simulate replays recorded sessions through the pipeline and a model of the prompt cache, and computes their
// input cost under each Policy. Run takes Options and returns a Result with the Totals of each Session.
package simulate

import (
	"encoding/json/jsontext"
)

// Result is the result of Run. `secateur simulate --json` prints its JSON encoding.
type Result struct {
	Total    Totals    `json:"total"`
	Sessions []Session `json:"sessions"`
	// Errors has one message, with the cause, for each path that produced no session.
	Errors []string `json:"problems"`
	// DistributionByMode holds the distribution of the sessions' net savings under each mode.
	DistributionByMode map[string]SavingDistribution `json:"spread"`
	// BestMode is the mode with the lowest total net cost, or "off" if no mode has a saving.
	BestMode string `json:"best"`
	// Settings is a settings file that configures BestMode as simulated.
	Settings    jsontext.Value `json:"settings"`
	Assumptions []string       `json:"assumptions"`
}

// Totals holds the counts and costs of one or more sessions.
type Totals struct {
	RequestCount int `json:"requests"`
	// PauseCount counts the requests that started after the cache had expired.
	PauseCount     int                  `json:"pauses"`
	Baseline       CostTotals           `json:"none"`
	CacheTTL       CostTotals           `json:"cache-ttl"`
	Payback        CostTotals           `json:"payback"`
	Auto           CostTotals           `json:"auto"`
	ServerClearing ServerClearingTotals `json:"openclawServerSide"`
	RecordedUsage  RecordedUsage        `json:"recorded"`
}

// ServerClearingTotals estimates Anthropic's server-side clearing with OpenClaw's settings, under both interpretations
// of Anthropic's documentation.
type ServerClearingTotals struct {
	// RequestCount counts the requests to Anthropic models. Other requests are billed unpruned.
	RequestCount int `json:"requests"`
	// Sticky assumes that a clearing persists until the cleared prompt reaches the trigger again. Sliding assumes that
	// each request is cleared independently.
	Sticky  CostTotals `json:"sticky"`
	Sliding CostTotals `json:"sliding"`
}

// SavingDistribution summarizes the net savings of sessions, with equal weight per session.
type SavingDistribution struct {
	Median  float64 `json:"median"`
	Minimum float64 `json:"worst"`
	// Over2PercentShare and Over5PercentShare are the fractions of sessions whose net cost exceeds the baseline cost by
	// more than 2% and 5%.
	Over2PercentShare float64 `json:"over2PercentDearer"`
	Over5PercentShare float64 `json:"over5PercentDearer"`
}

// CostTotals holds the input cost and token counts under one policy.
type CostTotals struct {
	// Cost is in US dollars. Cost, RoundCount and the token counts assume that the agent behaves as recorded.
	Cost float64 `json:"cost"`
	// Saving is the saved fraction of the baseline cost, and can be negative.
	Saving float64 `json:"saving"`
	// NetCost and NetSaving assume that the agent recalls missing results. MissCount counts the replies that needed a
	// recall.
	NetCost     float64 `json:"netCost"`
	NetSaving   float64 `json:"netSaving"`
	MissCount   int     `json:"misses"`
	RoundCount  int     `json:"rounds"`
	PeakTokens  int64   `json:"peakTokens"`
	ReadTokens  int64   `json:"readTokens"`
	WriteTokens int64   `json:"writeTokens"`
}

// RecordedUsage compares the simulated cost with the recorded cost, over the requests with recorded usage.
type RecordedUsage struct {
	RequestCount int `json:"requests"`
	// Cost is the cost recorded in the log or, if absent, the recorded token counts at the model table's prices.
	Cost float64 `json:"cost"`
	// SimulatedCost is the simulated baseline cost of the same requests.
	SimulatedCost float64 `json:"simulatedCost"`
}

// Session is the simulation result of one conversation. Its Totals include the sub-agents.
type Session struct {
	Name   string   `json:"name"`
	Source string   `json:"source"`
	Models []string `json:"models"`
	// LastCacheTTL is the cache TTL of the last request, such as "5m".
	LastCacheTTL string `json:"cacheLifetime"`
	// BindsThinking reports that a model of the session binds its thinking to the history.
	BindsThinking bool `json:"bindsThinking"`
	Totals
	// StubTotals lists, per tool, the results that payback replaced in this agent's history, in descending order of
	// tokens.
	StubTotals []StubTotals `json:"stubbed"`
	Notes      []string     `json:"notes"`
	SubAgents  []Session    `json:"subAgents,omitempty"`
	// Points has one element per billed request of this agent if Options.IncludePoints is set.
	Points []Point `json:"-"`

	parentName   string
	requestTrace requestTrace
}

// StubTotals counts the results of one tool that were replaced with stubs.
type StubTotals struct {
	Tool        string `json:"tool"`
	ResultCount int    `json:"results"`
	Tokens      int64  `json:"tokens"`
}

// Add adds addend to t and recomputes the saving fractions.
func (t *Totals) Add(addend Totals) {
	t.RequestCount += addend.RequestCount
	t.PauseCount += addend.PauseCount
	t.ServerClearing.RequestCount += addend.ServerClearing.RequestCount
	t.RecordedUsage.RequestCount += addend.RecordedUsage.RequestCount
	t.RecordedUsage.Cost += addend.RecordedUsage.Cost
	t.RecordedUsage.SimulatedCost += addend.RecordedUsage.SimulatedCost
	for _, policy := range policies { // BaselinePolicy is first, so t.Baseline is updated before the savings
		costTotals := policy.selectTotals(t)
		if costTotals.add(*policy.selectTotals(&addend)); t.Baseline.Cost > 0 {
			costTotals.Saving, costTotals.NetSaving = 1-costTotals.Cost/t.Baseline.Cost, 1-costTotals.NetCost/t.Baseline.Cost
		}
	}
}

func (b *CostTotals) add(addend CostTotals) {
	b.Cost += addend.Cost
	b.NetCost += addend.NetCost
	b.MissCount += addend.MissCount
	b.RoundCount += addend.RoundCount
	b.PeakTokens = max(b.PeakTokens, addend.PeakTokens)
	b.ReadTokens += addend.ReadTokens
	b.WriteTokens += addend.WriteTokens
}
