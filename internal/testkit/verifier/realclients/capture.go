package main

import (
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/secateur/secateur/internal/testkit/verifier"
)

// writeCapture writes the requests to path as gzipped JSON lines, with API keys, local paths and the agent's own prose
// redacted.
func writeCapture(path string, entries []verifier.Entry, homeDir, modulesDir string) error {
	redactor := strings.NewReplacer(
		homeDir, "/home/user", modulesDir, "/home/user/node_modules",
		encodeAsDirName(homeDir), encodeAsDirName("/home/user"), anthropicKey, "REDACTED", openAIKey, "REDACTED")
	var buf bytes.Buffer
	gzipWriter, _ := gzip.NewWriterLevel(&buf, gzip.BestCompression) // Only an invalid level causes an error.
	for _, entry := range entries {
		request := entry.Request
		request.Headers = map[string]string{}
		for name, value := range entry.Headers {
			if name != "content-length" {
				request.Headers[name] = redactor.Replace(value)
			}
		}
		var err error
		if request.Body, err = redactProse(redactor.Replace(request.Body)); err != nil {
			return err
		}
		if err := json.MarshalEncode(jsontext.NewEncoder(gzipWriter), request, json.Deterministic(true)); err != nil {
			return err
		}
	}
	if err := gzipWriter.Close(); err != nil {
		return err
	}
	return os.WriteFile(path, buf.Bytes(), 0o644)
}

var nonAlphanumericPattern = regexp.MustCompile(`[^a-zA-Z0-9]`)

// encodeAsDirName encodes path as Claude Code does in a directory name.
func encodeAsDirName(path string) string { return nonAlphanumericPattern.ReplaceAllString(path, "-") }

// redactProse replaces the agent's prose with filler in every JSON string of body, so it is independent of the API
// format.
func redactProse(body string) (string, error) {
	var output strings.Builder
	decoder, encoder := jsontext.NewDecoder(strings.NewReader(body)), jsontext.NewEncoder(&output)
	for {
		token, err := decoder.ReadToken()
		if errors.Is(err, io.EOF) {
			return strings.TrimSuffix(output.String(), "\n"), nil
		}
		if err != nil {
			return "", err
		}
		if token.Kind() == '"' {
			lines := strings.Split(token.String(), "\n")
			for i, line := range lines {
				if isAgentProse(line) {
					lines[i] = generateFiller(line)
				}
			}
			token = jsontext.String(strings.Join(lines, "\n"))
		}
		if err := encoder.WriteToken(token); err != nil {
			return "", err
		}
	}
}

// isAgentProse reports whether line must be redacted. It excludes single words, such as names, IDs and tags, and lines
// that contain a scenario text.
func isAgentProse(line string) bool {
	scenarioTexts := []string{taskPrompt, followUpPrompt, subAgentPrompt, summaryText, finalReplyText, logLineText}
	return strings.Contains(line, " ") && !slices.ContainsFunc(scenarioTexts, func(text string) bool { return strings.Contains(line, text) })
}

// generateFiller returns text with the character count of line. The text starts with one byte of the line's hash, so
// that different lines usually remain different.
func generateFiller(line string) string {
	length, hash := utf8.RuneCountInString(line), sha256.Sum256([]byte(line))
	return (fmt.Sprintf("%x", hash[:1]) + strings.Repeat(" filler", length/7+1))[:length]
}
