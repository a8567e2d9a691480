package client

// Release drops the view's references to the request's messages, so that the caller can reuse or free them while a
// response streams. Afterwards the view can only be reported. For a degraded request with Branches, the client copies
// the messages for the later backfill, within Options.MaxBacklog.
func (c *Client) Release(view *View) {
	if view == nil || view.isReleased {
		return
	}
	if view.request != nil {
		if view.Degraded != nil && !view.isPeek && !view.isReported {
			session := c.sessions.acquire(view.token)
			c.recordDegradedRequest(session, view, nil)
			c.sessions.release(session)
		}
		view.request.Messages, view.request.Hashes = nil, nil
	}
	view.history, view.isReleased = nil, true
}
