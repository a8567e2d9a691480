package clouds

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"google.golang.org/genai"

	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/wire"
)

func newGoogleClient(t *testing.T, url string, backend genai.Backend) *genai.Client {
	// With an explicit APIKey and HTTPClient, the SDK looks up no credentials.
	return check.Must(genai.NewClient(t.Context(), &genai.ClientConfig{
		APIKey: "AIza-dummy", Backend: backend, HTTPClient: new(http.Client), HTTPOptions: genai.HTTPOptions{BaseURL: url},
	}))
}

var readToolConfig = &genai.GenerateContentConfig{Tools: []*genai.Tool{{FunctionDeclarations: []*genai.FunctionDeclaration{{Name: "read"}}}}}

func TestGoogleSDK_GenerateContentIsPruned(t *testing.T) {
	for _, testCase := range []struct {
		backend     genai.Backend
		isStreaming bool
	}{{genai.BackendGeminiAPI, false}, {genai.BackendGeminiAPI, true}, {genai.BackendVertexAI, true}} {
		t.Run(fmt.Sprint(testCase), func(t *testing.T) {
			testFixture := newFixture(t, wire.Config{})
			models, history := newGoogleClient(t, testFixture.proxyURL, testCase.backend).Models, genai.Text("Read the logs.")
			testFixture.runToolLoop(func(stepIndex int) {
				if testCase.isStreaming {
					for chunk, err := range models.GenerateContentStream(t.Context(), geminiModel, history, readToolConfig) {
						check.NoError(t, err)
						history = append(history, chunk.Candidates[0].Content)
					}
				} else {
					history = append(history, check.Must(models.GenerateContent(t.Context(), geminiModel, history, readToolConfig)).Candidates[0].Content)
				}
				response := []map[string]any{{"output": buildLogText(stepIndex)}, {"text": buildLogText(stepIndex), "status": 0}}[stepIndex%2]
				history = append(history, genai.NewContentFromFunctionResponse("read", response, genai.RoleUser))
			})
			check.Must(models.CountTokens(t.Context(), geminiModel, history, nil))
			check.Equal(t, "countTokens request is edited", strings.Contains(string(testFixture.lastExchange().Body), "Tool result trimmed"), true)
		})
	}
}

func TestFakeGemini_RejectsInvalidRequests(t *testing.T) {
	testFixture := newFixture(t, wire.Config{})
	const skipSignature = `,"thoughtSignature":"skip_thought_signature_validator"`
	for _, testCase := range []struct{ signature, response, expected string }{
		{skipSignature, `"name":"read","response":{}`, ""},
		{``, `"name":"read","response":{}`, "missing a thought_signature"},
		{`,"thoughtSignature":"AAAA"`, `"name":"read","response":{}`, "Corrupted"},
		{skipSignature, `"name":"read","response":"text"`, "is an object"},
		{skipSignature, `"name":"read","response":{},"parts":[{"text":"a"}]`, "inlineData"},
		{skipSignature, `"name":"other","response":{}`, "immediately after"},
	} {
		testFixture.post("/v1beta/models/"+geminiModel+":generateContent?key=dummy", `{"contents":[{"parts":[{"text":"go"}]},`+
			`{"role":"model","parts":[{"functionCall":{"name":"read"}`+testCase.signature+`}]},{"parts":[{"functionResponse":{`+testCase.response+`}}]}]}`)
		if actual := testFixture.lastExchange().Rejection; !strings.Contains(actual, testCase.expected) || (actual == "") != (testCase.expected == "") {
			t.Errorf("rejection for %v = %q, expected %q", testCase, actual, testCase.expected)
		}
	}
}
