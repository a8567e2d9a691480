package simulate

// chain is a persistent linked list, identified by its last node. Chains share their prefixes, so a conversation branch
// allocates only the nodes that it adds. A nil chain is empty.
type chain[T any] struct {
	value  T
	length int
	// skip points to an earlier node (a skew-binary jump pointer), so that any prefix is reachable in a logarithmic
	// number of steps.
	previous, skip *chain[T]
}

func (c *chain[T]) len() int {
	if c == nil {
		return 0
	}
	return c.length
}

// lastValue returns the value of the last node, or the zero value if c is empty.
func (c *chain[T]) lastValue() (value T) {
	if c == nil {
		return value
	}
	return c.value
}

func (c *chain[T]) appendValue(value T) *chain[T] {
	node := &chain[T]{value: value, length: c.len() + 1, previous: c, skip: c}
	if c != nil && c.skip != nil && c.length-c.skip.length == c.skip.length-c.skip.skip.len() {
		node.skip = c.skip.skip
	}
	return node
}

// findLongestPrefix returns the longest prefix of c for which isMatch is true. isMatch must be monotonic: true for a
// prefix implies true for all shorter prefixes.
func (c *chain[T]) findLongestPrefix(isMatch func(*chain[T]) bool) *chain[T] {
	for c != nil && !isMatch(c) {
		if c.skip != nil && !isMatch(c.skip) {
			c = c.skip
		} else {
			c = c.previous
		}
	}
	return c
}

func (c *chain[T]) takePrefix(count int) *chain[T] {
	return c.findLongestPrefix(func(prefix *chain[T]) bool { return prefix.length <= count })
}

func (c *chain[T]) hasPrefix(prefix *chain[T]) bool { return c.takePrefix(prefix.len()) == prefix }

// listPrefixesAfter returns the prefixes of c that have more than count nodes, shortest first.
func (c *chain[T]) listPrefixesAfter(count int) []*chain[T] {
	prefixes := make([]*chain[T], max(c.len()-count, 0))
	for i := len(prefixes) - 1; i >= 0; i-- {
		prefixes[i], c = c, c.previous
	}
	return prefixes
}
