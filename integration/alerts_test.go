package integration

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
)

func resolveDeployPath(fileName string) string {
	return filepath.Join(testenv.ModuleRoot(), "deploy", fileName)
}

func TestAlertRules_AreValidAndTested(t *testing.T) {
	promtoolPath := testenv.FindTool(t, "promtool")
	for _, args := range [][]string{{"check", "rules", resolveDeployPath("alerts.yaml")}, {"test", "rules", resolveDeployPath("alerts_test.yaml")}} {
		if output, err := exec.Command(promtoolPath, args...).CombinedOutput(); err != nil {
			t.Errorf("promtool %s: %v\n%s", args[0], err, output)
		}
	}
	ruleTests := string(check.Must(os.ReadFile(resolveDeployPath("alerts_test.yaml"))))
	for _, alertMatch := range regexp.MustCompile(`alert: (\w+)`).FindAllStringSubmatch(string(check.Must(os.ReadFile(resolveDeployPath("alerts.yaml")))), -1) {
		if !strings.Contains(ruleTests, "- alertname: "+alertMatch[1]+"\n") {
			t.Errorf("alerts_test.yaml has no test that fires alert %s", alertMatch[1])
		}
	}
}

func TestAlertRules_EverySeriesExistsAtStartup(t *testing.T) {
	fixture := startStorageFixture(t)
	proxy, _ := startProxy(t, "http://127.0.0.1:1", "--nats-url", fixture.url, "--metrics-listen", "127.0.0.1:0") // The test sends no request upstream.
	_, workerMetrics := fetchPage(t, fixture.metricsURL+"/metrics")
	_, proxyMetrics := fetchPage(t, proxy.WaitForLog(`metrics on (http://[\d.:]+)`)[1]+"/metrics")

	rules := string(check.Must(os.ReadFile(resolveDeployPath("alerts.yaml"))))
	selectors := regexp.MustCompile(`((?:secateur|process)_\w+)(?:\{(\w+)=~?"([^"]+)"\})?(.)`).FindAllStringSubmatch(rules, -1)
	if len(selectors) < 12 {
		t.Fatalf("selectors in alerts.yaml = %v, expected at least 12", selectors)
	}
	for _, selector := range selectors {
		metricName, label := selector[1], selector[2]
		if selector[4] == "{" {
			t.Errorf("parse selector of %s: unsupported label syntax", metricName)
		}
		for value := range strings.SplitSeq(selector[3], "|") {
			pattern := `(?m)^` + metricName + `[ {]`
			if label != "" {
				pattern += `.*\b` + label + `="` + value + `"`
			}
			if !regexp.MustCompile(pattern).MatchString(workerMetrics + proxyMetrics) {
				t.Errorf("newly started worker and proxy export no series %s with %s=%q", metricName, label, value)
			}
		}
	}
}
