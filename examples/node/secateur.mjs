// A small client for docs/protocol.md, in JSON. It keeps no state between calls,
// so it digests the whole history each time and has no edits to fall back on.
import { createHash, randomUUID } from 'node:crypto';

/**
 * @typedef {import('@nats-io/transport-node').NatsConnection} Connection
 * @typedef {{count: number, digest: string}} Base
 * @typedef {{epoch: number, revision: number}} Position
 * @typedef {{code: string, message: string, known?: Position & {bases: Base[]}}} ErrorBody
 * @typedef {{index: number, size: number, parts: {text?: string, from?: number, to?: number}[]}} Edit
 * @typedef {Position & {id: string, reason: string, edits: Edit[], version: number, digest: string,
 *   moreEditsFrom?: number, charsBefore: number, charsAfter: number, warnings: string[]}} Answer
 */

const TIMEOUT_MS = 10_000;
const MAX_PAGE_MESSAGES = 2000;

class PoolError extends Error {
  /** @param {ErrorBody} errorBody */
  constructor({ code, message, known }) {
    super(`${code}: ${message}`);
    this.known = known;
  }
}

/** @type {(bytes: Buffer) => string} */
const computeDigest = (bytes) => createHash('sha256').update(bytes).digest('hex').slice(0, 16);

/** @type {(session: string) => string} */
const encodeSessionId = (session) => Buffer.from(session).toString('latin1')
  .replace(/[^\w-]/g, (byte) => `=${byte.charCodeAt(0).toString(16).toUpperCase().padStart(2, '0')}`);

/** @type {(nc: Connection, subject: string, body: string | Buffer) => Promise<Answer>} */
async function sendRequest(nc, subject, body) {
  const reply = await nc.request(subject, body, { timeout: TIMEOUT_MS });
  /** @type {Answer & {error?: ErrorBody}} */
  const answer = reply.json();
  if (answer.error) throw new PoolError(answer.error);
  return answer;
}

/**
 * Copies the messages into the body unchanged, because an edit's offsets count their bytes.
 * @type {(fields: object, messages: Buffer[]) => Buffer}
 */
const buildRequestBody = (fields, messages) => Buffer.concat([
  Buffer.from(`${JSON.stringify(fields).slice(0, -1)},"messages":[`),
  ...messages.flatMap((message, i) => (i > 0 ? [Buffer.from(','), message] : [message])),
  Buffer.from(']}'),
]);

/** @type {(message: Buffer | undefined, edit: Edit) => Buffer} */
function applyEdit(message, { index, size, parts }) {
  if (message?.length !== size || parts.some(({ from = 0, to = 0 }) => from < 0 || from > to || to > size)) {
    throw new Error(`apply edit to message ${index}: got ${message?.length} bytes, expected ${size} with every part in that range`);
  }
  return Buffer.concat(parts.flatMap(({ text = '', from = 0, to = 0 }) => [Buffer.from(text), message.subarray(from, to)]));
}

/**
 * Returns the messages to send to the model, and the pool's answer with the warnings of all pages.
 * @param {Connection} nc
 * @param {string} session
 * @param {Buffer[]} history one JSON text per message, with no white space around it
 * @param {object} fields further fields of the request, such as `route` and `config`
 * @returns {Promise<{view: Buffer[], answer: Answer}>}
 */
export async function project(nc, session, history, fields) {
  const digests = ['0'.repeat(16)];
  for (const message of history) digests.push(computeDigest(Buffer.from(digests.at(-1) + computeDigest(message), 'hex')));
  const commonFields = { ...fields, id: randomUUID(), epoch: 0, revision: 0 };
  /** @type {Set<string>} */
  const warnings = new Set();
  const maxPageBytes = (nc.info?.max_payload ?? 2 ** 20) - buildRequestBody(commonFields, []).length - 1024;

  /** @type {(count: number, messages: Buffer[], extraFields?: object) => Promise<Answer>} */
  async function sendPreRequest(count, messages, extraFields) {
    const body = buildRequestBody({ ...commonFields, ...extraFields, base: { count, digest: digests[count] } }, messages);
    const answer = await sendRequest(nc, `session.${encodeSessionId(session)}.pre-request`, body);
    Object.assign(commonFields, { epoch: answer.epoch, revision: answer.revision });
    for (const warning of answer.warnings) warnings.add(warning);
    return answer;
  }

  /** @type {(count: number) => Promise<Answer>} */
  async function uploadHistoryFrom(count) {
    for (;;) {
      let end = count;
      for (let bytes = 0; end < Math.min(history.length, count + MAX_PAGE_MESSAGES); end++) {
        if ((bytes += history[end].length + 1) > maxPageBytes) break;
      }
      if (end === history.length) return sendPreRequest(count, history.slice(count));
      if (end > count) await sendPreRequest(count, history.slice(count, end), { more: true });
      else await sendFragments(end++);
      count = end;
    }
  }

  /** @type {(index: number) => Promise<void>} */
  async function sendFragments(index) {
    const message = history[index], digest = computeDigest(message), fragmentBytes = Math.floor(maxPageBytes * 3 / 4);
    for (let offset = 0; offset < message.length; offset += fragmentBytes) {
      const data = message.toString('base64', offset, offset + fragmentBytes);
      await sendPreRequest(index, [], { more: true, fragment: { digest, size: message.length, offset, data } });
    }
  }

  // Send the whole history as the base. On a base mismatch, `error.known` lists the prefixes that the pool holds.
  const answer = await sendPreRequest(history.length, []).catch((/** @type {unknown} */ error) => {
    if (!(error instanceof PoolError && error.known)) throw error;
    const { epoch, revision, bases } = error.known;
    Object.assign(commonFields, { epoch, revision });
    return uploadHistoryFrom(bases.find(({ count, digest }) => digests[count] === digest)?.count ?? 0);
  });
  if (answer.digest !== digests.at(-1)) throw new Error(`verify answer: got digest ${answer.digest}, expected ${digests.at(-1)}`);

  const view = [...history];
  for (let part = answer; ;) {
    for (const edit of part.edits) view[edit.index] = applyEdit(history[edit.index], edit);
    if (!part.moreEditsFrom) return { view, answer: { ...answer, warnings: [...warnings] } };
    part = await sendPreRequest(history.length, [], { peek: true, editsFrom: part.moreEditsFrom });
    if (part.version !== answer.version) throw new Error(`read remaining edits: got version ${part.version}, expected ${answer.version}`);
  }
}

/**
 * Reports the outcome of the model request that followed `answer`.
 * @param {Connection} nc
 * @param {string} session
 * @param {Answer} answer
 * @param {{success: boolean, startedAt: number}} outcome
 * @returns {Promise<void>}
 */
export async function report(nc, session, { id, epoch, revision, version }, outcome) {
  await sendRequest(nc, `session.${encodeSessionId(session)}.outcome`, JSON.stringify({ ...outcome, id, epoch, revision, version }));
}
