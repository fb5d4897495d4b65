// A hub on loopback, which counts what it sends and can hold the weights back.

import { createHash } from "node:crypto";
import { readdirSync, readFileSync } from "node:fs";
import { fixture, listen } from "./support.js";

const REVISION = "0123456789abcdef0123456789abcdef01234567";
const PADDING_BYTES = 224 * 1024;
const TINY = fixture("models/llama-8x2");

const hash = (algorithm, ...parts) =>
  parts.reduce((all, part) => all.update(part), createHash(algorithm)).digest("hex");
const whole = (bytes) => ({ bytes, size: bytes.length });

/** A node's first read of a header would take in all of a tiny file, and look like its download. Spaces make it longer. */
function padded(weights) {
  const end = 8 + Number(weights.readBigUInt64LE());
  const bytes = Buffer.concat([weights.subarray(0, end), Buffer.alloc(PADDING_BYTES, " "), weights.subarray(end)]);
  bytes.writeBigUInt64LE(BigInt(end - 8 + PADDING_BYTES));
  return bytes;
}

function tinyFiles() {
  const read = (name) => (name.endsWith(".safetensors") ? padded : Buffer.from)(readFileSync(`${TINY}/${name}`));
  return Object.fromEntries(readdirSync(TINY).map((name) => [name, whole(read(name))]));
}

/** A Llama of about 350 GiB, of which only the header is there. */
function hugeFiles() {
  const [hidden, inner, layers] = [16384, 53248, 58];
  const { "config.json": tiny, "tokenizer.json": tokenizer, "tokenizer_config.json": settings } = tinyFiles();
  const config = {
    ...JSON.parse(tiny.bytes),
    ...{ hidden_size: hidden, intermediate_size: inner, num_hidden_layers: layers, num_attention_heads: 128 },
    ...{ num_key_value_heads: 8, head_dim: 128, attention_bias: false, mlp_bias: false },
  };
  const layer = {
    ...{ input_layernorm: [hidden], post_attention_layernorm: [hidden] },
    ...{ "self_attn.q_proj": [hidden, hidden], "self_attn.o_proj": [hidden, hidden] },
    ...{ "self_attn.k_proj": [1024, hidden], "self_attn.v_proj": [1024, hidden] },
    ...{ "mlp.gate_proj": [inner, hidden], "mlp.up_proj": [inner, hidden], "mlp.down_proj": [hidden, inner] },
  };
  const shapes = { "model.embed_tokens": [300, hidden], lm_head: [300, hidden], "model.norm": [hidden] };
  for (let index = 0; index < layers; index++) {
    for (const [name, shape] of Object.entries(layer)) shapes[`model.layers.${index}.${name}`] = shape;
  }
  const tensors = {};
  let end = 0;
  for (const [name, shape] of Object.entries(shapes)) {
    const start = end;
    end += shape.reduce((product, length) => product * length, 2);
    tensors[`${name}.weight`] = { dtype: "BF16", shape, data_offsets: [start, end] };
  }
  const bytes = Buffer.concat([Buffer.alloc(8), Buffer.from(JSON.stringify(tensors))]);
  bytes.writeBigUInt64LE(BigInt(bytes.length - 8));
  return {
    "config.json": whole(Buffer.from(JSON.stringify(config))),
    "tokenizer.json": tokenizer,
    "tokenizer_config.json": settings,
    "model.safetensors": { bytes, size: bytes.length + end },
  };
}

function entry([path, { bytes, size }]) {
  const lfs = path.endsWith(".safetensors") && { lfs: { oid: hash("sha256", bytes) } };
  return { type: "file", path, size, oid: hash("sha1", `blob ${size}\0`, bytes), ...lfs };
}

/** It has a tiny Llama as `tiny`, and `acme/huge`. */
export async function startHub(tiny) {
  const repositories = { [tiny]: tinyFiles(), "acme/huge": hugeFiles() };
  const hub = { weightBytes: 0, held: undefined };
  const server = await listen(async (request, response) => {
    const path = request.url.split("?")[0];
    const [, repo, kind, rest] = path.match(/^(?:\/api\/models)?\/([^/]+\/[^/]+)\/(\w+)\/\w+\/?(.*)/) ?? [];
    const files = repositories[repo];
    if (path === "/api/models") return response.end("[]");
    // The hub does not tell a missing repository from a private one.
    if (!files) return response.writeHead(401).end();
    if (kind === "revision") return response.end(JSON.stringify({ sha: REVISION }));
    if (kind === "tree") return response.end(JSON.stringify(Object.entries(files).map(entry)));
    if (!files[rest]) return response.writeHead(404).end();

    const { bytes, size } = files[rest];
    const [, first = 0, last] = request.headers.range?.match(/(\d+)-(\d*)/) ?? [];
    const [start, end] = [Number(first), Math.min(size, last ? Number(last) + 1 : size)];
    const body = Buffer.alloc(end - start);
    if (start < bytes.length) bytes.copy(body, 0, start);
    const range = request.headers.range && { "content-range": `bytes ${start}-${end - 1}/${size}` };
    response.writeHead(range ? 206 : 200, { "content-length": body.length, ...range });
    // Headers are read by closed ranges.
    if (last || !rest.endsWith(".safetensors")) return response.end(body);
    hub.weightBytes += body.length;
    response.write(body.subarray(0, body.length / 2));
    await hub.held;
    response.end(body.subarray(body.length / 2));
  });
  /** Files of weights stop halfway, until the result is called. */
  const hold = () => {
    let release;
    hub.held = new Promise((resolve) => {
      release = resolve;
    });
    return release;
  };
  return Object.assign(hub, server, { hold });
}
