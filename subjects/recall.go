package subjects

// Recall is the subject on which a gateway requests a pruned result. It contains no session token, because an agent's
// tool call has none.
const Recall = "secateur.recall"
