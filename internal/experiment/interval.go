package experiment

import (
	"math"

	"gonum.org/v1/gonum/mathext"
)

// A few long sessions account for most of the cost, so a group's total is skewed, and a small group often has no
// session from the tail. Each total is therefore modelled as a gamma variable instead of a normal variable, and the
// variance between sessions is pooled over both groups.

// sample holds the weighted sums of one ratio metric in one group.
type sample struct {
	sessionCount, numeratorSum, denominatorSum float64
	// squaredResidualSum is the sum over sessions of (weight * (numerator - rate * denominator))².
	squaredResidualSum float64
}

func computeSample(group []weightedSession, numerator, denominator valueFunc) (groupSample sample) {
	for _, session := range group {
		groupSample.sessionCount += session.weight
		groupSample.numeratorSum, groupSample.denominatorSum = groupSample.numeratorSum+session.weight*numerator(session.Counts), groupSample.denominatorSum+session.weight*denominator(session.Counts)
	}
	rate := groupSample.computeRate()
	for _, session := range group {
		residual := session.weight * (numerator(session.Counts) - rate*denominator(session.Counts))
		groupSample.squaredResidualSum += residual * residual
	}
	return groupSample
}

func (s sample) computeRate() float64 {
	if s.denominatorSum <= 0 {
		return 0
	}
	return s.numeratorSum / s.denominatorSum
}

// gammaRatio is the distribution of scale * X / Y, where X and Y are gamma variables with numeratorShape and
// denominatorShape.
type gammaRatio struct{ scale, numeratorShape, denominatorShape float64 }

// minVariation is a lower bound on the squared coefficient of variation, so that rounding errors among identical
// sessions do not appear significant.
const minVariation = 1e-6

// fitAmounts fits the ratio of the treated rate to the control rate, assuming that a session's standard deviation is
// proportional to the mean.
func fitAmounts(control, treated sample) (gammaRatio, bool) {
	if control.computeRate() <= 0 || treated.computeRate() <= 0 {
		return gammaRatio{}, false
	}
	normalizeResiduals := func(groupSample sample) float64 {
		return groupSample.squaredResidualSum * groupSample.sessionCount * groupSample.sessionCount / (groupSample.numeratorSum * groupSample.numeratorSum)
	}
	variation := max((normalizeResiduals(control)+normalizeResiduals(treated))*computeVarianceFactor(control, treated), minVariation)
	// A group's true mean is the observed mean divided by the group's gamma variable, so the control group's variable
	// is the numerator.
	distribution := gammaRatio{numeratorShape: control.sessionCount / variation, denominatorShape: treated.sessionCount / variation}
	distribution.scale = treated.computeRate() / control.computeRate() * distribution.denominatorShape / distribution.numeratorShape
	return distribution, true
}

// fitEvents fits the ratio of event rates, assuming that events occur in clusters of equal size. The model also handles
// a group with zero events.
func fitEvents(control, treated sample) (gammaRatio, bool) {
	eventCount := control.numeratorSum + treated.numeratorSum
	if eventCount <= 0 || control.denominatorSum <= 0 || treated.denominatorSum <= 0 {
		return gammaRatio{}, false
	}
	clusterSize := max(1, (control.squaredResidualSum+treated.squaredResidualSum)*computeVarianceFactor(control, treated)*(control.sessionCount+treated.sessionCount)/eventCount)
	const jeffreysPrior = 0.5
	return gammaRatio{control.denominatorSum / treated.denominatorSum, treated.numeratorSum/clusterSize + jeffreysPrior, control.numeratorSum/clusterSize + jeffreysPrior}, true
}

// computeVarianceFactor returns the factor that converts a sum of squared residuals to a variance. The term with 2.5
// approximates the widening of Student's t distribution for an estimated variance.
func computeVarianceFactor(control, treated sample) float64 {
	degreesOfFreedom := max(1, control.sessionCount+treated.sessionCount-2)
	return (1 + 2.5/degreesOfFreedom) / degreesOfFreedom
}

// minNormalShape is the shape above which computeQuantile uses a normal approximation: the logarithm of the gamma
// variable is nearly normal, and the inverse beta function is slow.
const minNormalShape = 1000

func (r gammaRatio) computeQuantile(probability float64) float64 {
	if min(r.numeratorShape, r.denominatorShape) > minNormalShape {
		return r.scale * r.numeratorShape / r.denominatorShape * math.Exp(mathext.NormalQuantile(probability)*math.Sqrt(1/r.numeratorShape+1/r.denominatorShape))
	}
	betaQuantile := mathext.InvRegIncBeta(r.numeratorShape, r.denominatorShape, probability)
	const minComplement = 1e-15 // prevents a division by zero if betaQuantile rounds to 1
	return r.scale * betaQuantile / max(1-betaQuantile, minComplement)
}
