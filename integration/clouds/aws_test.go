package clouds

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"path/filepath"
	"strings"
	"testing"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/service/bedrockruntime"
	"github.com/aws/aws-sdk-go-v2/service/bedrockruntime/document"
	"github.com/aws/aws-sdk-go-v2/service/bedrockruntime/types"
	"github.com/tidwall/gjson"

	"github.com/secateur/secateur/internal/gateway/provider"
	"github.com/secateur/secateur/internal/proxy"
	"github.com/secateur/secateur/internal/proxy/sigv4"
	"github.com/secateur/secateur/internal/testkit/check"
	"github.com/secateur/secateur/internal/testkit/fakeprovider"
	"github.com/secateur/secateur/internal/wire"
)

// inferenceProfileARN contains characters that are escaped once in a URL path and twice in a signature.
const inferenceProfileARN = "arn:aws:bedrock:us-east-1:123456789012:inference-profile/us.anthropic." + sonnetModel

// newAWSClient returns a Bedrock client that loads no configuration, and so looks up no credentials.
func newAWSClient(url, keyID string) *bedrockruntime.Client {
	return bedrockruntime.New(bedrockruntime.Options{
		BaseEndpoint: &url, Region: fakeprovider.AWSRegion, Retryer: aws.NopRetryer{},
		Credentials: credentials.NewStaticCredentialsProvider(keyID, fakeprovider.AWSSecret, ""),
	})
}

var (
	readLogsMessage = types.Message{Role: "user", Content: []types.ContentBlock{&types.ContentBlockMemberText{Value: "Read the logs."}}}
	toolConfig      = &types.ToolConfiguration{Tools: []types.Tool{&types.ToolMemberToolSpec{Value: types.ToolSpecification{
		Name: new("read"), InputSchema: &types.ToolInputSchemaMemberJson{Value: document.NewLazyDocument(map[string]string{"type": "object"})},
	}}}}
)

func TestAWSSDK_ConverseIsPruned(t *testing.T) {
	for _, isStreaming := range []bool{false, true} {
		t.Run(fmt.Sprint("streams=", isStreaming), func(t *testing.T) {
			testFixture := newFixture(t, wire.Config{}, enableSigning)
			client, history := newAWSClient(testFixture.proxyURL, "AKIDOFTHECALLER"), []types.Message{readLogsMessage}
			testFixture.runToolLoop(func(stepIndex int) {
				lastMessage := &history[len(history)-1]
				lastMessage.Content = append(lastMessage.Content, &types.ContentBlockMemberCachePoint{Value: types.CachePointBlock{Type: "default"}})
				reply := callConverse(t, client, history, isStreaming)
				lastMessage.Content = lastMessage.Content[:1]
				toolCall := reply.Content[len(reply.Content)-1].(*types.ContentBlockMemberToolUse).Value
				history = append(history, reply, types.Message{Role: "user", Content: []types.ContentBlock{&types.ContentBlockMemberToolResult{Value: types.ToolResultBlock{
					ToolUseId: toolCall.ToolUseId, Content: []types.ToolResultContentBlock{&types.ToolResultContentBlockMemberText{Value: buildLogText(stepIndex)}},
				}}}})
			})
		})
	}
}

func callConverse(t *testing.T, client *bedrockruntime.Client, history []types.Message, isStreaming bool) types.Message {
	if !isStreaming {
		output := check.Must(client.Converse(t.Context(), &bedrockruntime.ConverseInput{ModelId: new(inferenceProfileARN), Messages: history, ToolConfig: toolConfig}))
		return output.Output.(*types.ConverseOutputMemberMessage).Value
	}
	stream := check.Must(client.ConverseStream(t.Context(), &bedrockruntime.ConverseStreamInput{ModelId: new(inferenceProfileARN), Messages: history, ToolConfig: toolConfig})).GetStream()
	defer stream.Close()
	toolCall := types.ToolUseBlock{Input: document.NewLazyDocument(struct{}{})}
	for event := range stream.Events() {
		if blockStart, isBlockStart := event.(*types.ConverseStreamOutputMemberContentBlockStart); isBlockStart {
			toolUse := blockStart.Value.Start.(*types.ContentBlockStartMemberToolUse).Value
			toolCall.ToolUseId, toolCall.Name = toolUse.ToolUseId, toolUse.Name
		}
	}
	check.NoError(t, stream.Err())
	return types.Message{Role: "assistant", Content: []types.ContentBlock{&types.ContentBlockMemberToolUse{Value: toolCall}}}
}

func TestAWSSDK_InvokeModelIsPruned(t *testing.T) {
	for _, isStreaming := range []bool{false, true} {
		t.Run(fmt.Sprint("streams=", isStreaming), func(t *testing.T) {
			testFixture := newFixture(t, wire.Config{}, enableSigning)
			client, dialogue := newAWSClient(testFixture.proxyURL, "AKIDOFTHECALLER"), newConversation(invokeRoute, sonnetModel)
			testFixture.runToolLoop(func(int) {
				if !isStreaming {
					dialogue.appendResponse(string(check.Must(client.InvokeModel(t.Context(), &bedrockruntime.InvokeModelInput{ModelId: new(inferenceProfileARN), Body: []byte(dialogue.buildBody())})).Body))
					return
				}
				stream := check.Must(client.InvokeModelWithResponseStream(t.Context(),
					&bedrockruntime.InvokeModelWithResponseStreamInput{ModelId: new(inferenceProfileARN), Body: []byte(dialogue.buildBody())})).GetStream()
				defer stream.Close()
				var toolCall string
				for event := range stream.Events() {
					if block := gjson.GetBytes(event.(*types.ResponseStreamMemberChunk).Value.Bytes, "content_block"); block.Exists() {
						toolCall = block.Raw
					}
				}
				check.NoError(t, stream.Err())
				dialogue.appendResponse(`{"content":[` + toolCall + `]}`)
			})
		})
	}
}

func TestSigV4_SignedRequestIsNotEdited(t *testing.T) {
	var upstreamURL string
	testFixture := newFixture(t, wire.Config{}, func(options *proxy.Options) { upstreamURL = *options.FindURLOption(provider.Bedrock) })
	input := &bedrockruntime.ConverseInput{ModelId: new(inferenceProfileARN), Messages: []types.Message{readLogsMessage}, ToolConfig: toolConfig}
	check.Must(newAWSClient(upstreamURL, fakeprovider.AWSKeyID).Converse(t.Context(), input))
	_, err := newAWSClient(testFixture.proxyURL, fakeprovider.AWSKeyID).Converse(t.Context(), input)
	check.Equal(t, "a signature for the proxy's address is rejected", strings.Contains(fmt.Sprint(err), "signature we calculated"), true)

	// The same session is pruned with an API key, and forwarded unchanged with a signature for the provider's host.
	dialogue := newConversation(converseRoute, sonnetModel)
	testFixture.runToolLoop(func(int) { dialogue.runStep(testFixture) })
	signedRequest := check.Must(http.NewRequestWithContext(t.Context(), http.MethodPost, upstreamURL+dialogue.buildPath(), nil))
	signedRequest.Header.Set("X-Secateur-Session", dialogue.sessionID)
	var options proxy.Options
	enableSigning(&options)
	check.NoError(t, options.Signer.Sign(signedRequest, "bedrock", [][]byte{[]byte(dialogue.buildBody())}))
	actual := dialogue.send(testFixture, "Authorization", signedRequest.Header.Get("Authorization"), "X-Amz-Date", signedRequest.Header.Get("X-Amz-Date"))
	check.Equal(t, "status and reason", actual.formatSummary(), "200 signed")
	check.Equal(t, "body", string(testFixture.lastExchange().RawBody), dialogue.buildBody())
}

func TestSigV4_ProxySignsOnlyBedrockModelRequestsWithoutKey(t *testing.T) {
	testFixture := newFixture(t, wire.Config{}, enableSigning, func(options *proxy.Options) {
		check.NoError(t, options.AddUpstream("other="+*options.FindURLOption(provider.Bedrock)))
	})
	for _, testCase := range []struct {
		path, authorization string
		expectSigned        bool
	}{
		{"/model/m/converse", "", true}, {"/t/a/model/m/invoke", "", true}, {"/anthropic/v1/messages", "", true},
		{"/model/m/converse", "Bearer ABSK", false}, {"/guardrail/g/version/1/apply", "", false}, {"/model/../guardrail/converse", "", false},
		{"/u/other/model/m/converse", "", false}, {"/v1/messages", "", false},
	} {
		testFixture.post(testCase.path, "{}", "Authorization", testCase.authorization)
		actual := testFixture.lastExchange()
		check.Equal(t, testCase.path+" "+testCase.authorization, strings.Contains(actual.Header.Get("Authorization"), fakeprovider.AWSKeyID) && actual.Status != http.StatusForbidden, testCase.expectSigned)
	}
}

func TestSigV4_LoadUsesSDKCredentialChain(t *testing.T) {
	missingPath := filepath.Join(t.TempDir(), "missing")
	for name, value := range map[string]string{
		"AWS_EC2_METADATA_DISABLED": "true", "AWS_CONFIG_FILE": missingPath, "AWS_SHARED_CREDENTIALS_FILE": missingPath, "AWS_PROFILE": "",
		"AWS_REGION": "", "AWS_DEFAULT_REGION": "", "AWS_ACCESS_KEY_ID": fakeprovider.AWSKeyID, "AWS_SECRET_ACCESS_KEY": fakeprovider.AWSSecret,
	} {
		t.Setenv(name, value)
	}
	_, err := sigv4.Load(t.Context(), "127.0.0.1")
	check.Equal(t, "error without a region names AWS_REGION", strings.Contains(fmt.Sprint(err), "AWS_REGION"), true)
	testFixture := newFixture(t, wire.Config{}, func(options *proxy.Options) {
		options.Signer = check.Must(sigv4.Load(t.Context(), "vpce-1.bedrock-runtime.us-east-1.vpce.amazonaws.com"))
	})
	check.Equal(t, "status", newConversation(converseRoute, sonnetModel).send(testFixture, "Authorization", "").status, http.StatusOK)
}

func TestAWSSDK_ParsesProxyError(t *testing.T) {
	testFixture := newFixture(t, wire.Config{})
	_, err := newAWSClient(testFixture.proxyURL+"/u/nowhere", "AKID").Converse(t.Context(), &bedrockruntime.ConverseInput{ModelId: new(inferenceProfileARN)})
	if notFoundErr, ok := errors.AsType[*types.ResourceNotFoundException](err); !ok || !strings.Contains(notFoundErr.ErrorMessage(), "--upstream") {
		t.Errorf("Converse error = %v, expected a ResourceNotFoundException that names --upstream", err)
	}
}

func quoteJSON(text string) string { return string(check.Must(json.Marshal(text))) }
