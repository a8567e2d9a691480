// Package sigv4 provides Signer, which signs Bedrock requests with the proxy's own AWS credentials.
package sigv4

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"
	"github.com/aws/aws-sdk-go-v2/config"
)

// hostRegionPattern captures the region in a Bedrock host name, including FIPS and VPC endpoints.
var hostRegionPattern = regexp.MustCompile(`(?:^|\.)bedrock[a-z-]*\.([a-z]+(?:-[a-z]+)+-\d+)\.`)

// Signer signs requests for one region. It is safe for concurrent use.
type Signer struct {
	credentials aws.CredentialsProvider
	region      string
	sdkSigner   *v4.Signer
}

// New returns a signer with the given credentials.
func New(credentials aws.CredentialsProvider, region string) *Signer {
	return &Signer{credentials, region, v4.NewSigner()}
}

// Load returns a Signer with credentials from the AWS SDK's default chain, and fails if there are none. The region
// comes from host, or else from the SDK's configuration.
func Load(ctx context.Context, host string) (*Signer, error) {
	var options []func(*config.LoadOptions) error
	if match := hostRegionPattern.FindStringSubmatch(host); match != nil {
		options = append(options, config.WithRegion(match[1]))
	}
	awsConfig, err := config.LoadDefaultConfig(ctx, options...)
	if err != nil {
		return nil, fmt.Errorf("read the AWS configuration: %w", err)
	}
	if awsConfig.Region == "" {
		return nil, fmt.Errorf("find AWS region: host %q contains no region; set AWS_REGION", host)
	}
	if _, err := awsConfig.Credentials.Retrieve(ctx); err != nil {
		return nil, fmt.Errorf("find AWS credentials: %w", err)
	}
	return New(awsConfig.Credentials, awsConfig.Region), nil
}

// IsSigned reports whether r has an AWS signature, which covers its body.
func IsSigned(r *http.Request) bool {
	return strings.HasPrefix(r.Header.Get("Authorization"), "AWS4-") || strings.Contains(r.URL.RawQuery, "X-Amz-Signature=")
}

// CanReplaceSignature reports whether r has no credential, or only a signature in its Authorization header. A request
// with its own API key must not get the proxy's permissions.
func CanReplaceSignature(r *http.Request) bool {
	authorization := r.Header.Get("Authorization")
	hasNoKey := authorization == "" && r.Header.Get("X-Api-Key") == ""
	return strings.HasPrefix(authorization, "AWS4-") || hasNoKey && !IsSigned(r)
}

// Sign replaces any signature of request, whose body is the concatenation of segments. request must not be modified
// afterwards.
func (s *Signer) Sign(request *http.Request, service string, segments [][]byte) error {
	credentials, err := s.credentials.Retrieve(request.Context())
	if err != nil {
		return fmt.Errorf("renew the proxy's AWS credentials: %w", err)
	}
	hash := sha256.New()
	for _, segment := range segments {
		hash.Write(segment)
	}
	for _, name := range [...]string{"Authorization", "X-Amz-Date", "X-Amz-Security-Token", "X-Amz-Content-Sha256", "X-Amz-Region-Set"} {
		request.Header.Del(name)
	}
	return s.sdkSigner.SignHTTP(request.Context(), credentials, request, hex.EncodeToString(hash.Sum(nil)), service, s.region, time.Now())
}
