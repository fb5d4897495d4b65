// What a node would answer in clusters that no test machine can start: large ones, with GPUs and cables.

const GIB = 2 ** 30;
const MAC = { name: "Metal0", description: "Apple M3 Ultra", offered_bytes: 0, unified: true, unused: null };
const CARD = {
  name: "CUDA0",
  description: "NVIDIA GeForce RTX 4090",
  offered_bytes: 23 * GIB,
  unified: false,
  unused: null,
};

function machine(index, count) {
  const isMac = index % 4 < 3 || index < 3;
  return {
    id: `id${index}`,
    name: index === 3 ? "workstation-under-the-desk.local" : `${isMac ? "studio" : "tower"}-${index + 1}`,
    state: count > 8 && index === count - 2 ? "down" : "up",
    address: `192.0.2.${index + 1}:52416`,
    threads: 16,
    kernels: isMac ? "NEON" : "AVX2",
    worker: true,
    memory_bytes: (isMac ? 192 : 96) * GIB,
    free_bytes: 20 * GIB,
    bytes_per_s: isMac ? 610e9 : 72e9,
    gpus: [isMac ? MAC : CARD],
  };
}

function instance(model, split, shape, groups, gibibytes, seconds) {
  const layers = 48 / groups.length;
  const rank = (node, index) => ({
    node: node.name,
    device: node.gpus[0].name,
    pid: gibibytes * 100 + index,
    bytes: gibibytes * GIB * 0.9,
    reserved_bytes: gibibytes * GIB,
    gpu_bytes: Math.min(gibibytes, 20) * GIB,
    loaded_bytes: gibibytes * GIB * 0.3,
    transports: ["rdma", "tcp"],
    fallbacks: [],
    compute_s: (100 + seconds) * (index === 1 ? 0.8 : 0.5),
    network_s: (100 + seconds) * (index === 1 ? 0.1 : 0.4),
    wait_s: 5,
    tokens: 4000,
  });
  const stage = (group, index) => ({
    layers: { start: Math.round(index * layers), end: Math.round((index + 1) * layers) },
    shares: group.map(() => 1),
  });
  return {
    ...{ id: model, model, split, shape, state: "ready", degraded: false, error: null, only_embeds: false },
    ...{ context: 32768, predicted_decode_tokens_per_s: 41, measured_decode_tokens_per_s: 38.4 },
    ...{ running_requests: 0, queued_requests: 0, stages: groups.map(stage), ranks: groups.flat().map(rank) },
  };
}

export function imaginedStatus(count, seconds = 0) {
  const nodes = Array.from({ length: count }, (_, index) => machine(index, count));
  const up = nodes.filter((node) => node.state === "up");
  const link = (from, to) => {
    const isCabled = [from, to].every((node) => node.gpus[0] === MAC && nodes.indexOf(node) < 8);
    const speed = isCabled
      ? { kind: "rdma", latency_us: 6.4, bytes_per_s: 7.8e9 }
      : { kind: "tcp", latency_us: 142, bytes_per_s: 1.17e9 };
    return { from: from.name, to: to.name, interface: "en3", preferred: true, one_way: false, no_rdma: null, ...speed };
  };
  const links = up.flatMap((from) => up.filter((to) => to !== from).map((to) => link(from, to)));
  const status = {
    nodes,
    links,
    instances: [],
    downloads: [],
    stopped_downloads: [],
    named_models: [],
    pending_removals: [],
    problems: [],
  };
  if (count === 1) return status;

  const [wide, chain] = [up.slice(0, 8).filter((node) => node.gpus[0] === MAC), up.slice(-Math.ceil(count / 3) - 1)];
  const big = instance("Qwen/Qwen3-235B-A22B-GGUF:Q4_K_M", "tensor", `tensor over ${wide.length}`, [wide], 84, seconds);
  const stages = chain.map((node) => [node]);
  const small = instance("openai/gpt-oss-120b", "pipeline", `pipeline over ${chain.length}`, stages, 34, 0);
  status.instances.push({ ...big, running_requests: 2 }, small);
  if (count > 8) {
    const error = "node studio-15 stopped answering while loading, and the rest cannot hold the model; add a node";
    status.instances.push({
      ...instance("mlx-community/DeepSeek-V3.1-4bit", "tensor", "no plan", [], 0, 0),
      state: "failed",
      context: 0,
      error,
    });
    status.downloads.push({
      ...{ node: up[0].name, model: "openai/gpt-oss-20b", state: "downloading", shard: false, peer: null, error: null },
      ...{ done_bytes: 5 * GIB, total_bytes: 13 * GIB, bytes_per_s: 92e6, seconds_left: 93 },
    });
  }
  return status;
}

function preview({ nodes }) {
  const plan = (split, shape, members, speed) => ({
    ...{ split, shape, decode_tokens_per_s: speed, prefill_tokens_per_s: speed * 9, context: 32768 },
    nodes: members.map(({ name }) => ({ name, bytes: (70 / members.length) * GIB })),
  });
  const [one, all] = [nodes.slice(0, 1), nodes.length];
  const spread = [plan("tensor", `tensor over ${all}`, nodes, 88), plan("pipeline", `pipeline over ${all}`, nodes, 47)];
  const reason = "needs 70.0 GiB, and has 20.0 GiB free; lower `--context`, or add a node";
  return {
    plans: [...(all > 1 ? spread : []), plan("pipeline", "single node", one, 45)],
    rejected: nodes.slice(1, 4).map(({ name }) => ({ split: "pipeline", nodes: [name], reason })),
  };
}

const DIAGNOSIS = {
  findings: [
    {
      ...{ code: "rdma-off", severity: "error", host: "studio-2", message: "RDMA is turned off" },
      ...{
        evidence: "rdma_ctl: disabled",
        fix: "start in Recovery, and run `rdma_ctl enable`",
        commands: ["rdma_ctl enable"],
      },
    },
    {
      ...{
        code: "cable-missing",
        severity: "warning",
        host: "studio-1",
        evidence: "",
        fix: "connect port 3 to port 2",
        commands: [],
      },
      message: "no cable joins studio-1 and studio-3, so they have no RDMA with each other",
    },
  ],
  cable_matrix: [
    ["", "to studio-1", "to studio-2", "to studio-3"],
    ["studio-1", "-", "port 1 (en2)", "none"],
    ["studio-2", "port 1 (en2)", "-", "port 2 (en3)"],
    ["studio-3", "none", "port 1 (en2)", "-"],
  ],
};

const ANSWER = [
  { reasoning_content: "They want the physics, **briefly**." },
  {
    content:
      "Air scatters **short wavelengths** most:\n\n| Colour | nm | Scattering |\n|---|--:|--:|\n| Blue | 450 | 5.9 |\n",
  },
  { content: "| Red | 700 | 1.0 |\n\n1. Sunlight holds all colours.\n2. Blue reaches you from *every* direction.\n\n" },
  { content: "```python\ndef scattering(nm: float) -> float:\n    return (700 / nm) ** 4\n```" },
];

function chatStream() {
  const timings = { first_token_ms: 212, cache_n: 0, predicted_n: 96, predicted_per_second: 38.4 };
  const chunks = [
    ...ANSWER.map((delta) => ({ choices: [{ delta }] })),
    { choices: [{ finish_reason: "stop" }], timings },
  ];
  return chunks.map((chunk) => `data: ${JSON.stringify(chunk)}\n\n`).join("");
}

/** The body for a route, or undefined. */
export function imaginedAnswer(count, path) {
  const status = imaginedStatus(count, performance.now() / 1000);
  const copies = status.nodes.map(({ name }) => ({ node: name, extent: "whole" }));
  const models = status.instances.map(({ model }) => ({
    name: model,
    short_names: [],
    bytes: 61 * GIB,
    removable: false,
    copies,
  }));
  if (path === "/v1/chat/completions") return chatStream();
  const answers = {
    "/v1/cluster": status,
    "/v1/cluster/files": { models },
    "/v1/cluster/short-names": { short_names: [] },
    "/v1/cluster/plan": preview(status),
    "/v1/cluster/doctor": count > 2 ? DIAGNOSIS : { findings: [], cable_matrix: [] },
    "/v1/models": { data: models.map(({ name }) => ({ id: name })) },
  };
  return JSON.stringify(answers[path]);
}
