package main

import (
	"path/filepath"
	"testing"

	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/testenv"
	"github.com/secateur/secateur/internal/testkit/verifier"
)

func TestWriteCapture_RedactsPrivateData(t *testing.T) {
	path := filepath.Join(t.TempDir(), "capture.jsonl.gz")
	check.NoError(t, writeCapture(path, []verifier.Entry{{
		Headers: map[string]string{"authorization": "Bearer " + openAIKey, "content-length": "1"},
		Body:    `{"system":"<env>\nYou are an élite agent.","input":["` + taskPrompt + `","/srv/a.b/0.log","-srv-a-b-project",1.50]}`}}, "/srv/a.b", "/srv/modules"))
	request := testenv.ReadGzipJSONLines[verifier.Request](t, path)[0]
	check.Equal(t, "headers", request.Headers, map[string]string{"authorization": "Bearer REDACTED"})
	hash := generateFiller("You are an élite agent.")[:2]
	check.Equal(t, "body", request.Body,
		`{"system":"<env>\n`+hash+` filler filler filler","input":["`+taskPrompt+`","/home/user/0.log","-home-user-project",1.50]}`)
}
