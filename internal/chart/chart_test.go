package chart

import (
	"fmt"
	"strings"
	"testing"

	"github.com/secateur/secateur/internal/simulate"
)

func TestNewChart_VerticesStayInsidePlotArea(t *testing.T) {
	for name, buildPoint := range map[string]func(i int64) simulate.Point{
		"equal timestamps": func(int64) simulate.Point { return simulate.Point{} },
		"only pauses":      func(i int64) simulate.Point { return simulate.Point{TimestampMs: i * 1e7, IsAfterPause: i > 0} },
		"many pauses": func(i int64) simulate.Point {
			return simulate.Point{TimestampMs: i * 1e5, IsAfterPause: i%3 == 1, PromptByPolicy: map[string]simulate.Prompt{"none": {Tokens: i * 777}}}
		},
	} {
		for _, pointCount := range []int64{1, 2, 20_000} {
			var points []simulate.Point
			for i := range pointCount {
				points = append(points, buildPoint(i))
			}
			vertices := strings.Fields(NewChart(points, "none").Lines[0].Points)
			if len(vertices) == 0 || len(vertices) > 2*(plotRight-plotLeft+1) {
				t.Errorf("%s, %d points: vertex count = %d, expected at least 1 and at most 2 per x coordinate", name, pointCount, len(vertices))
			}
			for _, vertex := range vertices {
				var x, y int
				if _, err := fmt.Sscanf(vertex, "%d,%d", &x, &y); err != nil || x < plotLeft || x > plotRight || y < plotTop || y > plotBottom {
					t.Fatalf("%s, %d points: vertex = %s, expected x,y inside the plot area", name, pointCount, vertex)
				}
			}
		}
	}
}
