package fakeprovider

import (
	"regexp"
	"slices"
	"strconv"
	"strings"
)

const bindingBeta = "thinking-binding-controls-2026-08-01"

const thinkingBlockFormat = `{"type":"thinking","thinking":%s,"signature":%q}`

// claudeVersionPattern captures the family, major version and minor version. The minor version has at most two digits,
// which distinguishes it from a date suffix.
var claudeVersionPattern = regexp.MustCompile(`claude-([a-z]+)-(\d+)(?:[-.](\d\d?))?\b`)

// hasDocumentedBinding reports whether model is documented to bind thinking to its prefix: Fable and Mythos from
// version 5.1, and every other family from version 5.5.
func hasDocumentedBinding(model string) bool {
	match := claudeVersionPattern.FindStringSubmatch(model)
	if match == nil {
		return false
	}
	minVersion := []int{5, 5}
	if match[1] == "fable" || match[1] == "mythos" {
		minVersion = []int{5, 1}
	}
	major, _ := strconv.Atoi(match[2])
	minor, _ := strconv.Atoi(match[3]) // 0 if the model name has no minor version
	return slices.Compare([]int{major, minor}, minVersion) >= 0
}

func (b promptBlock) isThinking() bool { return b.kind == "thinking" || b.kind == "redacted_thinking" }

// A thinkingSigner holds the signing state at one position of a conversation. Thinking blocks are excluded from the
// prefix digest and form a separate hash chain, so that a client may omit the oldest thinking blocks but none in the
// middle.
type thinkingSigner struct {
	prefixDigest   string // digest of all preceding blocks other than thinking
	previousDigest string // chain digest of the preceding thinking block
}

func (s thinkingSigner) sign(thinking string) string {
	return s.prefixDigest + "." + s.previousDigest + "." + s.computeChainDigest(thinking)
}

func (s thinkingSigner) computeChainDigest(thinking string) string {
	return computeDigest(s.prefixDigest, s.previousDigest, thinking)
}

// checkThinking verifies the thinking signatures if the model binds thinking. A modified thinking block is always
// rejected. A block whose prefix or chain has changed is rejected, or removed if prefix_mismatch_behavior is
// drop_block.
func (p *prompt) checkThinking(betas []string) *requestError {
	p.hasBindingBeta = slices.Contains(betas, bindingBeta)
	binding := p.body.Get("thinking.block_binding")
	mismatchBehavior := binding.Get("prefix_mismatch_behavior").Str
	if binding.Exists() {
		switch thinkingType := p.body.Get("thinking.type").Str; {
		case !p.hasBindingBeta:
			return newBadRequestError("thinking.block_binding: requires the beta %s", bindingBeta)
		case thinkingType != "adaptive" && thinkingType != "enabled":
			return newBadRequestError("thinking.block_binding: thinking.type must be adaptive or enabled")
		case mismatchBehavior != "" && mismatchBehavior != "error" && mismatchBehavior != "drop_block":
			return newBadRequestError("thinking.block_binding.prefix_mismatch_behavior: must be error or drop_block")
		}
	}

	shouldVerify := p.bindsThinking && !p.isThreadContinuation()
	var keptBlocks []promptBlock
	for _, block := range p.blocks {
		switch {
		case !block.isThinking():
			p.signer.prefixDigest = computeDigest(p.signer.prefixDigest, block.digest)
		case shouldVerify && block.kind == "thinking":
			originalSigner, chainDigest, isAuthentic := parseSignature(block)
			if !isAuthentic {
				return newBadRequestError("%s: Invalid `signature` in `thinking` block", block.path)
			}
			isChainIntact := p.signer.previousDigest == "" || p.signer.previousDigest == originalSigner.previousDigest
			if originalSigner.prefixDigest != p.signer.prefixDigest || !isChainIntact {
				if mismatchBehavior != "drop_block" {
					return newBadRequestError("%s: Invalid `signature` in `thinking` block. The block is bound to a different conversation.", block.path)
				}
				p.droppedPaths = append(p.droppedPaths, block.path)
				continue
			}
			p.signer.previousDigest = chainDigest
		}
		keptBlocks = append(keptBlocks, block)
	}
	p.blocks = keptBlocks
	return nil
}

// parseSignature returns the signer state and chain digest in the signature of block, and whether the thinking text
// still matches that digest.
func parseSignature(block promptBlock) (originalSigner thinkingSigner, chainDigest string, isAuthentic bool) {
	fields := strings.Split(block.value.Get("signature").Str, ".")
	if len(fields) != 3 {
		return thinkingSigner{}, "", false
	}
	originalSigner = thinkingSigner{prefixDigest: fields[0], previousDigest: fields[1]}
	return originalSigner, fields[2], fields[2] == originalSigner.computeChainDigest(block.value.Get("thinking").Str)
}
