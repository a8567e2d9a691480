package recall

import (
	"strings"
	"unicode/utf8"

	"github.com/secateur/secateur/internal/format"
	"github.com/secateur/secateur/internal/wire"
)

// These limits keep a page and its notes below the sizes at which coding agents truncate tool output: 40,000 bytes in
// Codex and 2,000 lines in opencode. OpenClaw's limit is lower, so its configuration requests smaller pages.
const (
	maxPageBytes = 38_000
	maxPageLines = 1980
)

// maxJSONExpansion is the maximum number of bytes that JSON escaping produces for one input byte.
const maxJSONExpansion = 6

// fillReply copies the part of original that request selects into reply, within budgetBytes.
func fillReply(reply *wire.RecallReply, original *format.OriginalResult, request *wire.RecallRequest, budgetBytes int) error {
	if request.File > 0 {
		if request.File > len(original.Files) {
			return wire.Errorf(wire.CodeBadRequest, "file is %d, but the result has only %d files", request.File, len(original.Files))
		}
		reply.Files = []wire.File{sliceFile(original.Files[request.File-1], request.Offset, budgetBytes)}
		return nil
	}
	text := strings.ToValidUTF8(original.Text, "\uFFFD")
	if reply.Chars = utf8.RuneCountInString(text); request.Offset > reply.Chars {
		return wire.Errorf(wire.CodeBadRequest, "offset is %d, but the result has %d characters", request.Offset, reply.Chars)
	}
	maxBytes := min(maxPageBytes, budgetBytes/maxJSONExpansion)
	if request.PageBytes > 0 {
		maxBytes = min(maxBytes, request.PageBytes)
	}
	reply.Text, reply.Next = slicePage(text, request.Offset, max(maxBytes, utf8.UTFMax))
	if request.Offset == 0 {
		budgetBytes -= maxJSONExpansion * len(reply.Text)
		for _, file := range original.Files {
			file = sliceFile(file, 0, max(budgetBytes, 0))
			reply.Files, budgetBytes = append(reply.Files, file), budgetBytes-len(file.Data)
		}
	}
	return nil
}

// slicePage returns the page of text that starts at character offset, and the character offset of the next page, or 0
// after the last page.
func slicePage(text string, offset, maxBytes int) (_ string, nextOffset int) {
	startByte, lineCount := len(text), 0
	for byteIndex, char := range text {
		if nextOffset == offset {
			startByte = byteIndex
		}
		if nextOffset >= offset {
			if byteIndex+utf8.RuneLen(char)-startByte > maxBytes || lineCount == maxPageLines {
				return text[startByte:byteIndex], nextOffset
			}
			if char == '\n' {
				lineCount++
			}
		}
		nextOffset++
	}
	return text[startByte:], 0
}

func sliceFile(file wire.File, offset, budgetBytes int) wire.File {
	remainder := file.Data[min(offset, file.Size):]
	// Base64 needs no JSON escaping except for line breaks, for which a quarter of budgetBytes is reserved.
	file.Data = remainder[:min(len(remainder), budgetBytes*3/4)]
	return file
}
