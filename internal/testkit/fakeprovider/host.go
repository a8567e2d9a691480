package fakeprovider

import (
	"net/http"
	"slices"
	"strings"
)

// A Vendor identifies a simulated host, which serves only that vendor's paths and rejects other vendors' API keys.
type Vendor string

// The supported vendors.
const (
	Anthropic Vendor = "Anthropic"
	OpenAI    Vendor = "OpenAI"
	google    Vendor = "Google"
)

// apisByVendor lists each vendor's endpoints. Anthropic also serves Chat, for OpenAI's SDKs.
var apisByVendor = map[Vendor][]API{
	Anthropic: {Messages, CountTokens, Chat},
	OpenAI:    {Chat, Responses, Compact},
}

// checkHost checks the API key before the path, because a key sent to the wrong vendor has leaked even if the path does
// not exist.
func (v Vendor) checkHost(request Request) *requestError {
	if v == "" {
		return nil
	}
	for _, headerName := range []string{"Authorization", "X-Api-Key", "X-Goog-Api-Key"} {
		if issuer := detectKeyIssuer(headerName, request.Header.Get(headerName)); issuer != "" && issuer != v {
			return newRequestError(http.StatusUnauthorized, "%s: a key for %s was sent to %s", headerName, issuer, v)
		}
	}
	if !slices.Contains(apisByVendor[v], request.API) {
		return newNotFoundError(request)
	}
	return nil
}

// detectKeyIssuer returns the vendor that issued the API key in value, or "" if neither the key's prefix nor headerName
// identifies one.
func detectKeyIssuer(headerName, value string) Vendor {
	switch key := strings.TrimPrefix(value, "Bearer "); {
	case key == "":
		return ""
	case strings.HasPrefix(key, "sk-ant-"):
		return Anthropic
	case strings.HasPrefix(key, "sk-proj-"), strings.HasPrefix(key, "sk-svcacct-"):
		return OpenAI
	case strings.HasPrefix(key, "AIza"), headerName == "X-Goog-Api-Key":
		return google
	}
	return ""
}
