package textfmt

import (
	"fmt"
	"math"
	"strings"

	"github.com/dustin/go-humanize"
)

// FormatMoney formats dollars with two decimals, or with four below $0.10 so that small amounts remain distinguishable.
func FormatMoney(dollars float64) string {
	if dollars < 0 {
		return "-" + FormatMoney(-dollars)
	}
	if 0 < dollars && dollars < 0.1 {
		return fmt.Sprintf("$%.4f", dollars)
	}
	return "$" + humanize.FormatFloat("#,###.##", dollars)
}

// FormatPercent formats fraction as a percentage with one decimal.
func FormatPercent(fraction float64) string {
	// Adding zero turns -0 into 0.
	return fmt.Sprintf("%.1f%%", math.Round(fraction*1000)/10+0)
}

// FormatShare formats part as a percentage of total, or returns "-" if total is not positive.
func FormatShare(part, total float64) string {
	if total <= 0 {
		return "-"
	}
	return FormatPercent(part / total)
}

// FormatTokens formats count with an SI suffix, such as 12.3k.
func FormatTokens(count int64) string {
	return strings.ReplaceAll(humanize.SIWithDigits(float64(count), 1, ""), " ", "")
}

// FormatCount formats count followed by noun, with a plural "s" unless count is 1.
func FormatCount(count int, noun string) string {
	if count != 1 {
		noun += "s"
	}
	return humanize.Comma(int64(count)) + " " + noun
}
