package dashboard

import (
	"context"
	"net/http"
	"slices"
	"strings"

	"github.com/secateur/secateur/internal/format"
	"github.com/secateur/secateur/internal/recallid"
	"github.com/secateur/secateur/internal/textfmt"
	"github.com/secateur/secateur/internal/wire"
)

// maxTargetBytes and maxTextBytes bound the call target and the result text that the result page shows.
const maxTargetBytes, maxTextBytes = 4 << 10, 128 << 10

// resultPage shows which rounds changed one tool result, and why.
type resultPage struct {
	*sessionDetail
	// Result is the latest change to the result. Rounds are the rounds that changed the result, newest first.
	Result resultChange
	Rounds []*roundDetail
	// IsInHistory is set if a branch still contains the result, and IsReplaced if a branch has an active replacement
	// for it.
	IsInHistory, IsReplaced bool
	// FullTarget is the call's path or command. It is set only if the show level allows paths and Result.Target is
	// shortened.
	FullTarget string
	// Text is the original result. It is set only if the show level allows content and the body is stored.
	Text                 string
	HasText, IsTruncated bool
}

func loadResultPage(ctx context.Context, request *pageRequest) (any, error) {
	detail, err := loadSessionDetail(ctx, request)
	if err != nil {
		return nil, err
	}
	resultID := request.query.Get("result")
	page := &resultPage{sessionDetail: detail, Rounds: slices.DeleteFunc(detail.listRounds(request.ShowLevel), func(round *roundDetail) bool {
		round.Changes = slices.DeleteFunc(round.Changes, func(change resultChange) bool { return change.ID != resultID })
		return len(round.Changes) == 0
	})}
	digest, ordinal, err := format.ParseResultID(resultID)
	if err != nil || len(page.Rounds) == 0 {
		return nil, &pageError{status: http.StatusNotFound, Title: "No such result", Advice: "No round of this session is known to have changed it."}
	}
	if page.Result = page.Rounds[0].Changes[0]; detail.storedSession == nil {
		return page, nil
	}
	for _, branch := range detail.storedSession.State.Summarize().Branches {
		digests, _ := detail.storedSession.State.ListBranchDigests(branch.ID)
		page.IsInHistory = page.IsInHistory || slices.Contains(digests, digest)
		summary, _ := detail.storedSession.State.SummarizeBranch(branch.ID)
		for _, replacement := range summary.Replacements {
			page.IsReplaced = page.IsReplaced || replacement.ID == resultID
		}
	}
	if call, found := detail.resultByID[resultID]; found && request.ShowLevel.AllowsPaths() {
		message, err := detail.readMessage(ctx, request, call.CallMessageDigest)
		if err != nil {
			return nil, err
		}
		if arguments := format.ExtractCallArguments(message, call.CallID); len(arguments) > 0 && arguments[0] != call.Target {
			fullTarget, _ := truncateText(recallid.RedactHandles(arguments[0]), maxTargetBytes)
			page.FullTarget = textfmt.EscapeLines(fullTarget)
		}
	}
	if request.ShowLevel.AllowsContent() {
		message, err := detail.readMessage(ctx, request, digest)
		if err != nil {
			return nil, err
		}
		if _, text, extractErr := format.ExtractResultText(message, ordinal); extractErr == nil {
			text, page.IsTruncated = truncateText(recallid.RedactHandles(text), maxTextBytes)
			page.Text, page.HasText = textfmt.EscapeLines(text), true
		}
	}
	return page, nil
}

// readMessage returns the body of the message with digest, or nil if the body is not stored.
func (d *sessionDetail) readMessage(ctx context.Context, request *pageRequest, digest wire.Digest) ([]byte, error) {
	location, _ := d.storedSession.FindBodyLocation(digest)
	location.Digest = digest // a session with many bodies may have dropped this location
	bodies, err := request.store.ReadBodiesAt(ctx, d.storedSession.Token, location)
	return bodies[digest], err
}

func truncateText(text string, maxBytes int) (prefix string, isTruncated bool) {
	if len(text) <= maxBytes {
		return text, false
	}
	return strings.ToValidUTF8(text[:maxBytes], "") + "…", true
}
