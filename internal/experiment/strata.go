package experiment

import (
	"cmp"
	"slices"

	"github.com/secateur/secateur/internal/ledger"
	"github.com/secateur/secateur/internal/rollup"
)

// holdoutStratum holds the sessions that started under one holdout fraction. Group assignment is random only within a
// stratum. Without stratification, a team with a 90% holdout would act as the control group of a team with a 10%
// holdout.
type holdoutStratum struct{ controlSessions, treatedSessions []*ledger.Counts }

// groupByHoldout returns one stratum per holdout fraction. Sub-agents are summed into their root session.
func groupByHoldout(costLedger *rollup.Ledger) (strata []holdoutStratum) {
	type sessionKey struct{ group, tenant, rootSession string }
	countsBySession, indexByHoldout := map[sessionKey]*ledger.Counts{}, map[float64]int{}
	for _, entry := range costLedger.Sums {
		if entry.Group != ledger.GroupControl && entry.Group != ledger.GroupTreated {
			continue
		}
		key := sessionKey{entry.Group, entry.Tenant, cmp.Or(entry.RootSession, entry.Session)}
		if countsBySession[key] == nil {
			if _, found := indexByHoldout[entry.HoldoutFraction]; !found {
				indexByHoldout[entry.HoldoutFraction], strata = len(strata), append(strata, holdoutStratum{})
			}
			countsBySession[key] = new(ledger.Counts)
			if stratum := &strata[indexByHoldout[entry.HoldoutFraction]]; entry.Group == ledger.GroupControl {
				stratum.controlSessions = append(stratum.controlSessions, countsBySession[key])
			} else {
				stratum.treatedSessions = append(stratum.treatedSessions, countsBySession[key])
			}
		}
		countsBySession[key].Add(&entry.Counts)
	}
	return strata
}

// weightedSession is a session's counts with a statistical weight.
type weightedSession struct {
	*ledger.Counts
	weight float64
}

// balanceStrata applies Mantel-Haenszel weights, so that each stratum has the same share of both groups. A stratum with
// an empty group gets weight 0.
func balanceStrata(strata []holdoutStratum) (controlSessions, treatedSessions []weightedSession, hasEnoughSessions bool) {
	hasPairedStratum := slices.ContainsFunc(strata, func(stratum holdoutStratum) bool {
		return len(stratum.controlSessions) > 0 && len(stratum.treatedSessions) > 0
	})
	for _, stratum := range strata {
		controlWeight, treatedWeight := 1.0, 1.0 // without a paired stratum no comparison is possible, but each group's values are still reported
		if sessionCount := float64(len(stratum.controlSessions) + len(stratum.treatedSessions)); hasPairedStratum {
			controlWeight, treatedWeight = float64(len(stratum.treatedSessions))/sessionCount, float64(len(stratum.controlSessions))/sessionCount
		}
		for _, session := range stratum.controlSessions {
			controlSessions = append(controlSessions, weightedSession{session, controlWeight})
		}
		for _, session := range stratum.treatedSessions {
			treatedSessions = append(treatedSessions, weightedSession{session, treatedWeight})
		}
	}
	const roundingTolerance = 1e-6 // accepts an effective sample size that is below minSessions only by floating-point error
	return controlSessions, treatedSessions, min(normalizeWeights(controlSessions), normalizeWeights(treatedSessions)) > minSessions-roundingTolerance && hasPairedStratum
}

// normalizeWeights scales the weights so that they sum to the effective sample size of group, and returns that size.
func normalizeWeights(group []weightedSession) float64 {
	var weightSum, squaredWeightSum float64
	for _, session := range group {
		weightSum, squaredWeightSum = weightSum+session.weight, squaredWeightSum+session.weight*session.weight
	}
	if weightSum == 0 {
		return 0
	}
	for i := range group {
		group[i].weight *= weightSum / squaredWeightSum
	}
	return weightSum * weightSum / squaredWeightSum
}
