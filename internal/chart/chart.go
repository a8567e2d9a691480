package chart

import (
	"fmt"
	"math"
	"strings"

	"github.com/secateur/secateur/internal/simulate"
	"github.com/secateur/secateur/internal/textfmt"
)

// The edges of the plot area within the 960 by 250 SVG view box.
const (
	plotLeft, plotRight = 52, 948
	plotTop, plotBottom = 12, 222
)

const (
	// pauseWidth is the width of a pause of any duration. At true scale an overnight pause would compress the active
	// periods to a line.
	pauseWidth = 10
	// maxPauseShare is the maximum fraction of the plot width that all pauses occupy together.
	maxPauseShare = 0.25
	// timeTickCount sets the minimum distance between time ticks: the plot width divided by timeTickCount.
	timeTickCount = 6
	// timeTickMargin is the width at the right edge of the plot that has no time tick.
	timeTickMargin = 20
	// maxTickSteps bounds the intervals between the grid lines of a value axis.
	maxTickSteps = 5
)

// Chart is the layout of a line chart of one agent's context size over time, rendered by the template "chart".
type Chart struct {
	Lines                 []line
	Pauses, Compactions   []annotation
	TokenTicks, TimeTicks []annotation
}

type line struct {
	Policy, Points string
	Rounds         []annotation
}

type annotation struct {
	X, Y, Width int
	Label       string
}

// NewChart computes one line per element of policyNames. The first element must be the baseline policy.
func NewChart(points []simulate.Point, policyNames ...string) Chart {
	var chart Chart
	xPositions := computeXPositions(points)
	peakTokens := int64(1)
	for i, point := range points {
		for _, policyName := range policyNames {
			peakTokens = max(peakTokens, point.PromptByPolicy[policyName].Tokens)
		}
		if point.IsAfterPause && i > 0 {
			chart.Pauses = append(chart.Pauses, annotation{X: xPositions[i-1], Width: max(xPositions[i]-xPositions[i-1], 1), Label: "pause of " + textfmt.FormatMillis(point.TimestampMs-points[i-1].TimestampMs)})
		}
		if point.IsCompacted {
			chart.Compactions = append(chart.Compactions, annotation{X: xPositions[i], Label: "compaction"})
		}
		// The first point gets a time tick. A later point gets a tick if it is far enough from the previous tick and
		// more than timeTickMargin from the right edge.
		if lastIndex := len(chart.TimeTicks) - 1; lastIndex < 0 || xPositions[i]-chart.TimeTicks[lastIndex].X >= (plotRight-plotLeft)/timeTickCount && xPositions[i] < plotRight-timeTickMargin {
			chart.TimeTicks = append(chart.TimeTicks, annotation{X: xPositions[i], Label: textfmt.FormatMillis(point.TimestampMs - points[0].TimestampMs)})
		}
	}
	stepTokens := computeTickStep(peakTokens)
	axisMaxTokens := (peakTokens + stepTokens - 1) / stepTokens * stepTokens
	scaleToY := func(tokenCount int64) int { return plotBottom - int(tokenCount*(plotBottom-plotTop)/axisMaxTokens) }
	for tokenCount := int64(0); tokenCount <= axisMaxTokens; tokenCount += stepTokens {
		chart.TokenTicks = append(chart.TokenTicks, annotation{Y: scaleToY(tokenCount), Label: textfmt.FormatTokens(tokenCount)})
	}
	for _, policy := range policyNames {
		policyLine := line{Policy: policy}
		var path strings.Builder
		for i := range points {
			prompt := points[i].PromptByPolicy[policy]
			x, y := xPositions[i], scaleToY(prompt.Tokens)
			if prompt.HasRound {
				policyLine.Rounds = append(policyLine.Rounds, annotation{X: x, Y: y, Label: fmt.Sprintf("%s round: %s tokens, against %s unpruned",
					policy, textfmt.FormatTokens(prompt.Tokens), textfmt.FormatTokens(points[i].PromptByPolicy[policyNames[0]].Tokens))})
			}
			// Of the points with the same x coordinate, only the first and the last are drawn.
			if i == 0 || i == len(points)-1 || xPositions[i-1] != x || xPositions[i+1] != x {
				fmt.Fprintf(&path, "%d,%d ", x, y)
			}
		}
		policyLine.Points = path.String()
		chart.Lines = append(chart.Lines, policyLine)
	}
	return chart
}

// computeXPositions returns the x coordinate of each point. Distances are proportional to time, except that all pauses
// have the same width.
func computeXPositions(points []simulate.Point) []int {
	var pauseCount, activeMs float64
	for i := 1; i < len(points); i++ {
		if points[i].IsAfterPause {
			pauseCount++
		} else {
			activeMs += computeActiveMs(points, i)
		}
	}
	const plotWidth = plotRight - plotLeft
	totalPauseWidth := min(pauseCount*pauseWidth, maxPauseShare*plotWidth)
	if activeMs == 0 {
		totalPauseWidth = plotWidth
	}
	xPositions, x := make([]int, len(points)), float64(plotLeft)
	for i := range points {
		if i > 0 && points[i].IsAfterPause {
			x += totalPauseWidth / pauseCount
		} else if i > 0 {
			x += (plotWidth - totalPauseWidth) * computeActiveMs(points, i) / activeMs
		}
		xPositions[i] = int(math.Round(x))
	}
	return xPositions
}

// computeActiveMs returns the time between points i-1 and i, at least one second, so that requests with equal
// timestamps are still drawn in sequence.
func computeActiveMs(points []simulate.Point, i int) float64 {
	return float64(max(points[i].TimestampMs-points[i-1].TimestampMs, 1000))
}

// computeTickStep returns the smallest step of 1, 2 or 5 times a power of ten for which maxTickSteps steps reach peak.
func computeTickStep(peak int64) int64 {
	for power := int64(1); ; power *= 10 {
		for _, step := range []int64{power, 2 * power, 5 * power} {
			if maxTickSteps*step >= peak {
				return step
			}
		}
	}
}
