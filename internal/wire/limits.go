package wire

const (
	// MaxMessageBytes is Anthropic's limit for a whole request, so no real message exceeds it.
	MaxMessageBytes = 32 << 20
	// MaxHistoryMessages is four times the message count of a 100 MB session of tool loops.
	MaxHistoryMessages = 200_000
	// MaxNestingDepth bounds the depth of a message and of a msgpack body. Real messages have fewer than 20 levels.
	MaxNestingDepth = 256
	// MaxNameBytes bounds request IDs and other short strings that are stored in a session's state.
	MaxNameBytes = 256
	// MaxModelBytes bounds the model name in an outcome. It is the maximum length of an ARN.
	MaxModelBytes = 2048
	// MaxEventResults keeps an audit event within one NATS message.
	MaxEventResults = 4000
	// MaxSafeInteger is the largest timestamp or count that a JavaScript gateway can represent exactly.
	MaxSafeInteger = 1<<53 - 1
)
