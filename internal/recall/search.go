package recall

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/secateur/secateur/internal/format"
	"github.com/secateur/secateur/internal/store"
	"github.com/secateur/secateur/internal/wire"
	"github.com/secateur/secateur/pipeline"
)

const (
	// maxBranches bounds the grants that one search reads per shard. Only the latest grants are searched, so a higher
	// value finds older results at the cost of more reads.
	maxBranches = 64
	// maxCallReads bounds the tool call messages that one search loads. A higher value finds more matches in call
	// arguments at the cost of more reads.
	maxCallReads = 256
	// callBatchSize is the number of candidates whose call messages are loaded together. A larger batch needs fewer
	// loads, but reads more unneeded messages if an early candidate matches.
	callBatchSize = 16
	// maxListedMatches keeps the match list within the space that remains beside a full page.
	maxListedMatches = 8
	// maxAcknowledgementChars is the approximate maximum length of an acknowledgement, such as the result of an edit.
	// Such a result is rarely the target of a recall.
	maxAcknowledgementChars = 400
)

// matchQuality ranks how well a tool call's target matches a query. Lower is better.
type matchQuality uint8

const (
	matchExact matchQuality = iota
	matchSubstring
	// matchUnknown means that the query may occur in the call's other arguments or in the truncated part of its target.
	matchUnknown
)

type candidate struct {
	pipeline.Result
	indexEntry store.ResultLocation
	// callLocation is valid only if isCallStored is set.
	callLocation store.BodyLocation
	isCallStored bool
	quality      matchQuality
	// needsCallCheck is set if the match can be decided only from the call's full arguments.
	needsCallCheck bool
	lastRequestMs  int64
}

// needsCallBody reports whether matching c requires a stored tool call that is not yet in callBodyByDigest.
func (c *candidate) needsCallBody(callBodyByDigest map[wire.Digest][]byte) bool {
	_, isLoaded := callBodyByDigest[c.CallMessageDigest]
	return c.needsCallCheck && c.isCallStored && !isLoaded
}

// compareCandidates orders candidates by these criteria, in priority order:
//   - better match quality;
//   - results longer than an acknowledgement;
//   - results that were removed from the view;
//   - the more recently used branch.
func compareCandidates(a, b *candidate) int {
	computePenalty := func(isPenalized bool) int {
		if isPenalized {
			return 1
		}
		return 0
	}
	return cmp.Or(cmp.Compare(a.quality, b.quality), computePenalty(a.Chars <= maxAcknowledgementChars)-computePenalty(b.Chars <= maxAcknowledgementChars),
		computePenalty(!a.IsRemoved)-computePenalty(!b.IsRemoved), cmp.Compare(b.lastRequestMs, a.lastRequestMs))
}

// findByQuery returns the index entry of the result that request.Query and request.Match select, or nil with the reason
// in reply.Status.
//
// Candidates are ranked from session state alone and then visited in rank order. If a candidate's target does not
// decide the match, the message with its tool call is loaded, in batches of callBatchSize up to maxCallReads, and the
// arguments are searched.
func (f *Finder) findByQuery(ctx context.Context, request *wire.RecallRequest, reply *wire.RecallReply) (*store.ResultLocation, error) {
	candidates, err := f.listCandidates(ctx, request)
	if err != nil {
		return nil, err
	}
	// Calls are loaded in rank order and only until matchNumber is reached, so match numbers are stable across
	// requests.
	matchNumber, callReadCount := max(request.Match, 1), 0
	callBodyByDigest := map[wire.Digest][]byte{}
	var matches []*candidate
	for i, current := range candidates {
		hasRequestedMatch, isListFull := len(matches) >= matchNumber, len(matches) >= maxListedMatches
		if hasRequestedMatch && (isListFull || current.quality == matchUnknown) {
			break
		}
		if current.needsCallBody(callBodyByDigest) {
			if hasRequestedMatch || callReadCount >= maxCallReads {
				break
			}
			if err := f.loadCallBodies(ctx, candidates[i:min(len(candidates), i+callBatchSize)], callBodyByDigest); err != nil {
				return nil, err
			}
			callReadCount += callBatchSize
		}
		containsQuery := func(text string) bool { return strings.Contains(text, request.Query) }
		isSameResult := func(match *candidate) bool {
			return match.MessageDigest == current.MessageDigest && match.Ordinal == current.Ordinal
		}
		switch {
		case current.needsCallCheck && !current.isCallStored:
			reply.Status = wire.RecallNeverStored
		case current.needsCallCheck && !slices.ContainsFunc(format.ExtractCallArguments(callBodyByDigest[current.CallMessageDigest], current.CallID), containsQuery):
		case !slices.ContainsFunc(matches, isSameResult): // branches share a prefix, so a result can occur more than once
			matches = append(matches, current)
		}
	}
	if len(matches) == 0 {
		return nil, nil
	}
	if matchNumber > len(matches) {
		return nil, wire.Errorf(wire.CodeBadRequest, "match is %d, but the query has only %d matches", matchNumber, len(matches))
	}
	for _, match := range matches[:min(len(matches), maxListedMatches)] {
		reply.Matches = append(reply.Matches, fmt.Sprintf("%.40s (%s), %d chars", match.Tool, match.Target, match.Chars))
	}
	return &matches[matchNumber-1].indexEntry, nil
}

// listCandidates returns the results that may match request.Query, in rank order, from the branches on which
// request.Secret was used.
func (f *Finder) listCandidates(ctx context.Context, request *wire.RecallRequest) (candidates []*candidate, _ error) {
	grants, err := f.Store.ListGrants(ctx, request.Secret, request.Tenant, maxBranches)
	if err != nil {
		return nil, err
	}
	var corruptionErr error
	for _, grant := range grants {
		err := f.WithSession(ctx, grant.Token, func(session *store.Session) {
			if session.State.Epoch() == grant.Epoch {
				candidates = appendCandidates(candidates, session, grant.Branch, request.Query)
			}
		})
		if store.HasCode(err, wire.CodeDamaged) { // a corrupt session must not hide matches in other sessions
			corruptionErr = err
		} else if err != nil {
			return nil, err
		}
	}
	if len(candidates) == 0 {
		return nil, corruptionErr
	}
	slices.SortStableFunc(candidates, compareCandidates)
	promoteLongestResults(candidates)
	return candidates, nil
}

// promoteLongestResults moves the longest result of each tool call to the best rank among that call's results. An agent
// that truncates its own old results, as Gemini CLI does, leaves the original on an earlier branch.
func promoteLongestResults(rankedCandidates []*candidate) {
	type callKey struct {
		messageDigest         wire.Digest
		messageIndex, ordinal int
	}
	bestIndexByCall := map[callKey]int{}
	for i, current := range rankedCandidates {
		key := callKey{current.CallMessageDigest, current.MessageIndex, current.Ordinal}
		if bestIndex, found := bestIndexByCall[key]; !found {
			bestIndexByCall[key] = i
		} else if current.Chars > rankedCandidates[bestIndex].Chars && current.quality == rankedCandidates[bestIndex].quality {
			rankedCandidates[bestIndex], rankedCandidates[i] = current, rankedCandidates[bestIndex]
		}
	}
}

func appendCandidates(candidates []*candidate, session *store.Session, branch uint64, query string) []*candidate {
	truncatedQuery, lastRequestMs, unknownCount := format.TruncateTarget(query), session.State.LastRequestMs(branch), 0
	for result := range session.State.ListResults(branch) {
		quality, needsCallCheck := matchUnknown, true
		switch {
		case result.Target == query:
			quality, needsCallCheck = matchExact, false
		case result.Target == truncatedQuery:
			quality = matchExact
		case strings.Contains(result.Target, query):
			quality, needsCallCheck = matchSubstring, false
		case !result.IsRemoved || unknownCount == maxCallReads:
			continue
		default:
			unknownCount++
		}
		newCandidate := &candidate{Result: result, quality: quality, needsCallCheck: needsCallCheck, lastRequestMs: lastRequestMs, indexEntry: store.ResultLocation{Token: session.Token, Ordinal: result.Ordinal}}
		newCandidate.indexEntry.Body, newCandidate.indexEntry.IsStored = session.FindBodyLocation(result.MessageDigest)
		newCandidate.callLocation, newCandidate.isCallStored = session.FindBodyLocation(result.CallMessageDigest)
		candidates = append(candidates, newCandidate)
	}
	return candidates
}

// loadCallBodies adds to callBodyByDigest the tool call messages of the candidates that have the same session and match
// quality as candidates[0]. A lost body is recorded as nil.
func (f *Finder) loadCallBodies(ctx context.Context, candidates []*candidate, callBodyByDigest map[wire.Digest][]byte) error {
	token := candidates[0].indexEntry.Token
	var locations []store.BodyLocation
	for _, current := range candidates {
		if current.needsCallBody(callBodyByDigest) && current.indexEntry.Token == token && current.quality == candidates[0].quality {
			locations = append(locations, current.callLocation)
		}
	}
	bodies, err := f.Store.ReadBodiesAt(ctx, token, locations...)
	for _, location := range locations {
		callBodyByDigest[location.Digest] = bodies[location.Digest]
	}
	return err
}
