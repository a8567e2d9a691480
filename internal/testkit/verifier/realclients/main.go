// Command realclients runs real agents through a proxy against the fake provider, and verifies their sessions. An
// agentDriver launches one agent. A proxySession, runSession or setupSession is one scenario. Start the command with
// scripts/real-clients.sh, which isolates it from the network.
package main

import (
	"flag"
	"fmt"
	"log"
	"net"
	"os"
	"path/filepath"
	"regexp"
)

type options struct {
	secateurPath, modulesDir, nodePath string
	workDir, captureDir                string
}

func main() {
	log.SetFlags(0)
	var opts options
	flag.StringVar(&opts.secateurPath, "secateur", "", "the `program` to test")
	flag.StringVar(&opts.modulesDir, "modules", "", "the node_modules `directory` with the clients")
	flag.StringVar(&opts.nodePath, "node", "", "the Node.js `program`")
	flag.StringVar(&opts.workDir, "dir", "", "an empty `directory` for home directories and logs")
	flag.StringVar(&opts.captureDir, "record", "", "write the coding agents' captures to this `directory`")
	namePattern := flag.String("only", "", "run only the sessions whose names match this `regexp`")
	flag.Parse()
	if err := runSessions(opts, *namePattern); err != nil {
		log.Fatal(err)
	}
}

func runSessions(opts options, namePattern string) error {
	nameRegexp, err := regexp.Compile(namePattern)
	if err != nil {
		return err
	}
	if err := requireOffline(); err != nil {
		return err
	}
	runCount, failedCount := 0, 0
	for _, testCase := range listSessionCases() {
		if !nameRegexp.MatchString(testCase.name) {
			continue
		}
		if _, err := os.Stat(filepath.Join(opts.modulesDir, testCase.program)); err != nil {
			fmt.Printf("skip %s: not installed\n", testCase.name)
			continue
		}
		summary, problems, err := testCase.run(opts)
		if err != nil {
			return fmt.Errorf("%s: %w", testCase.name, err)
		}
		runCount++
		statusLabel := "ok  "
		if len(problems) > 0 {
			statusLabel = "FAIL"
			failedCount++
		}
		fmt.Printf("%s %s: %s\n", statusLabel, testCase.name, summary)
		for _, problem := range problems {
			fmt.Println("      ", problem)
		}
	}
	if runCount == 0 {
		return fmt.Errorf("no client that matches --only %q is installed in %s", namePattern, opts.modulesDir)
	}
	if failedCount > 0 {
		return fmt.Errorf("%d of %d sessions failed", failedCount, runCount)
	}
	return nil
}

// requireOffline returns an error if a non-loopback interface is up, because the agents also contact their vendors'
// hosts.
func requireOffline() error {
	interfaces, err := net.Interfaces()
	if err != nil {
		return err
	}
	for _, netInterface := range interfaces {
		if netInterface.Flags&net.FlagUp != 0 && netInterface.Flags&net.FlagLoopback == 0 {
			return fmt.Errorf("non-loopback network interface %q is up; run scripts/real-clients.sh", netInterface.Name)
		}
	}
	return nil
}

// sessionCase is the common form of a proxySession, a setupSession and a runSession.
type sessionCase struct {
	name, program string
	run           func(options) (summary string, problems []string, err error)
}

func listSessionCases() (cases []sessionCase) {
	for _, session := range listProxySessions() {
		cases = append(cases, sessionCase{session.name, session.driver.program, func(opts options) (string, []string, error) {
			result, problems, err := session.run(opts)
			return result.String(), problems, err
		}})
	}
	for _, session := range setupSessions {
		cases = append(cases, sessionCase{session.name, openClawProgram, session.run})
	}
	addCase := func(name string, session *runSession) {
		cases = append(cases, sessionCase{name, session.program, func(opts options) (string, []string, error) { return session.run(opts, name) }})
	}
	for _, agent := range runAgents {
		if addCase("run-"+agent.name, &runSession{runAgent: agent}); agent.newMCPCall != nil {
			addCase("run-"+agent.name+"-begun-without", &runSession{runAgent: agent, startsWithoutProxy: true})
		}
	}
	return cases
}
