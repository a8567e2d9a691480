package simulate

import (
	"context"
	"fmt"

	"github.com/secateur/secateur/internal/wire"
)

// pruner computes the view that the model receives for each request.
type pruner interface {
	// prune updates the view of the prompt.
	prune(*prompt) (hasRound bool, events []wire.Event, err error)
	// reportOutcome reports the outcome of the request. The usage is nil if the request failed.
	reportOutcome(*prompt, *wire.Usage) error
}

type noPruner struct{}

func (noPruner) prune(*prompt) (bool, []wire.Event, error) { return false, nil, nil }
func (noPruner) reportOutcome(*prompt, *wire.Usage) error  { return nil }

// replay is one run of a preparedSession through a pruner and a simulated prompt cache. Each call is pruned and billed. If the
// recorded reply depends on removed content, the call counts as a miss. With shouldRecall set, the replay then appends
// the missing results to the history and charges for one more request.
type replay struct {
	session *preparedSession
	pruner  pruner
	// shouldRecall makes the simulated agent recall missing results. If false, misses are only counted.
	shouldRecall bool
	cache        promptCache
	// historyByMessage maps each recorded message to the history that ends with the message. recallHistoryByMessage
	// also includes the recalls that follow the message.
	historyByMessage, recallHistoryByMessage map[*message]*history
	recallsByResult                          map[*toolResult][]*history

	costTotals       CostTotals
	stubTotalsByTool map[string]StubTotals
	// billedPrompts has one element per billed call.
	billedPrompts []billedPrompt
	// hasUnbilledRound is true while a round has been sent only in failed calls.
	hasUnbilledRound bool
}

type billedPrompt struct {
	Prompt
	cost float64
}

func runReplay(ctx context.Context, prepared *preparedSession, policyPruner pruner, shouldRecall bool) (*replay, error) {
	policyReplay := &replay{
		session: prepared, pruner: policyPruner, shouldRecall: shouldRecall, cache: promptCache{}, stubTotalsByTool: map[string]StubTotals{},
		historyByMessage: map[*message]*history{}, recallHistoryByMessage: map[*message]*history{}, recallsByResult: map[*toolResult][]*history{},
	}
	for i := range prepared.calls {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		if err := policyReplay.replayCall(&prepared.calls[i]); err != nil {
			return nil, fmt.Errorf("request %d: %w", i+1, err)
		}
	}
	return policyReplay, nil
}

func (r *replay) replayCall(request *call) (err error) {
	if request.isDuplicate {
		defer func(previousTotals CostTotals) { r.costTotals = previousTotals }(r.costTotals)
	}
	lastSharedMessage := request.transcript.takePrefix(request.PrefixLength).lastValue()
	sharedPrefix := r.recallHistoryByMessage[lastSharedMessage]
	if sharedPrefix == nil {
		sharedPrefix = r.historyByMessage[lastSharedMessage]
	}
	fullHistory := sharedPrefix
	for _, node := range request.transcript.listPrefixesAfter(request.PrefixLength) {
		fullHistory = appendHistory(fullHistory, node.value)
		r.historyByMessage[node.value] = fullHistory
	}
	requestPrompt, cost, err := r.sendRequest(request, sharedPrefix, fullHistory)
	if err != nil || request.HasFailed {
		return err
	}
	r.billedPrompts, r.hasUnbilledRound = append(r.billedPrompts, billedPrompt{Prompt{Tokens: requestPrompt.countTokens(), HasRound: r.hasUnbilledRound}, cost}), false

	missingResults := r.findMissingResults(requestPrompt)
	if len(missingResults) == 0 {
		return nil
	}
	if r.costTotals.MissCount++; !r.shouldRecall {
		return nil
	}
	r.costTotals.Cost += requestPrompt.convertToDollars(recallCallTokens*outputPriceFactor, requestPrompt.countTokens())
	for _, originalResult := range missingResults {
		if fullHistory, err = r.appendRecall(fullHistory, originalResult); err != nil {
			return err
		}
	}
	r.recallHistoryByMessage[request.transcript.value] = fullHistory
	_, _, err = r.sendRequest(request, requestPrompt.history, fullHistory)
	return err
}

// sendRequest simulates one model request, and charges for the request unless it failed.
func (r *replay) sendRequest(request *call, sharedPrefix, fullHistory *history) (requestPrompt *prompt, cost float64, err error) {
	requestPrompt = &prompt{call: request, history: fullHistory, sharedPrefix: sharedPrefix, view: sharedPrefix.lastValue().view.truncate(sharedPrefix.len()), staticPrefixTokens: r.session.staticPrefixTokens}
	hasRound, events, err := r.pruner.prune(requestPrompt)
	if err != nil {
		return nil, 0, err
	}
	for _, prefix := range fullHistory.listPrefixesAfter(max(min(sharedPrefix.len(), fullHistory.len()-1), 0)) {
		prefix.value.view = requestPrompt.view
	}
	if hasRound {
		r.countRound(request, events)
	}
	if request.HasFailed {
		return requestPrompt, 0, r.pruner.reportOutcome(requestPrompt, nil)
	}
	cacheUsage := r.cache.billPrompt(requestPrompt)
	promptTokens := cacheUsage.readTokens + cacheUsage.writeTokens
	cost = request.convertToDollars(cacheUsage.tokenUnits, promptTokens)
	r.costTotals.add(CostTotals{Cost: cost, PeakTokens: promptTokens, ReadTokens: cacheUsage.readTokens, WriteTokens: cacheUsage.writeTokens})
	usage := &wire.Usage{PromptTokens: promptTokens, CacheReadTokens: cacheUsage.readTokens, CacheWriteTokens: cacheUsage.writeTokens}
	if request.isAnthropic {
		usage.LongWriteTokens = &cacheUsage.longWriteTokens
	}
	return requestPrompt, cost, r.pruner.reportOutcome(requestPrompt, usage)
}

func (r *replay) countRound(request *call, events []wire.Event) {
	r.costTotals.RoundCount++
	if r.hasUnbilledRound = true; request.isDuplicate {
		return
	}
	for _, event := range events {
		for _, result := range event.Results {
			toolTotals := r.stubTotalsByTool[result.Tool]
			r.stubTotalsByTool[result.Tool] = StubTotals{result.Tool, toolTotals.ResultCount + 1, toolTotals.Tokens + request.convertToTokens(result.CharsBefore-result.CharsAfter)}
		}
	}
}
