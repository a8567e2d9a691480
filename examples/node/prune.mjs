// Simulates a gateway that sent a history to its model an hour ago and sends it
// again now, after the cache TTL has expired. Prints the pruned messages, one per line.
import { readFileSync } from 'node:fs';
import { connect } from '@nats-io/transport-node';
import { project, report } from './secateur.mjs';

const [url, session, file] = process.argv.slice(2);
if (!session) {
  console.error('usage: node prune.mjs NATS_URL SESSION_ID [FILE]\nFILE has one message per line, in the openclaw format. Without FILE a sample history is used.');
  process.exit(2);
}

/** @returns {string[]} the messages of an agent that reads twenty long logs */
function buildSampleHistory() {
  const readTurns = Array.from({ length: 20 }, (_, index) => [
    { role: 'assistant', content: [{ type: 'toolCall', id: `call_${index}`, name: 'read', arguments: { path: `${index}.log` } }] },
    { role: 'toolResult', toolCallId: `call_${index}`, toolName: 'read', content: [{ type: 'text', text: `a line of log ${index}\n`.repeat(1000) }] },
  ]);
  return [{ role: 'user', content: 'Check the logs.' }, ...readTurns.flat()].map((message) => JSON.stringify(message));
}

try {
  const lines = file ? readFileSync(file, 'utf8').split('\n').map((line) => line.trim()) : buildSampleHistory();
  const history = lines.filter(Boolean).map((line) => Buffer.from(line));
  const config = { mode: 'cache-ttl', ttl: '5m' };
  const oneHourAgoMs = Date.now() - 3_600_000;

  const nc = await connect({ servers: url });
  try {
    const firstResult = await project(nc, session, history, { config, at: oneHourAgoMs });
    await report(nc, session, firstResult.answer, { success: true, startedAt: oneHourAgoMs });

    const { view, answer } = await project(nc, session, history, { config, at: Date.now() });
    console.error(`${answer.reason}: ${answer.charsBefore} characters became ${answer.charsAfter}`);
    for (const warning of new Set([...firstResult.answer.warnings, ...answer.warnings])) console.error(`warning: ${warning}`);
    for (const message of view) process.stdout.write(`${message}\n`);
  } finally {
    await nc.close();
  }
} catch (error) {
  console.error(String(error));
  process.exitCode = 1;
}
