// What the demo says of each workload. Their code is in ../wasm/src/problems, under the same names.

export const PROBLEMS = {
  transformer: {
    title: "Transformer",
    story:
      "One AdamW step of a GPT-2: weights, optimizer state, activations and logits all want room.",
    sizes: {
      full: "distilgpt2, 4 × 512 tokens",
      small: "2 layers of width 64, 8 × 64 bytes of text",
    },
    trains: true,
  },
  holders: {
    title: "Holders",
    story:
      "A speech model whose blocks all feed each other. What is kept for backward, and by whom?",
    sizes: { full: "5 blocks on 8 × 256 × 1,024", small: "3 blocks on 4 × 16 × 1,024" },
    trains: true,
  },
  ownership: {
    title: "Ownership",
    story:
      "A custom WGSL kernel with scratch and a backward, in every layer. The planner owns its memory, so it cannot leak.",
    sizes: { full: "12 layers on 16,384 × 1,024", small: "4 layers on 4,096 × 32" },
    trains: true,
  },
  entropy: {
    title: "Entropy",
    story:
      "−Σ p log p over a segmentation map. Run one operator at a time, each makes a full-size temporary.",
    sizes: { full: "192 × 384 × 1,248", small: "48 × 96 × 312" },
    trains: false,
  },
  expand: {
    title: "Expand",
    story:
      "Expand, gather, multiply and sum. The product is huge, and neither pass has to write it.",
    sizes: { full: "8 × 50³ × 16²", small: "4 × 20³ × 16²" },
    trains: false,
  },
  offload: {
    title: "Offload",
    story:
      "Gradients of a product whose factors the caller still holds. Offload moves each value once, behind every handle.",
    sizes: { full: "two of 8 × 4,096 × 4,096", small: "two of 8 × 384 × 384" },
    trains: false,
  },
};
