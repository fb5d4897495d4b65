// A short way in, from a model for one laptop to one for several large machines. Sizes are those of the weights, roughly.

export const CURATED = [
  { name: "HuggingFaceTB/SmolLM2-360M-Instruct", gigabytes: 0.7, note: "Tiny, for a first try" },
  { name: "ibm-granite/granite-3.1-1b-a400m-instruct", gigabytes: 2.7, note: "A small mixture of experts" },
  { name: "Qwen/Qwen3-8B-GGUF:Q4_K_M", gigabytes: 5, note: "Reasoning on one laptop" },
  { name: "openai/gpt-oss-20b", gigabytes: 14, note: "Reasoning and tools" },
  { name: "Qwen/Qwen3-30B-A3B-GGUF:Q4_K_M", gigabytes: 19, note: "Fast on CPUs" },
  { name: "openai/gpt-oss-120b", gigabytes: 65, note: "Reasoning and tools" },
  { name: "Qwen/Qwen3-235B-A22B-GGUF:Q4_K_M", gigabytes: 142, note: "For several machines" },
  { name: "mlx-community/DeepSeek-V3.1-4bit", gigabytes: 378, note: "For several large machines" },
];
