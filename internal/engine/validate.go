package engine

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/secateur/secateur/internal/format"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/subjects"
)

// Request validation runs before the history is located or parsed. validateRequest reports the first error of three
// checks as wire.CodeBadRequest: validateShape checks which fields are present together, validateValues checks each
// field's range, length or allowed values, and validateBranch checks the branch options. A request that passes is still
// rejected with wire.CodeTooLarge if its base and new messages together exceed wire.MaxHistoryMessages. Errors name a
// field by its wire key, and prefixKeyPath prepends the key of the enclosing object.

// maxTools bounds the cost of matching a request's tool names against the tool policy.
const maxTools = 16384

// maxModelRows bounds a request's modelTable. Far fewer rows match any one model.
const maxModelRows = 64

var formatNames = format.ListNames()

func validateRequest(request *wire.Request) error {
	if err := cmp.Or(validateShape(request), validateValues(request), prefixKeyPath("branch", validateBranch(request))); err != nil {
		return wire.Errorf(wire.CodeBadRequest, "%v", err)
	}
	baseCount := 0
	if request.Base != nil {
		baseCount = request.Base.Count
	}
	if baseCount > wire.MaxHistoryMessages-len(request.Messages) {
		return wire.Errorf(wire.CodeTooLarge, "the history has %d messages; the limit is %d", baseCount+len(request.Messages), wire.MaxHistoryMessages)
	}
	return nil
}

func validateShape(request *wire.Request) error {
	switch {
	case request.Messages == nil && request.Base == nil:
		return errors.New("`messages` is missing; send the complete history as a list, or set `base`")
	case request.IncludeView && (request.Base != nil || request.HasMore || request.EditsFrom != 0):
		return errors.New("`view` requires the complete history in one request, without `base`, `more` or `editsFrom`; apply the edits instead")
	case len(request.Tools) > maxTools:
		return fmt.Errorf("tools has %d names; the limit is %d", len(request.Tools), maxTools)
	case request.IsPeek && request.HasMore:
		return errors.New("`peek` cannot be combined with `more`, because a peek stores no pages; omit `more`")
	}
	return nil
}

func validateValues(request *wire.Request) error {
	firstErr := cmp.Or(
		settings.CheckChoice("format", request.Format, formatNames...),
		settings.CheckLength("id", request.ID, wire.MaxNameBytes),
		checkCount("at", request.TimestampMs),
		checkCount("editsFrom", int64(request.EditsFrom)),
	)
	if err := wire.ValidateTenant(request.Tenant); err != nil && request.Tenant != "" {
		firstErr = cmp.Or(firstErr, fmt.Errorf("tenant %w", err))
	}
	if request.ContextWindow != nil {
		firstErr = cmp.Or(firstErr, checkCount("contextWindow", *request.ContextWindow))
	}
	if request.Base != nil {
		firstErr = cmp.Or(firstErr, checkCount("base.count", int64(request.Base.Count)))
	}
	if request.Route != nil {
		firstErr = cmp.Or(firstErr, settings.CheckChoice("route.auth", request.Route.Auth, settings.AuthAPIKey, settings.AuthOAuth, settings.AuthToken, settings.AuthNone))
	}
	if len(request.ModelTable) > maxModelRows {
		return fmt.Errorf("modelTable has %d rows; the limit is %d, so send only those for the route's model", len(request.ModelTable), maxModelRows)
	} else if len(request.ModelTable) > 0 {
		firstErr = cmp.Or(firstErr, settings.Table(request.ModelTable).Validate())
	}
	if request.GatewayDefaults != nil && request.GatewayDefaults.Mode != "" {
		firstErr = cmp.Or(firstErr, prefixKeyPath("presumed", settings.ValidateConfig(&wire.Config{Mode: request.GatewayDefaults.Mode})))
	}
	if request.Config != nil {
		firstErr = cmp.Or(firstErr, prefixKeyPath("config", settings.ValidateConfig(request.Config)))
	}
	if request.Outcome != nil {
		firstErr = cmp.Or(firstErr, prefixKeyPath("outcome", validateOutcome(request.Outcome)))
	}
	return firstErr
}

func validateBranch(request *wire.Request) error {
	branch := request.Branch
	// A backfill carries its own outcome, which a page with further pages may omit.
	lacksBranchOutcome := !request.HasMore && (request.Outcome == nil || request.Outcome.Branch == nil)
	switch {
	case branch == nil:
		return nil
	case len(branch.ParentSession) > subjects.MaxIDBytes:
		return fmt.Errorf("parent has %d bytes; the limit is %d", len(branch.ParentSession), subjects.MaxIDBytes)
	case branch.AcceptedOnly && !request.IsPeek:
		return errors.New("accepted requires peek to be true")
	case branch.IsBackfill && (request.IsPeek || lacksBranchOutcome):
		return errors.New("past requires outcome and outcome.branch in the request, and peek to be false")
	case branch.Overflow != nil:
		return cmp.Or(checkCount("overflow.tokens", branch.Overflow.Tokens), checkCount("overflow.limit", branch.Overflow.Limit))
	}
	return nil
}

func validateOutcome(outcome *wire.Outcome) error {
	if outcome.Success == nil {
		return errors.New("success is missing; it must be true or false")
	}
	firstErr := cmp.Or(settings.CheckLength("id", outcome.ID, wire.MaxNameBytes), checkCount("startedAt", outcome.StartedAtMs))
	if outcome.Branch != nil {
		firstErr = cmp.Or(firstErr, settings.CheckLength("branch.model", outcome.Branch.Model, wire.MaxModelBytes), checkCount("branch.editsEnd", int64(outcome.Branch.EditsEnd)))
	}
	if outcome.Usage != nil {
		firstErr = cmp.Or(firstErr, checkCount("usage.promptTokens", outcome.Usage.PromptTokens),
			checkCount("usage.cacheReadTokens", outcome.Usage.CacheReadTokens), checkCount("usage.cacheWriteTokens", outcome.Usage.CacheWriteTokens),
			checkCount("usage.outputTokens", outcome.Usage.OutputTokens))
		if longWriteTokens := outcome.Usage.LongWriteTokens; longWriteTokens != nil {
			firstErr = cmp.Or(firstErr, checkCount("usage.longWriteTokens", *longWriteTokens))
		}
	}
	if serverCleared := outcome.ServerCleared; serverCleared != nil {
		firstErr = cmp.Or(firstErr, checkCount("serverCleared.toolUses", serverCleared.ToolUses), checkCount("serverCleared.inputTokens", serverCleared.InputTokens))
	}
	return firstErr
}

func checkCount(key string, value int64) error {
	if value < 0 || value > wire.MaxSafeInteger {
		return fmt.Errorf("%s is %d; it must be from 0 to %d", key, value, int64(wire.MaxSafeInteger))
	}
	return nil
}

func prefixKeyPath(objectKey string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s.%w", objectKey, err)
}
