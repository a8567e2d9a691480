// Package chart provides the HTML templates, style sheet and template functions that Secateur's pages share. Chart,
// Bars and Bucket hold the layouts of the line chart, the bar chart and the savings histogram.
package chart

import (
	_ "embed"
	"html/template"
	"math"
	"strings"

	"github.com/secateur/secateur/internal/textfmt"
)

//go:embed pieces.html
var sharedTemplates string

// ParsePage parses the template source, which can use the templates in pieces.html, the shared template functions and
// pageFuncs. ParsePage panics if source is invalid.
func ParsePage(source string, pageFuncs template.FuncMap) *template.Template {
	page := template.New("page").Funcs(template.FuncMap{
		"money": textfmt.FormatMoney, "percent": textfmt.FormatPercent, "share": textfmt.FormatShare, "tokens": textfmt.FormatTokens, "counted": textfmt.FormatCount, "span": textfmt.FormatMillis,
		"spread": BuildHistogram, "join": strings.Join, "text": textfmt.EscapeLine,
	}).Funcs(pageFuncs)
	template.Must(page.New("pieces").Parse(sharedTemplates))
	return template.Must(page.Parse(source))
}

// Bucket counts the sessions whose saving is in one range of a histogram.
type Bucket struct {
	Class, Label string
	Count        int
	upperBound   float64
}

// BuildHistogram counts savings by bucket, for the templates "spread" and "spread legend".
func BuildHistogram(savings []float64) []Bucket {
	buckets := []Bucket{
		{Class: "much-dearer", Label: "over 5% costlier", upperBound: -0.05},
		{Class: "dearer", Label: "2 to 5% costlier", upperBound: -0.02},
		{Class: "level", Label: "within 2%", upperBound: 0.02},
		{Class: "cheaper", Label: "2 to 15% cheaper", upperBound: 0.15},
		{Class: "much-cheaper", Label: "over 15% cheaper", upperBound: math.Inf(1)},
	}
	for _, saving := range savings {
		for i := range buckets {
			if saving < buckets[i].upperBound {
				buckets[i].Count++
				break
			}
		}
	}
	return buckets
}
