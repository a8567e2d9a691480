package simulate

import "github.com/secateur/secateur/internal/wire"

// serverClearingPruner simulates Anthropic's server-side clearing with the settings that OpenClaw sends. Anthropic's
// documentation does not specify whether a clearing persists across requests.
type serverClearingPruner struct {
	// isSliding evaluates each request independently, by its size before clearing.
	isSliding bool
}

func newServerClearingFactory(isSliding bool) func(*preparedSession, *Options) pruner {
	return func(*preparedSession, *Options) pruner { return serverClearingPruner{isSliding} }
}

func (s serverClearingPruner) prune(requestPrompt *prompt) (hasRound bool, events []wire.Event, err error) {
	if !requestPrompt.isAnthropic {
		requestPrompt.view.applyServerClearing(requestPrompt.history, nil)
		return false, nil, nil
	}
	clearingConfig := wire.NewOpenClawClearingEdit(requestPrompt.windowTokens, nil)
	promptTokens, previousEffect := requestPrompt.countTokens(), requestPrompt.view.clearedResults.lastValue().cumulativeEffect
	clearedWeight := int64(0)
	if s.isSliding {
		promptTokens += requestPrompt.convertToTokens(previousEffect.removedWeight)
	} else {
		clearedWeight = previousEffect.removedWeight
	}
	clearablePrefix := requestPrompt.history.findLongestPrefix(func(prefix *history) bool {
		return int64(requestPrompt.history.value.cumulativeResultCount-prefix.value.cumulativeResultCount) >= clearingConfig.Keep.Value
	})
	if promptTokens <= clearingConfig.Trigger.Value || requestPrompt.convertToTokens(clearablePrefix.lastValue().clearableWeight-clearedWeight) < clearingConfig.ClearAtLeast.Value {
		return false, nil, nil
	}
	requestPrompt.view.applyServerClearing(requestPrompt.history, &wire.ServerClearing{Through: clearablePrefix.len() - 1})
	return requestPrompt.view.clearedResults.lastValue().cumulativeEffect != previousEffect, nil, nil
}

func (serverClearingPruner) reportOutcome(*prompt, *wire.Usage) error { return nil }
