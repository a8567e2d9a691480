package simulate

import (
	"cmp"
	"slices"
)

// maxOccurrences limits the recorded occurrences of one rare token, and therefore the work per lookup. The most recent
// occurrences are kept.
const maxOccurrences = 64

// dependency is a rare token that a reply uses and that previously occurred only in tool results.
type dependency struct {
	token rareToken
	// sourceResults lists the tool results that contain token, oldest first.
	sourceResults []*toolResult
}

// occurrenceList holds the occurrences of one rare token on all branches.
type occurrenceList struct {
	nonResultPrefixes []*transcript
	resultOccurrences []resultOccurrence
}

type resultOccurrence struct {
	prefix *transcript
	result *toolResult
}

func (l *occurrenceList) occursOutsideResults(requestTranscript *transcript) bool {
	for _, prefix := range slices.Backward(l.nonResultPrefixes) {
		if requestTranscript.hasPrefix(prefix) {
			return true
		}
	}
	return false
}

func appendBounded[T any](list []T, item T) []T {
	return append(list[max(len(list)+1-maxOccurrences, 0):], item)
}

// findDependencies computes each reply's dependencies on tool results. The first pass collects the rare tokens that
// replies use. The second pass records the occurrences of these tokens in request order. A used token is a dependency
// if the request's transcript contains the token only in tool results.
func (s *preparedSession) findDependencies() {
	occurrencesByToken, usedTokensByCall := map[rareToken]*occurrenceList{}, make([][]rareToken, len(s.calls))
	for i := range s.calls {
		for _, reply := range s.calls[i].replyMessages {
			reply.scanUsedTokens(func(token rareToken) { usedTokensByCall[i] = append(usedTokensByCall[i], token) })
		}
		slices.Sort(usedTokensByCall[i])
		usedTokensByCall[i] = slices.Compact(usedTokensByCall[i])
		for _, token := range usedTokensByCall[i] {
			occurrencesByToken[token] = cmp.Or(occurrencesByToken[token], &occurrenceList{})
		}
	}
	if len(occurrencesByToken) == 0 {
		return
	}
	for i := range s.calls {
		call := &s.calls[i]
		for _, prefix := range call.transcript.listPrefixesAfter(call.PrefixLength) {
			recordOccurrences(occurrencesByToken, prefix)
		}
		for _, token := range usedTokensByCall[i] {
			if sourceResults := occurrencesByToken[token].findExclusiveSources(call.transcript); sourceResults != nil {
				call.dependencies = append(call.dependencies, dependency{token, sourceResults})
			}
		}
		// Dependencies with few sources come first, because recalling such a source often satisfies the other
		// dependencies too.
		slices.SortStableFunc(call.dependencies, func(a, b dependency) int { return len(a.sourceResults) - len(b.sourceResults) })
	}
}

func recordOccurrences(occurrencesByToken map[rareToken]*occurrenceList, prefix *transcript) {
	prefix.value.scanNonResultTokens(func(token rareToken) {
		if occurrences := occurrencesByToken[token]; occurrences != nil && !occurrences.occursOutsideResults(prefix) {
			occurrences.nonResultPrefixes = appendBounded(occurrences.nonResultPrefixes, prefix)
		}
	})
	for _, result := range prefix.value.results {
		result.scanTokens(func(token rareToken) {
			if occurrences := occurrencesByToken[token]; occurrences != nil && (occurrences.resultOccurrences == nil || occurrences.resultOccurrences[len(occurrences.resultOccurrences)-1].result != result) {
				occurrences.resultOccurrences = appendBounded(occurrences.resultOccurrences, resultOccurrence{prefix, result})
			}
		})
	}
}

func (l *occurrenceList) findExclusiveSources(requestTranscript *transcript) (sourceResults []*toolResult) {
	if l.occursOutsideResults(requestTranscript) {
		return nil
	}
	for _, occurrence := range l.resultOccurrences {
		if requestTranscript.hasPrefix(occurrence.prefix) {
			sourceResults = append(sourceResults, occurrence.result)
		}
	}
	return sourceResults
}
