// Generating a reply, and generating it again from a cold cache to compare the bits.

import { streamChat } from "./api.js";
import { randomId } from "./conversation.js";

const N_ALTERNATIVES = 5;

// `system` and `sampling` stay with the reply, so that it can be repeated after the settings have changed.
// Generating adds model, fingerprint, seed, nPrompt, nReused, three times in seconds, and `ending`: the
// server's finish_reason, "stopped" or "failed".
export function blankReply({ system, sampling }) {
  return { role: "assistant", system, sampling, content: "", reasoning: "", tokens: [] };
}

// A token's `text` is the characters that it completes, and its `name` is the server's.
function toToken(id, entry, decoder) {
  return {
    id,
    name: entry.token,
    text: decoder.decode(Uint8Array.from(entry.bytes), { stream: true }),
    logprob: entry.logprob,
    best: entry.top_logprobs.map(({ token, logprob }) => ({ name: token, logprob: logprob ?? -Infinity })),
  };
}

function takeChunk(reply, chunk, seconds, decoder) {
  Object.assign(reply, { model: chunk.model, fingerprint: chunk.system_fingerprint, seed: chunk.seed });
  if (chunk.usage) reply.nReused = chunk.usage.prompt_tokens_details.cached_tokens;
  for (const choice of chunk.choices) {
    const entries = choice.logprobs.content;
    entries.forEach((entry, i) => reply.tokens.push(toToken(choice.token_ids[i], entry, decoder)));
    reply.nPrompt ??= choice.prompt_token_ids.length;
    reply.content += choice.delta.content ?? "";
    reply.reasoning += choice.delta.reasoning_content ?? "";
    if (entries.length) reply.firstTokenSeconds ??= seconds;
    if (entries.length) reply.lastTokenSeconds = seconds;
    if (choice.delta.reasoning_content) reply.reasoningSeconds = seconds - reply.firstTokenSeconds;
    if (choice.finish_reason) reply.ending = choice.finish_reason;
  }
}

// Fills in a blank reply, calling onChange as it grows. A failure is kept in it as `error`, with
// `errorStatus`.
export async function generate(reply, messages, signal, onChange) {
  const body = {
    messages,
    ...reply.sampling,
    logprobs: true,
    top_logprobs: N_ALTERNATIVES,
    return_token_ids: true,
    stream_options: { include_usage: true },
  };
  const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  const start = performance.now();
  try {
    for await (const chunk of streamChat(body, signal)) {
      takeChunk(reply, chunk, (performance.now() - start) / 1000, decoder);
      onChange();
    }
  } catch (error) {
    if (signal.aborted) reply.ending ??= "stopped";
    else Object.assign(reply, { ending: "failed", error: error.message, errorStatus: error.status });
  }
}

// ---- Comparing ----

// The server prints each f32 with the digits that give it back, so these are the engine's own bits.
function wordsOf(token) {
  const logprobs = Float32Array.of(token.logprob, ...token.best.map((other) => other.logprob));
  return [token.id, ...new Uint32Array(logprobs.buffer)];
}

// FNV-1a, for the eye alone: the verdict compares the words themselves.
function checksum(tokens) {
  let hash = 0xcbf29ce484222325n;
  for (const word of tokens.flatMap(wordsOf))
    hash = BigInt.asUintN(64, (hash ^ BigInt(word)) * 0x100000001b3n);
  return hash.toString(16).padStart(16, "0");
}

function summarize({ tokens, nPrompt, nReused, firstTokenSeconds, fingerprint }) {
  return {
    nTokens: tokens.length,
    nPrompt,
    nReused,
    firstTokenSeconds,
    fingerprint,
    checksum: checksum(tokens),
  };
}

// The position of the first token that differs or that only one has; or -1.
function findDifference(first, second) {
  const position = first.findIndex(
    (token, i) => !second[i] || `${wordsOf(token)}` !== `${wordsOf(second[i])}`,
  );
  return position < 0 && second.length > first.length ? first.length : position;
}

// A new salt shares nothing with the cache. Gives {runs, difference}, {error}, or null if it was stopped.
export async function repeatCold(reply, messages, signal, onProgress) {
  const sampling = {
    ...reply.sampling,
    seed: reply.seed,
    max_tokens: reply.tokens.length,
    cache_salt: randomId(),
  };
  const cold = blankReply({ system: reply.system, sampling });
  await generate(cold, messages, signal, () => onProgress(cold.tokens.length));
  if (signal.aborted) return null;
  if (cold.error) return { error: cold.error, errorStatus: cold.errorStatus };
  return { runs: [summarize(reply), summarize(cold)], difference: findDifference(reply.tokens, cold.tokens) };
}
