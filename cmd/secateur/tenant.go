package main

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/secateur/secateur/internal/cli"
	"github.com/secateur/secateur/internal/rollup"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/usageerr"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

// addTenantFlag declares --tenant, and makes cmd require either that flag or a SESSION argument.
func addTenantFlag(cmd *cobra.Command) *string {
	tenant := cmd.Flags().String("tenant", "", "select all sessions of the tenant with this `name`, instead of SESSION")
	// cmd.Args runs before flags are read from the environment, so an inherited SECATEUR_TENANT never selects sessions.
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		switch err := wire.ValidateTenant(*tenant); {
		case !cmd.Flags().Changed("tenant"):
			return cli.Args("SESSION")(cmd, args)
		case len(args) > 0:
			return usageerr.Errorf("SESSION and --tenant are mutually exclusive")
		case err != nil:
			return usageerr.Errorf("--tenant %v", err)
		}
		return nil
	}
	return tenant
}

// forEachTenantSession calls action for each session of tenant. It continues after a session fails, and returns the
// joined errors.
func forEachTenantSession(ctx context.Context, sessionStore *store.Store, tenant string, action func(token subjects.Token, sessionID string) error) error {
	var sessionCount int
	var errs []error
	// A proxy prefixes the session id with the tenant. Other gateways may set the tenant only in their requests, so
	// those sessions are found through the ledger.
	reader, ledgerSessionIDs := rollup.NewReader(sessionStore), map[string]bool{}
	if tenantLedger, err := reader.Read(ctx, rollup.Filter{Tenant: tenant}); err != nil {
		errs = append(errs, fmt.Errorf("read ledger of tenant %q: %w", tenant, err))
	} else {
		for _, sum := range tenantLedger.Sums {
			ledgerSessionIDs[sum.Session] = true
		}
	}
	for listing, err := range sessionStore.ListSessions(ctx) {
		if err != nil {
			return errors.Join(append(errs, err)...)
		}
		sessionID, _ := listing.Token.Decode() // An invalid token yields an empty id, which matches no tenant.
		isTenantSession := strings.HasPrefix(sessionID, wire.FormatTenantPrefix(tenant))
		if !isTenantSession && ledgerSessionIDs[sessionID] {
			isTenantSession, err = isExclusiveToTenant(ctx, reader, sessionID, tenant)
		}
		if isTenantSession {
			sessionCount++
			err = action(listing.Token, sessionID)
		}
		if ctx.Err() != nil {
			return ctx.Err()
		} else if err != nil {
			errs = append(errs, fmt.Errorf("session %q: %w", sessionID, err))
		}
	}
	if sessionCount == 0 && len(errs) == 0 {
		return fmt.Errorf("the pool has no session of the tenant %q", tenant)
	}
	return errors.Join(errs...)
}

// isExclusiveToTenant reports whether all requests of the session belong to tenant, and returns an error if only some
// do. It reads the session's entries, because the aggregated totals also include earlier sessions with the same id.
func isExclusiveToTenant(ctx context.Context, reader *rollup.Reader, sessionID, tenant string) (bool, error) {
	sessionLedger, err := reader.ReadEntries(ctx, rollup.Filter{}, sessionID)
	if err != nil {
		return false, err
	}
	tenantSumCount := len(sessionLedger.FilterByKey(rollup.KeyByTenant, tenant).Sums)
	if 0 < tenantSumCount && tenantSumCount < len(sessionLedger.Sums) {
		return false, fmt.Errorf("skipped because only some of its requests belong to tenant %q; pass its id as SESSION", tenant)
	}
	return tenantSumCount > 0, nil
}
