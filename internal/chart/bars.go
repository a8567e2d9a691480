package chart

import (
	"math"
	"strings"

	"github.com/secateur/secateur/internal/textfmt"
)

// maxBarLabels is the number of axis labels that fit in a narrow window.
const maxBarLabels = 5

// Bar is one stacked bar. Amounts is ordered bottom to top.
type Bar struct {
	Label, Title string
	Amounts      []Amount
}

// Amount is one segment of a Bar. Class is the segment's CSS class.
type Amount struct {
	Class   string
	Dollars float64
}

// Bars is the layout of a bar chart of cost over time, rendered by the template "bars".
type Bars struct {
	Label     string
	GridLines []scaledValue
	Columns   []column
}

type column struct {
	Label, Title string
	Segments     []scaledValue
}

type scaledValue struct {
	Class, Label string
	Percent      float64
}

// NewBars computes the layout of bars. label is the chart's accessible name.
func NewBars(label string, bars []Bar) Bars {
	const unitDollars = 1e-4 // the smallest amount that textfmt.FormatMoney displays
	peakDollars := unitDollars
	for _, bar := range bars {
		var sum float64
		for _, amount := range bar.Amounts {
			sum += max(0, amount.Dollars)
		}
		peakDollars = max(peakDollars, sum)
	}
	// The limit of 1e17 keeps the conversion and computeTickStep within int64.
	stepDollars := float64(computeTickStep(int64(min(math.Ceil(peakDollars/unitDollars), 1e17)))) * unitDollars
	stepCount := min(math.Ceil(peakDollars/stepDollars), maxTickSteps)
	scaleToPercent := func(dollars float64) float64 { return math.Round(1e4*dollars/(stepCount*stepDollars)) / 100 }
	chart := Bars{Label: label}
	for lineIndex := range int(stepCount) + 1 {
		lineDollars := float64(lineIndex) * stepDollars
		chart.GridLines = append(chart.GridLines, scaledValue{Label: strings.TrimSuffix(textfmt.FormatMoney(lineDollars), ".00"), Percent: scaleToPercent(lineDollars)})
	}
	labelInterval := (len(bars) + maxBarLabels - 1) / maxBarLabels
	for i, bar := range bars {
		barColumn := column{Title: bar.Title}
		if i%labelInterval == labelInterval/2 {
			barColumn.Label = bar.Label
		}
		for _, amount := range bar.Amounts {
			if amount.Dollars > 0 {
				barColumn.Segments = append(barColumn.Segments, scaledValue{Class: amount.Class, Percent: scaleToPercent(amount.Dollars)})
			}
		}
		chart.Columns = append(chart.Columns, barColumn)
	}
	return chart
}
