package provider

import (
	"cmp"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
)

// vendorTraits identify a request as intended for the hosts of one vendor.
type vendorTraits struct {
	// vendorName is set if the vendor's name differs from Provider.Title.
	vendorName string
	// keyPrefixes are the prefixes of the vendor's credentials. The longest match among all vendors wins.
	keyPrefixes []string
	// A credential in headers or queryParameters belongs to this vendor, unless it matches another vendor's key prefix.
	headers, queryParameters []string
	pathPattern              *regexp.Regexp
}

type vendor struct {
	title string
	vendorTraits
}

// unsupportedVendors are the vendors that have no entry in All.
var unsupportedVendors = []vendor{
	{"Azure", vendorTraits{headers: []string{"Api-Key"}, pathPattern: regexp.MustCompile(`^/openai/deployments/`)}},
	{"OpenRouter", vendorTraits{keyPrefixes: []string{"sk-or-"}}},
	{"Groq", vendorTraits{keyPrefixes: []string{"gsk_"}}},
	{"xAI", vendorTraits{keyPrefixes: []string{"xai-"}}},
}

var vendors = func() []vendor {
	allVendors := slices.Clone(unsupportedVendors)
	for _, api := range All {
		allVendors = append(allVendors, vendor{api.getVendorName(), api.traits})
	}
	return allVendors
}()

func (p *Provider) getVendorName() string { return cmp.Or(p.traits.vendorName, p.Title) }

// sharedKeyHeaders carry the credentials of more than one vendor.
var sharedKeyHeaders = []string{"Authorization", "X-Api-Key"}

// DescribeVendorMismatch describes the credential or path of a request that belongs to another vendor, such as "a key
// for Google", or returns "". An unrecognized credential is not a mismatch, so that new key formats keep working.
func (p *Provider) DescribeVendorMismatch(path string, query url.Values, header http.Header) string {
	for _, title := range listKeyVendors(query, header) {
		if title != "" && title != p.getVendorName() {
			return "a key for " + title
		}
	}
	path, _ = url.PathUnescape(path) // Clients differ on whether ":" is escaped.
	for _, candidate := range vendors {
		if candidate.title != p.getVendorName() && candidate.pathPattern != nil && candidate.pathPattern.MatchString(path) {
			return "a path for " + candidate.title
		}
	}
	return ""
}

// listKeyVendors returns the vendor title for each credential of a request, because some clients send several. The
// title of an unrecognized credential is "".
func listKeyVendors(query url.Values, header http.Header) (titles []string) {
	addKeys := func(values []string, defaultTitle string) {
		for _, value := range values {
			if value != "" {
				titles = append(titles, findKeyVendor(value, defaultTitle))
			}
		}
	}
	for _, name := range sharedKeyHeaders {
		addKeys(header.Values(name), "")
	}
	for _, candidate := range vendors {
		for _, name := range candidate.headers {
			addKeys(header.Values(name), candidate.title)
		}
		for _, name := range candidate.queryParameters {
			addKeys(query[name], candidate.title)
		}
	}
	return titles
}

func findKeyVendor(key, defaultTitle string) string {
	if scheme, token, _ := strings.Cut(key, " "); strings.EqualFold(scheme, "Bearer") {
		key = strings.TrimSpace(token)
	}
	title, maxPrefixLength := defaultTitle, 0
	for _, candidate := range vendors {
		for _, prefix := range candidate.keyPrefixes {
			if len(prefix) > maxPrefixLength && strings.HasPrefix(key, prefix) {
				title, maxPrefixLength = candidate.title, len(prefix)
			}
		}
	}
	return title
}
