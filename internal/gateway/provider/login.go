package provider

import (
	"net/http"
	"net/url"
	"strings"
)

// chatGPTURL is the base URL to which Codex and pi send requests under a ChatGPT login. OpenAI's API rejects those
// requests.
var chatGPTURL = url.URL{Scheme: "https", Host: "chatgpt.com", Path: "/backend-api/codex"}

// ResolveLoginHost returns the base URL and relative path for a subscription request that DefaultURL does not serve.
// For any other request it returns nil and the unchanged path.
func (p *Provider) ResolveLoginHost(path string, header http.Header) (*url.URL, string) {
	if p != OpenAI || header.Get("Chatgpt-Account-Id") == "" {
		return nil, path
	}
	// Codex has the API version in its base URL, and pi adds the last path segment of chatGPTURL itself.
	for _, prefix := range []string{"/v1/", "/codex/"} {
		if remainder, found := strings.CutPrefix(path, prefix); found {
			return &chatGPTURL, "/" + remainder
		}
	}
	return &chatGPTURL, path
}
