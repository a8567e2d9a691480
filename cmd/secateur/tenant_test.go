package main

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/secateur/secateur/client"
	"github.com/secateur/secateur/internal/bootstrap"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testpool"
	"github.com/secateur/secateur/subjects"
)

func TestForEachTenantSession_MatchesByPrefixOrLedger(t *testing.T) {
	nc := testpool.Start(t, bootstrap.Options{}).Connect()
	gateway, sessionStore := client.New(nc, client.Options{Deadline: 20 * time.Second}), check.Must(store.Open(t.Context(), nc))
	var history [][]byte
	sendRequest := func(tenant, sessionID string) {
		history = append(history, fmt.Appendf(nil, `{"role":"user","content":"word %d"}`, len(history)))
		check.NoError(t, gateway.Project(t.Context(), client.Request{Session: sessionID, Tenant: tenant, Messages: history}).Degraded)
	}
	sendRequest("", "acme/by-prefix")
	sendRequest("acme", "by-field")
	sendRequest("other", "theirs")
	sendRequest("acme", "shared")
	sendRequest("other", "shared")
	sendRequest("acme", "reused")
	check.Must(sessionStore.Forget(t.Context(), check.Must(subjects.Encode("reused"))))
	sendRequest("other", "reused")

	var visitedIDs []string
	err := forEachTenantSession(t.Context(), sessionStore, "acme", func(_ subjects.Token, sessionID string) error {
		visitedIDs = append(visitedIDs, sessionID)
		return nil
	})
	slices.Sort(visitedIDs)
	check.Equal(t, "visited session ids", visitedIDs, []string{"acme/by-prefix", "by-field"})
	check.Equal(t, fmt.Sprintf("error %v names only the shared session", err), err != nil && strings.Contains(err.Error(), `"shared"`) && !strings.Contains(err.Error(), "reused"), true)
}
