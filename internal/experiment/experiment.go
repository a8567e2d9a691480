// Package experiment compares the control and treated sessions of a holdout experiment. Compare returns a Comparison
// with a Verdict and one Measure per metric. Unlike the ledger's baseline cost, the comparison detects an agent that
// takes more steps because of pruning.
package experiment

import (
	"fmt"
	"strings"

	"github.com/secateur/secateur/internal/ledger"
	"github.com/secateur/secateur/internal/rollup"
	"github.com/secateur/secateur/internal/textfmt"
)

// minSessions is the minimum effective size of each group. A smaller sample gives no information about the tail of its
// distribution.
const minSessions = 10

// Verdict is the overall result of a Comparison.
type Verdict string

// The values of Verdict.
const (
	VerdictTooFewSessions Verdict = "too-few-sessions"
	VerdictHarmed         Verdict = "harmed"
	VerdictCheaper        Verdict = "cheaper"
	VerdictInconclusive   Verdict = "no-clear-difference"
)

// Comparison compares the treated group with the control group.
type Comparison struct {
	// ControlCount and TreatedCount count root sessions. A sub-agent is part of its root session.
	ControlCount int     `json:"controlSessions"`
	TreatedCount int     `json:"treatedSessions"`
	Verdict      Verdict `json:"verdict"`
	// Summary states Verdict as a sentence.
	Summary  string    `json:"summary"`
	Measures []Measure `json:"measures"`
}

// Measure is one metric, evaluated for both groups.
type Measure struct {
	Name  string `json:"name"`
	Label string `json:"label"`
	// IsCost reports that ControlValue and TreatedValue are in US dollars.
	IsCost       bool    `json:"-"`
	ControlValue float64 `json:"control"`
	TreatedValue float64 `json:"treated"`
	// Change is TreatedValue / ControlValue - 1, or nil if ControlValue is 0.
	Change *float64 `json:"change"`
	// LowerBound and UpperBound form the 95% confidence interval of Change. UpperBound is nil if ControlValue is 0.
	// Both are nil if no interval can be estimated.
	LowerBound *float64 `json:"low"`
	UpperBound *float64 `json:"high"`
	// IsHarmed reports that the increase is significant after correction for multiple comparisons.
	IsHarmed bool `json:"harmed"`
}

// FormatInterval formats LowerBound and UpperBound as percentages.
func (m *Measure) FormatInterval() string {
	switch {
	case m.LowerBound == nil:
		return "undetermined"
	case m.UpperBound == nil:
		return formatSignedPercent(*m.LowerBound) + " or more"
	}
	return formatSignedPercent(*m.LowerBound) + " to " + formatSignedPercent(*m.UpperBound)
}

// FormatValue formats value, which is ControlValue or TreatedValue, in the unit of m.
func (m *Measure) FormatValue(value float64) string {
	if m.IsCost {
		return textfmt.FormatMoney(value)
	}
	return fmt.Sprintf("%.2f", value)
}

// FormatChange formats Change as a signed percentage, or as "-" if Change is nil.
func (m *Measure) FormatChange() string {
	if m.Change == nil {
		return "-"
	}
	return formatSignedPercent(*m.Change)
}

func formatSignedPercent(change float64) string { return fmt.Sprintf("%+.1f%%", 100*change) }

type valueFunc func(*ledger.Counts) float64

func getCost(counts *ledger.Counts) float64      { return counts.Cost }
func getTurnCount(counts *ledger.Counts) float64 { return float64(counts.TurnCount) }
func countSession(*ledger.Counts) float64        { return 1 }
func countAttempts(counts *ledger.Counts) float64 {
	return float64(counts.RequestCount + counts.MissingUsageCount + counts.ErrorCount)
}
func countAttemptHundreds(counts *ledger.Counts) float64 { return countAttempts(counts) / 100 }

type measureKind uint8

const (
	kindCost measureKind = iota
	kindAmount
	kindEvent
	// kindIntendedEvent is an event expected only in the treated group, so an increase is not harm. The other measures
	// include the event's cost.
	kindIntendedEvent
)

var measureDefinitions = []struct {
	name, label            string
	kind                   measureKind
	numerator, denominator valueFunc
}{
	{"costPerSession", "cost per session", kindCost, getCost, countSession},
	{"costPerTurn", "cost per user turn", kindCost, getCost, getTurnCount},
	{"requestsPerTurn", "requests per turn", kindAmount, countAttempts, getTurnCount},
	{"repeatedCalls", "repeated calls per 100 requests", kindEvent, func(counts *ledger.Counts) float64 { return float64(counts.RepeatedCallCount) }, countAttemptHundreds},
	{"recalls", "recalls per 100 requests", kindIntendedEvent, func(counts *ledger.Counts) float64 { return float64(counts.RecallCount) }, countAttemptHundreds},
	{"compactions", "compactions per 100 requests", kindEvent, func(counts *ledger.Counts) float64 { return float64(counts.CompactionCount) }, countAttemptHundreds},
	{"providerErrors", "provider errors per 100 requests", kindEvent, func(counts *ledger.Counts) float64 { return float64(counts.ErrorCount) }, countAttemptHundreds},
}

const (
	// tailProbability is the probability mass outside each end of a 95% interval.
	tailProbability = 0.025
	// harmTailProbability divides tailProbability among the six measures that can show harm (Bonferroni correction).
	// Otherwise one in seven harmless experiments would report harm.
	harmTailProbability = tailProbability / 6
)

// Compare compares the treated and control sessions in costLedger. The result is nil if no session started under a
// holdout.
func Compare(costLedger *rollup.Ledger) *Comparison {
	strata := groupByHoldout(costLedger)
	if len(strata) == 0 {
		return nil
	}
	return compareStrata(strata...)
}

// compareStrata estimates each measure's treated-to-control ratio from the weighted strata. The verdict is the first
// case that applies: too few sessions, a significant increase in a measure, a significant decrease in cost per session,
// or inconclusive.
func compareStrata(strata ...holdoutStratum) *Comparison {
	comparison := new(Comparison)
	for _, stratum := range strata {
		comparison.ControlCount, comparison.TreatedCount = comparison.ControlCount+len(stratum.controlSessions), comparison.TreatedCount+len(stratum.treatedSessions)
	}
	controlSessions, treatedSessions, hasEnoughSessions := balanceStrata(strata)
	var regressedLabels []string
	for _, definition := range measureDefinitions {
		controlSample, treatedSample := computeSample(controlSessions, definition.numerator, definition.denominator), computeSample(treatedSessions, definition.numerator, definition.denominator)
		measure := Measure{Name: definition.name, Label: definition.label, IsCost: definition.kind == kindCost, ControlValue: controlSample.computeRate(), TreatedValue: treatedSample.computeRate()}
		if measure.ControlValue > 0 && treatedSample.denominatorSum > 0 {
			measure.Change = new(measure.TreatedValue/measure.ControlValue - 1)
		}
		fitRatio := fitAmounts
		if definition.kind >= kindEvent {
			fitRatio = fitEvents
		}
		if distribution, ok := fitRatio(controlSample, treatedSample); ok && hasEnoughSessions {
			if measure.LowerBound = new(distribution.computeQuantile(tailProbability) - 1); measure.ControlValue > 0 {
				measure.UpperBound = new(distribution.computeQuantile(1-tailProbability) - 1)
			}
			if measure.TreatedValue == 0 {
				*measure.LowerBound = -1
			}
			hasAdverseIncrease := definition.kind != kindIntendedEvent && measure.TreatedValue > measure.ControlValue
			if measure.IsHarmed = hasAdverseIncrease && distribution.computeQuantile(harmTailProbability) > 1; measure.IsHarmed {
				regressedLabels = append(regressedLabels, definition.label)
			}
		}
		comparison.Measures = append(comparison.Measures, measure)
	}
	switch costPerSession := &comparison.Measures[0]; {
	case !hasEnoughSessions:
		comparison.Verdict, comparison.Summary = VerdictTooFewSessions, fmt.Sprintf("Too few sessions for a verdict: each group needs at least %d, and a small effect needs hundreds.", minSessions)
	case len(regressedLabels) > 0:
		comparison.Verdict, comparison.Summary = VerdictHarmed, "The treated sessions were harmed: they have more "+strings.Join(regressedLabels, ", and more ")+"."
	case costPerSession.UpperBound != nil && *costPerSession.UpperBound < 0:
		comparison.Verdict, comparison.Summary = VerdictCheaper, "The treated sessions cost less ("+costPerSession.FormatInterval()+"), and no measure is clearly worse."
	default:
		comparison.Verdict, comparison.Summary = VerdictInconclusive, "No clear difference: the groups do not differ, or there are too few sessions to detect a difference of this size."
	}
	return comparison
}
