package subjects

// Workers is the subject on which workers announce their membership to each other.
const Workers = "secateur.workers"

// WorkerName is a worker's name as it appears in a subject.
type WorkerName string

// AnyWorker addresses a ping that every worker replies to.
const AnyWorker WorkerName = "any"

// Subject returns the subject on which only this worker receives the requests that the queue group receives on
// sessionSubject.
func (w WorkerName) Subject(sessionSubject string) string {
	return "secateur.home." + string(w) + "." + sessionSubject
}

// PingSubject returns the subject of the worker's reachability check.
func (w WorkerName) PingSubject() string { return w.Subject("ping") }
