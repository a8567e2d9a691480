package dashboard

import (
	"context"
	"math"

	"github.com/secateur/secateur/internal/experiment"
)

type experimentPage struct {
	*experiment.Comparison
}

func loadExperimentPage(_ context.Context, request *pageRequest) (any, error) {
	return experimentPage{experiment.Compare(request.filterLedger(request.computePeriodStartMs()))}, nil
}

// whisker is the position of a confidence interval and its point estimate, in percent of the width of a plot whose axis
// runs from -100% to +100%.
type whisker struct {
	LeftPercent, WidthPercent, PointPercent float64
	Class                                   string
}

// ComputeWhisker returns the plot position of measure's confidence interval, or nil if measure has no interval.
func (experimentPage) ComputeWhisker(measure experiment.Measure) *whisker {
	if measure.LowerBound == nil {
		return nil
	}
	toPlotPercent := func(change *float64) float64 {
		if change == nil {
			return 100
		}
		// Maps a change of -1 to +1 onto 0 to 100, rounded to one decimal place.
		return math.Round(500*(min(*change, 1)+1)) / 10
	}
	interval := &whisker{LeftPercent: toPlotPercent(measure.LowerBound), WidthPercent: toPlotPercent(measure.UpperBound) - toPlotPercent(measure.LowerBound), PointPercent: toPlotPercent(measure.Change), Class: "level"}
	if measure.IsHarmed {
		interval.Class = "much-dearer"
	} else if measure.UpperBound != nil && *measure.UpperBound < 0 {
		interval.Class = "cheaper-part"
	}
	return interval
}
