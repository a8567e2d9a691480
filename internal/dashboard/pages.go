package dashboard

import (
	"bytes"
	"cmp"
	"context"
	"embed"
	"errors"
	"html/template"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/secateur/secateur/internal/chart"
	"github.com/secateur/secateur/internal/recallid"
	"github.com/secateur/secateur/internal/report"
	"github.com/secateur/secateur/internal/rollup"
	"github.com/secateur/secateur/internal/textfmt"
	"github.com/secateur/secateur/pipeline"
)

//go:embed web
var webFiles embed.FS

// pageTimeout bounds the loading of one page's data, including the wait for other page requests.
const pageTimeout = 15 * time.Second

// pageSpec describes a page. Its template is web/<name>.html, which receives the result of loadData as
// templateData.Page.
type pageSpec struct {
	name, title string
	// tab is the path of the navigation tab that the page belongs to.
	tab      string
	loadData func(context.Context, *pageRequest) (any, error)
}

var pageByPath = map[string]pageSpec{
	"":           {"overview", "Savings", "./", loadOverviewPage},
	"experiment": {"experiment", "Experiment", "experiment", loadExperimentPage},
	"health":     {"health", "Health", "health", loadHealthPage},
	"sessions":   {"sessions", "Sessions", "sessions", loadSessionListPage},
	"session":    {"session", "Session", "sessions", loadSessionPage},
	"result":     {"result", "Removed result", "sessions", loadResultPage},
}

// pageError is an error that is rendered in place of a page, with an HTTP status.
type pageError struct {
	status                int
	Title, Advice, Detail string
}

func (e *pageError) Error() string { return e.Title }

// templateData is the root value of every page template.
type templateData struct {
	*pageRequest
	Title, Tab string
	Page       any
}

func (s *Server) servePage(w http.ResponseWriter, r *http.Request) {
	path := s.extractPagePath(r)
	if path == "live.js" {
		w.Header().Set("Content-Type", "text/javascript; charset=utf-8")
		_, _ = w.Write([]byte(readWebFile("live.js")))
		return
	}
	spec, found := pageByPath[path]
	if !found {
		http.Error(w, "The dashboard has no such page.", http.StatusNotFound)
		return
	}
	request, err := s.newPageRequest(r)
	data, status := templateData{pageRequest: request, Title: spec.title, Tab: spec.tab}, http.StatusOK
	if err == nil {
		data.Page, err = s.pool.loadPage(r.Context(), request, spec.loadData)
	}
	if err != nil {
		pageErr, isPageError := errors.AsType[*pageError](err)
		if !isPageError {
			pageErr = s.pool.convertToPageError(err)
		}
		spec.name, data.Page, status = "problem", pageErr, pageErr.status
	}
	var body bytes.Buffer
	if err := loadTemplates()[spec.name].ExecuteTemplate(&body, "frame", data); err != nil {
		s.options.Log.Error().Err(err).Msg("render dashboard page")
		http.Error(w, "The page cannot be rendered; see the log for the error.", http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", "text/html; charset=utf-8")
	w.WriteHeader(status)
	_, _ = w.Write(body.Bytes())
}

func readWebFile(name string) string {
	data, err := webFiles.ReadFile("web/" + name)
	if err != nil {
		panic(err) // unreachable: the files are embedded
	}
	return string(data)
}

// loadTemplates returns the templates by page name. It parses them on the first page request, so that parsing does not
// delay an agent's startup.
var loadTemplates = sync.OnceValue(func() map[string]*template.Template {
	functions := template.FuncMap{
		"style": func() template.CSS { return template.CSS(readWebFile("style.css")) },
		"text":  func(text string) string { return textfmt.EscapeLine(recallid.RedactHandles(text)) },
		"comma": humanize.Comma,
		"int":   func(count int64) int { return int(count) },
		"int64": func(count int) int64 { return int64(count) },
		"formatTime": func(timestampMs int64) string {
			return time.UnixMilli(timestampMs).UTC().Format("2 Jan 2006, 15:04:05") + " UTC"
		},
		"formatAge": formatAge, "lookupReasonAdvice": lookupReasonAdvice, "lookupCapabilityAdvice": lookupCapabilityAdvice,
		"describeAction": describeAction, "isUnpruned": rollup.IsUnpruned,
		"buildSessionLink": buildSessionLink, "quoteShellWord": quoteShellWord, "renderProse": renderProse,
		"describeGroup": func(name string) string { return report.DescriptionByGroup[pipeline.Group(name)] },
	}
	parsePage := func(name string) *template.Template {
		return chart.ParsePage(readWebFile("frame.html")+readWebFile("parts.html")+readWebFile(name+".html"), functions)
	}
	templateByName := map[string]*template.Template{"problem": parsePage("problem")}
	for _, spec := range pageByPath {
		templateByName[spec.name] = parsePage(spec.name)
	}
	return templateByName
})

func formatAge(timestampMs int64) string {
	switch age := time.Since(time.UnixMilli(timestampMs)); {
	case age < -time.Minute:
		return "ahead of this clock"
	case age < time.Minute:
		return "just now"
	default:
		return textfmt.FormatMillis(age.Truncate(time.Minute).Milliseconds()) + " ago"
	}
}

// buildLink returns a relative URL for path. queryPairs alternates parameter names and values. A later value replaces
// an earlier one, and an empty value removes the parameter.
func buildLink(path string, queryPairs ...string) string {
	query := url.Values{}
	for i := 0; i+1 < len(queryPairs); i += 2 {
		if query.Set(queryPairs[i], queryPairs[i+1]); queryPairs[i+1] == "" {
			query.Del(queryPairs[i])
		}
	}
	return strings.TrimSuffix(cmp.Or(path, "./")+"?"+query.Encode(), "?")
}

func buildSessionLink(id string, queryPairs ...string) string {
	return buildLink("session", append([]string{"id", id}, queryPairs...)...)
}

// quoteShellWord quotes word so that it remains one argument in a shell command copied from a page.
func quoteShellWord(word string) string { return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'" }
