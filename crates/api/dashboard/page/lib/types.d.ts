// The parts of the node's JSON that the page reads. docs/management.md describes them.

export type Children = import("preact").ComponentChildren;
export type Transport = "shm" | "tcp" | "rdma";

export interface Status {
  nodes: Machine[];
  links: Link[];
  instances: Instance[];
  downloads: Download[];
  stopped_downloads: Download[];
  named_models: { name: string; model: string }[];
  pending_removals: { model: string; node: string }[];
  problems: { node: string; address: string; error: string }[];
}

export interface Machine {
  id: string;
  name: string;
  state: "up" | "down";
  address: string;
  threads: number;
  kernels: string;
  worker: boolean;
  memory_bytes: number;
  free_bytes: number;
  bytes_per_s: number | null;
  gpus?: Gpu[];
}

export interface Gpu {
  name: string;
  description: string;
  offered_bytes: number | null;
  unified: boolean;
  unused: string | null;
}

export interface Link {
  from: string;
  to: string;
  kind: Transport;
  interface: string | null;
  latency_us: number;
  bytes_per_s: number | null;
  preferred: boolean;
  one_way: boolean;
  no_rdma: string | null;
}

export interface Instance {
  id: string;
  model: string;
  split: string;
  shape: string;
  state: "downloading" | "loading" | "ready" | "recovering" | "failed";
  degraded: boolean;
  error: string | null;
  only_embeds: boolean;
  context: number;
  predicted_decode_tokens_per_s: number | null;
  measured_decode_tokens_per_s: number | null;
  running_requests: number;
  queued_requests: number;
  stages: { layers: { start: number; end: number }; shares: number[] }[];
  ranks: Rank[];
}

export interface Rank {
  node: string;
  device?: string;
  pid: number | null;
  bytes: number;
  reserved_bytes: number;
  gpu_bytes?: number;
  loaded_bytes: number;
  transports: Transport[];
  fallbacks: string[];
  compute_s: number;
  network_s: number;
  wait_s: number;
  tokens: number;
}

export interface Download {
  node: string;
  model: string;
  state: "failed" | "waiting" | "checking" | "downloading";
  shard: boolean;
  peer: string | null;
  done_bytes: number;
  total_bytes: number;
  bytes_per_s: number | null;
  seconds_left: number | null;
  error: string | null;
}

export interface StoredModel {
  name: string;
  bytes: number;
  short_names: string[];
  held_bytes?: number | null;
  removable: boolean;
  copies: { node: string; extent: "whole" | "shard" | "partial"; location: string }[];
}

export interface Options {
  split?: string;
  on?: string[];
  transport?: string;
  kv_type?: string;
  context?: number;
}

export interface Plan {
  split: string;
  shape: string;
  decode_tokens_per_s: number;
  prefill_tokens_per_s: number;
  context: number;
  nodes: { name: string; bytes: number; device?: string }[];
}

export interface Preview {
  plans: Plan[];
  rejected: { split: string; nodes: string[]; reason: string }[];
  notes?: string[];
  /** The full name, if a short one was asked for. */
  model?: string;
  download_bytes?: number | null;
}

export interface Finding {
  code: string;
  severity: "error" | "warning" | "info";
  host: string;
  message: string;
  evidence: string;
  fix: string;
  commands: string[];
}

export interface Diagnosis {
  findings: Finding[];
  cable_matrix: string[][];
}

export interface Timings {
  first_token_ms: number;
  cache_n: number;
  prompt_per_second: number | null;
  predicted_n: number;
  predicted_per_second: number | null;
  dropped_messages?: number;
}

// What the browser stores. ../../README.md describes it.

export interface Conversation {
  version: number;
  id: string;
  title: string;
  updated: number;
  model: string;
  /** Counts the changes of `model`. */
  revision: number;
  messages: Message[];
  /** The ids of messages that were removed. */
  removed: string[];
}

export interface Draft {
  text: string;
  pictures: Picture[];
}

export interface Picture {
  id: string;
  name: string;
}

/** One try at an answer. */
export interface Answer {
  content: string;
  model?: string;
  reasoning?: string;
  calls?: { name: string; arguments: string }[];
  failover?: string;
  error?: string;
  ending?: "stop" | "length" | "stopped";
  timings?: Timings;
  /** How many of the first messages the model did not see. */
  left_out?: number;
  /** Its question does not fit the context even alone. */
  is_too_long?: boolean;
}

export interface Message extends Answer {
  id: string;
  /** Counts its changes. */
  revision: number;
  role: "user" | "assistant";
  pictures?: Picture[];
  /** The tries before and after the one that is shown, the oldest first. */
  earlier?: Answer[];
  later?: Answer[];
  /** While a tab writes it: when it was asked for, and when that tab counts as gone. */
  writing?: { since: number; until: number };
}

export interface Settings {
  system: string;
  temperature: string;
  top_p: string;
  max_tokens: string;
  seed: string;
  extra: string;
}
