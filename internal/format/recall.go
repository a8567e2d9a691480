package format

import (
	"bytes"
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/secateur/secateur/internal/descriptor"
	"github.com/secateur/secateur/internal/jsonspan"
	"github.com/secateur/secateur/internal/wire"
)

// ParseResultID parses an ID in the format of descriptor.FormatResultID.
func ParseResultID(id string) (messageDigest wire.Digest, ordinal int, err error) {
	_, err = fmt.Sscanf(id, "%16x-%d", &messageDigest, &ordinal)
	if err != nil || ordinal < 0 || descriptor.FormatResultID(messageDigest, ordinal) != id {
		return 0, 0, fmt.Errorf("invalid result id %.40q: expected a digest and an ordinal, such as 0123456789abcdef-0", id)
	}
	return messageDigest, ordinal, nil
}

// OriginalResult is the unedited content of a tool result.
type OriginalResult struct {
	// Raw is the result's JSON object in the message.
	Raw  []byte
	Text string
	// Files are the images and documents with inline data.
	Files []wire.File
}

// ExtractResultText is like ExtractResult but omits the files.
func ExtractResultText(message []byte, ordinal int) (raw []byte, text string, err error) {
	original, err := ExtractResult(message, ordinal)
	return original.Raw, original.Text, err
}

// ExtractResult returns the result in the message's slot with the given ordinal.
func ExtractResult(message []byte, ordinal int) (original OriginalResult, _ error) {
	// Try every format: the session's format may have changed since the body was stored, and only one format finds a
	// result in a given message.
	for _, spec := range specs {
		parser := Parser{Format: spec.name}
		parser.onResult = func(blocks []contentBlock) {
			if len(parser.descriptor.Slots) == ordinal {
				original = buildOriginalResult(blocks)
			}
		}
		messageDescriptor, err := parser.Describe(message)
		if err != nil {
			return OriginalResult{}, fmt.Errorf("extract result: message %w", err)
		}
		if ordinal < 0 || ordinal >= len(messageDescriptor.Slots) || messageDescriptor.Slots[ordinal].Shape == descriptor.ShapeMedia {
			continue
		}
		slotOffset, object := int(messageDescriptor.Slots[ordinal].From), jsonspan.ParseRoot(message)
		for block := range getFirstPresent(object, "content", "parts").Elements() {
			if block.From < slotOffset && slotOffset < block.To {
				object = block
			}
		}
		original.Raw = object.Raw()
		return original, nil
	}
	return OriginalResult{}, fmt.Errorf("extract result: message has no tool result at ordinal %d", ordinal)
}

func buildOriginalResult(blocks []contentBlock) (original OriginalResult) {
	var texts [][]byte
	for _, block := range blocks {
		if block.text != nil {
			texts = append(texts, block.text.bytes())
		}
		if block.kind != blockImage && !block.isOpaque {
			continue
		}
		if file, location := extractFile(block.span); file.Size > 0 {
			original.Files = append(original.Files, file)
		} else if location != "" {
			texts = append(texts, []byte("[A file kept at "+location+"]"))
		}
	}
	original.Text = string(bytes.Join(texts, []byte("\n")))
	return original
}

// extractFile returns the inline data of an image or document block in any format or, if the data is not inline, the
// file's URL or ID.
func extractFile(block jsonspan.Value) (file wire.File, location string) {
	var visitObject func(object jsonspan.Value, remainingDepth int)
	visitObject = func(object jsonspan.Value, remainingDepth int) {
		for key, value := range object.Members() {
			switch name := key.Text(); {
			case value.Kind() == jsonspan.Object && remainingDepth > 0:
				visitObject(value, remainingDepth-1)
			case name == "media_type", name == "mimeType", name == "mime_type":
				file.MediaType = value.Text()
			case name == "format" && isSet(block.Get("image")): // Converse
				file.MediaType = "image/" + value.Text()
			case name == "bytes", name == "file_data", name == "data" && !object.Get("type").Is("text"):
				file.Data = value.Text()
			case slices.Contains([]string{"url", "image_url", "file_url", "file_id", "uri", "fileUri", "file_uri"}, name):
				location = cmp.Or(location, value.Text())
			}
		}
	}
	const maxFileDepth = 3 // limits the search in nested objects
	visitObject(block, maxFileDepth)
	if header, data, isBase64 := strings.Cut(cmp.Or(file.Data, location), ";base64,"); isBase64 && strings.HasPrefix(header, "data:") {
		file.MediaType, file.Data = strings.TrimPrefix(header, "data:"), data
	}
	if file.Size = len(file.Data); file.MediaType == "" || len(file.MediaType) > wire.MaxNameBytes {
		file.MediaType = "application/octet-stream"
	}
	return file, location
}

// ExtractCallArguments returns the untruncated target and the string arguments of the message's call with callID. A
// descriptor holds only the truncated target.
func ExtractCallArguments(message []byte, callID uint64) (texts []string) {
	for _, spec := range specs {
		parser := Parser{Format: spec.name, onCall: func(call toolCall, target []byte) {
			if hashID(call.id) != callID {
				return
			}
			texts = append(texts, strings.TrimSpace(string(target)), call.arguments.Text())
			for _, value := range call.arguments.Members() {
				texts = append(texts, value.Text())
			}
		}}
		if _, err := parser.Describe(message); err != nil || texts != nil {
			break
		}
	}
	return texts
}

// TruncateTarget truncates a path or command in the same way as descriptor.Call.Target.
func TruncateTarget(target string) string { return truncateTarget([]byte(target)) }
