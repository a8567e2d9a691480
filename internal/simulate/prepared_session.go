package simulate

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"

	"github.com/secateur/secateur/internal/agentlog"
	"github.com/secateur/secateur/internal/settings"
	"github.com/secateur/secateur/internal/wire"
)

// largeWindowTokens is the extended context window that models offer beyond their standard window.
const largeWindowTokens = 1_000_000

// preparedSession is a recorded session with all policy-independent data precomputed.
type preparedSession struct {
	format wire.Format
	parser *messageParser
	calls  []call
	// staticPrefixTokens is the size of the prefix that stays cached when the history is edited.
	staticPrefixTokens int64
	models             []*model
	notes              []string
}

// call is one model request.
type call struct {
	*agentlog.Request
	*model
	transcript *transcript
	// weight is the size of the unpruned history, in the pipeline's weighted characters.
	weight int64
	// promptTokens is the size of the unpruned prompt.
	promptTokens  int64
	replyMessages []*message
	// isDuplicate reports that another log also contains the request and is charged for it.
	isDuplicate  bool
	dependencies []dependency
}

func newPreparedSession(session *agentlog.Session, duplicateKeys map[uint64]bool, options *Options) (*preparedSession, error) {
	format := wire.Format(session.Format)
	prepared := &preparedSession{format: format, parser: newMessageParser(format), calls: make([]call, len(session.Requests)), notes: slices.Clone(session.Notes)}
	cacheTTL, modelByKey := cmp.Or(options.CacheTTL, detectCacheTTL(session)), map[modelKey]*model{}
	for i := range session.Requests {
		request := &session.Requests[i]
		key := modelKey{request.Model, int64(request.ContextWindow)}
		sessionModel := modelByKey[key]
		if sessionModel == nil {
			sessionModel = newModel(key, format, cacheTTL, options)
			modelByKey[key] = sessionModel
		}
		if !request.HasFailed && !slices.Contains(prepared.models, sessionModel) {
			prepared.models = append(prepared.models, sessionModel)
		}
		prepared.expandWindow(sessionModel, int64(request.Usage.PromptTokens))
		modelCall := &prepared.calls[i]
		if *modelCall = (call{Request: request, model: sessionModel, promptTokens: int64(request.Usage.PromptTokens), isDuplicate: duplicateKeys[request.DeduplicationKey]}); request.PrefixLength > 0 {
			modelCall.transcript = prepared.calls[i-1-request.SkippedRequestCount].transcript.takePrefix(request.PrefixLength)
		}
		if err := modelCall.parseMessages(prepared.parser); err != nil {
			return nil, fmt.Errorf("request %d: message %w", i+1, err)
		}
	}
	if err := prepared.validateFormat(session.Source); err != nil {
		return nil, err
	}
	prepared.addModelNotes(options)
	prepared.computeSizes()
	prepared.findDependencies()
	return prepared, nil
}

// parseMessages parses the new messages and the reply of c.
func (c *call) parseMessages(parser *messageParser) error {
	if c.transcript != nil {
		c.weight = c.transcript.value.cumulativeWeight
	}
	for _, raw := range c.NewMessages {
		parsedMessage, err := parser.parseMessage(raw)
		if err != nil {
			return err
		}
		if parsedMessage.isRestart {
			c.weight = 0
		}
		c.weight += parsedMessage.weight
		parsedMessage.cumulativeWeight, c.transcript = c.weight, c.transcript.appendValue(parsedMessage)
	}
	for _, raw := range c.Reply {
		if parsedMessage, err := parser.parseMessage(raw); err == nil && parsedMessage.isFromModel() {
			c.replyMessages = append(c.replyMessages, parsedMessage)
		}
	}
	return nil
}

// toolResultPattern matches the JSON keys and types that identify a tool result in known agent formats. The pattern
// cannot match inside a JSON string, where quotes are escaped.
var toolResultPattern = regexp.MustCompile(`(?i)"(type|role)":"(tool|function)[-_]?(result|response|output|return|invocation)"|[{,]"(tool|function)[-_]?(result|response)s?":[{\[]`)

// validateFormat rejects a log that would show no savings only because its messages are in an unrecognized format. A
// log with a parsed tool result is valid. Any other log is rejected in these cases:
//   - A message matches toolResultPattern.
//   - No history has any weight, unless the log is a single request that failed or has a recorded size.
func (s *preparedSession) validateFormat(source string) error {
	hasContent, hasUnparsedResults := false, false
	for i := range s.calls {
		modelCall := &s.calls[i]
		hasContent = hasContent || modelCall.weight > 0
		if slices.ContainsFunc(modelCall.transcript.listPrefixesAfter(modelCall.PrefixLength), func(prefix *transcript) bool { return len(prefix.value.results) > 0 }) {
			return nil
		}
		hasUnparsedResults = hasUnparsedResults || slices.ContainsFunc(modelCall.NewMessages, toolResultPattern.Match)
	}
	if hasUnparsedResults || !hasContent && s.requiresContent() {
		return fmt.Errorf("log was detected as %s, but its messages are not in format %s: the log may be another agent's", source, s.format)
	}
	return nil
}

// requiresContent reports whether the log is invalid if no history has any weight. Only a log of a single request that
// failed or has a recorded size is exempt.
func (s *preparedSession) requiresContent() bool {
	return len(s.calls) > 1 || s.calls[0].promptTokens == 0 && !s.calls[0].HasFailed
}

// detectCacheTTL returns "1h" if most cache write tokens of session had a one-hour TTL, and otherwise "".
func detectCacheTTL(session *agentlog.Session) wire.Duration {
	writeTokens, longWriteTokens := 0, 0
	for _, request := range session.Requests {
		writeTokens, longWriteTokens = writeTokens+request.Usage.CacheWriteTokens, longWriteTokens+request.Usage.CacheWrite1hTokens
	}
	if 2*longWriteTokens > writeTokens {
		return "1h"
	}
	return ""
}

// expandWindow rounds the context window of sessionModel up to a multiple of largeWindowTokens if promptTokens, a
// recorded size, exceeds the window.
func (s *preparedSession) expandWindow(sessionModel *model, promptTokens int64) {
	if promptTokens > sessionModel.windowTokens {
		sessionModel.windowTokens = (promptTokens + largeWindowTokens - 1) / largeWindowTokens * largeWindowTokens
		s.addNote("recorded prompts exceed the model's standard context window, so the window is assumed to be %dM tokens", sessionModel.windowTokens/largeWindowTokens)
	}
}

func (s *preparedSession) addModelNotes(options *Options) {
	for _, sessionModel := range s.models {
		if price := sessionModel.properties.InputPrice; sessionModel.id == "" {
			s.addNote("no model is named: priced at $%g per million input tokens", price)
		} else if !sessionModel.properties.HasKnownPrice {
			s.addNote("%.80s is not in the model table: priced at $%g per million input tokens", sessionModel.id, price)
		}
		if sessionModel.properties.BindsThinking && options.Defaults.BoundThinking == settings.ThinkingSkip {
			s.addNote(`%.80s binds thinking to the history, and boundThinking is "skip": a saving needs "drop"`, sessionModel.id)
		} else if sessionModel.properties.BindsThinking {
			s.addNote(`%.80s binds thinking to the history: under cache-ttl and payback the saving needs boundThinking "drop", which discards earlier thinking`, sessionModel.id)
		}
	}
}

func (s *preparedSession) addNote(format string, args ...any) {
	if note := fmt.Sprintf(format, args...); !slices.Contains(s.notes, note) {
		s.notes = append(s.notes, note)
	}
}
