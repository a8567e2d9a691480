package experiment

import (
	"fmt"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/secateur/secateur/internal/agentlog"
	"github.com/secateur/secateur/internal/ledger"
	"github.com/secateur/secateur/internal/rollup"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
)

// loadSampleCosts returns the cost of the recorded usage in each sample log, in uncached input tokens.
func loadSampleCosts(t *testing.T) (costs []float64) {
	files, _ := agentlog.Find(testenv.FindCorpusFile(t, "sample"))
	for _, file := range files {
		cost := 0.0
		for _, session := range check.Must(agentlog.Read(file)) {
			for _, request := range session.Requests {
				usage := request.Usage
				cost += float64(usage.PromptTokens) - 0.9*float64(usage.CacheReadTokens) + 0.25*float64(usage.CacheWriteTokens)
			}
		}
		costs = append(costs, cost)
	}
	return costs
}

func TestInterval_CoversTrueEffect(t *testing.T) {
	checkCoverage(t, [][2]int{{10, 10}}, [][2]int{{10, 90}}, [][2]int{{50, 50}}, [][2]int{{50, 450}})
}

func TestInterval_CoversTrueEffectWithTwoHoldouts(t *testing.T) {
	checkCoverage(t, [][2]int{{20, 180}, {180, 20}})
}

// checkCoverage checks by simulation that the 95% interval has its nominal coverage. Each design lists the control and
// treated group sizes per holdout.
func checkCoverage(t *testing.T, designs ...[][2]int) {
	const runCount = 1000
	costs, random := loadSampleCosts(t), rand.New(rand.NewPCG(12, 7))
	computeMean := func(applyEffect func(float64) float64) (sum float64) {
		for _, cost := range costs {
			sum += applyEffect(cost) / float64(len(costs))
		}
		return sum
	}
	applyNoEffect := func(cost float64) float64 { return cost }
	baselineMean := computeMean(applyNoEffect)
	drawSessions := func(count int, applyEffect func(float64) float64) []*ledger.Counts {
		group, backingArray := make([]*ledger.Counts, count), make([]ledger.Counts, count)
		for i := range group {
			group[i], backingArray[i].Cost = &backingArray[i], applyEffect(costs[random.IntN(len(costs))])
		}
		return group
	}
	for _, effect := range []struct {
		name  string
		apply func(float64) float64
	}{
		{"no effect", applyNoEffect},
		{"20% saving", func(cost float64) float64 { return 0.8 * cost }},
		{"larger saving in long sessions", func(cost float64) float64 { return cost * (1 - 0.3*cost/(cost+baselineMean)) }},
	} {
		trueChange := computeMean(effect.apply)/baselineMean - 1
		for _, sizes := range designs {
			aboveCount, belowCount := 0, 0
			for range runCount {
				var strata []holdoutStratum
				for _, size := range sizes {
					strata = append(strata, holdoutStratum{drawSessions(size[0], applyNoEffect), drawSessions(size[1], effect.apply)})
				}
				if measure := compareStrata(strata...).Measures[0]; trueChange > *measure.UpperBound {
					aboveCount++
				} else if trueChange < *measure.LowerBound {
					belowCount++
				}
			}
			coveredCount := runCount - aboveCount - belowCount
			t.Logf("%s, %v sessions: interval covered the true change in %d of %d runs; true change above the interval in %d, below in %d", effect.name, sizes, coveredCount, runCount, aboveCount, belowCount)
			if coveredCount < 920 || coveredCount > 980 || max(aboveCount, belowCount) > 50 {
				t.Errorf("coveredCount = %d, aboveCount = %d, belowCount = %d, expected 920 to 980 covered and at most 50 on each side", coveredCount, aboveCount, belowCount)
			}
		}
	}
}

func TestCompare_SubAgentsCountAsOneSession(t *testing.T) {
	costLedger := &rollup.Ledger{Sums: []*ledger.Entry{{Session: "outside"}}}
	check.Equal(t, "comparison without a holdout", Compare(costLedger), nil)
	for i := range 50 {
		for _, group := range []string{"control", "treated"} {
			costLedger.Sums = append(costLedger.Sums, &ledger.Entry{Session: group + string(rune('A'+i)), RootSession: group, Group: group, RequestCount: 1, Cost: 1})
		}
	}
	comparison := Compare(costLedger)
	check.Equal(t, "session counts", [2]int{comparison.ControlCount, comparison.TreatedCount}, [2]int{1, 1})
	check.Equal(t, "verdict", comparison.Verdict, VerdictTooFewSessions)
	check.Equal(t, "interval", comparison.Measures[0].FormatInterval(), "undetermined")
}

// One team prunes 10% of its sessions. Another team, whose sessions cost ten times as much, prunes 90%.
func TestCompare_StratifiesByHoldout(t *testing.T) {
	for effect, verdict := range map[float64]Verdict{0: VerdictInconclusive, -0.5: VerdictCheaper} {
		costLedger := new(rollup.Ledger)
		addSessions := func(count int, group string, holdout, cost float64) {
			for range count {
				costLedger.Sums = append(costLedger.Sums, &ledger.Entry{Session: fmt.Sprint(len(costLedger.Sums)), Group: group, HoldoutFraction: holdout, RequestCount: 1, TurnCount: 1, Cost: cost})
			}
		}
		addSessions(450, ledger.GroupControl, 0.9, 1)
		addSessions(50, ledger.GroupTreated, 0.9, 1+effect)
		addSessions(50, ledger.GroupControl, 0.1, 10)
		addSessions(450, ledger.GroupTreated, 0.1, 10*(1+effect))
		addSessions(100, ledger.GroupControl, 1, 1000)
		comparison := Compare(costLedger)
		check.Equal(t, "verdict", comparison.Verdict, verdict)
		check.Equal(t, "session counts", [2]int{comparison.ControlCount, comparison.TreatedCount}, [2]int{600, 500})
		if change := *comparison.Measures[0].Change; math.Abs(change-effect) > 1e-9 {
			t.Errorf("cost per session change = %v, expected %v", change, effect)
		}
	}
}
