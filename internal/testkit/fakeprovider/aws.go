package fakeprovider

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// The only AWS credentials whose signatures the provider accepts, and their region.
const (
	AWSKeyID  = "AKIDFAKEPROVIDER"
	AWSSecret = "dummy-secret"
	AWSRegion = "us-east-1"
)

var authorizationPattern = regexp.MustCompile(`^AWS4-HMAC-SHA256 Credential=([^/]+)/(\d{8})/[^,]+, ?SignedHeaders=([^,]+), ?Signature=([0-9a-f]+)$`)

// checkSignature verifies the request according to AWS's documentation of Signature Version 4. The query is not
// canonicalized, because no implemented endpoint has query parameters.
func (r *Request) checkSignature() *requestError {
	match := authorizationPattern.FindStringSubmatch(r.Header.Get("Authorization"))
	if match == nil || match[1] != AWSKeyID {
		return newRequestError(http.StatusForbidden, "The security token included in the request is invalid.")
	}
	service, signedHeaderNames := "bedrock", strings.Split(match[3], ";")
	if r.Route == BedrockMessages {
		service = "bedrock-mantle"
	}
	var canonicalHeaders strings.Builder
	for _, name := range signedHeaderNames {
		value := strings.Join(r.Header.Values(name), ",")
		switch name {
		case "host":
			value = r.Host
		case "content-length":
			value = strconv.Itoa(len(r.RawBody))
		}
		fmt.Fprintf(&canonicalHeaders, "%s:%s\n", name, strings.Join(strings.Fields(value), " "))
	}
	canonicalRequest := fmt.Sprintf("%s\n%s\n%s\n%s\n%s\n%x", r.Method, escapeCanonicalPath(r.RawPath), r.Query, &canonicalHeaders, match[3], sha256.Sum256(r.RawBody))
	scope := []string{match[2], AWSRegion, service, "aws4_request"}
	stringToSign := fmt.Sprintf("AWS4-HMAC-SHA256\n%s\n%s\n%x", r.Header.Get("X-Amz-Date"), strings.Join(scope, "/"), sha256.Sum256([]byte(canonicalRequest)))
	key := []byte("AWS4" + AWSSecret)
	for _, hmacInput := range append(scope, stringToSign) {
		mac := hmac.New(sha256.New, key)
		mac.Write([]byte(hmacInput))
		key = mac.Sum(nil)
	}
	if fmt.Sprintf("%x", key) != match[4] || !slices.Contains(signedHeaderNames, "host") {
		return newRequestError(http.StatusForbidden, "The request signature we calculated does not match the signature you provided.")
	}
	return nil
}

var reservedCharPattern = regexp.MustCompile(`[^A-Za-z0-9/_.~-]`)

// escapeCanonicalPath percent-encodes an already escaped path a second time, for the canonical request.
func escapeCanonicalPath(path string) string {
	return reservedCharPattern.ReplaceAllStringFunc(path, func(character string) string { return fmt.Sprintf("%%%02X", character) })
}

func newAWSEventStream() chunkedResponse {
	return chunkedResponse{status: http.StatusOK, isStream: true, contentType: "application/vnd.amazon.eventstream"}
}

// appendAWSFrame appends one binary message in AWS's event stream encoding.
func (r *chunkedResponse) appendAWSFrame(eventType, format string, args ...any) {
	// frameOverheadBytes covers two lengths and two CRC-32 checksums of 4 bytes each.
	const stringType, frameOverheadBytes = 7, 16
	var headers []byte
	for _, header := range [][2]string{{":event-type", eventType}, {":content-type", "application/json"}, {":message-type", "event"}} {
		headers = append(append(append(headers, byte(len(header[0]))), header[0]...), stringType)
		headers = append(binary.BigEndian.AppendUint16(headers, uint16(len(header[1]))), header[1]...)
	}
	payload := fmt.Appendf(nil, format, args...)
	frame := binary.BigEndian.AppendUint32(nil, uint32(frameOverheadBytes+len(headers)+len(payload)))
	frame = binary.BigEndian.AppendUint32(frame, uint32(len(headers)))
	frame = slices.Concat(binary.BigEndian.AppendUint32(frame, crc32.ChecksumIEEE(frame)), headers, payload)
	r.chunks = append(r.chunks, binary.BigEndian.AppendUint32(frame, crc32.ChecksumIEEE(frame)))
}
