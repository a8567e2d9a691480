package report

import (
	"bufio"
	_ "embed"
	"html/template"
	"io"
	"sync"

	"github.com/secateur/secateur/internal/chart"
	"github.com/secateur/secateur/internal/simulate"
)

// maxListedTools is the maximum number of tools that the page lists per session.
const maxListedTools = 6

//go:embed page.html
var simulationPageSource string

var getSimulationTemplate = sync.OnceValue(func() *template.Template {
	return chart.ParsePage(simulationPageSource, template.FuncMap{
		"formatRecommendation": formatRecommendation, "formatSimulationAccuracy": formatSimulationAccuracy, "formatServerClearingWarning": formatServerClearingWarning, "sortSessionsByCost": sortSessionsByCost,
		"listDisplayModes": listDisplayModes, "formatMissCount": formatMissCount, "chart": newSessionChart,
		"listTopTools": func(stubTotals []simulate.StubTotals) []simulate.StubTotals {
			return stubTotals[:min(len(stubTotals), maxListedTools)]
		},
	})
})

func newSessionChart(points []simulate.Point) chart.Chart {
	policyNames := []string{simulate.BaselinePolicy.Name}
	for _, mode := range simulate.Modes {
		policyNames = append(policyNames, mode.Name)
	}
	return chart.NewChart(points, policyNames...)
}

// WriteSimulationHTML writes result to w as a self-contained page without scripts. result must come from a run with
// Options.IncludePoints set.
func WriteSimulationHTML(w io.Writer, result *simulate.Result) error {
	writer := bufio.NewWriter(w)
	if err := getSimulationTemplate().Execute(writer, result); err != nil {
		return err
	}
	return writer.Flush()
}
