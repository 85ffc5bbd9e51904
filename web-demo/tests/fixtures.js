// A trace and a snapshot that are small enough to check by eye.

export const HOSTILE = "</script><img src=x onerror=console.error(1)>";
const MIB = 2 ** 20;

/**
 * `hidden` is dropped at moment 2 and recomputed at 5, `w` is in the tier from moment 3, and `logits`
 * makes the peak at 2.
 */
export function plan(logitsMib = 8) {
  const buffer = (value, segment, offset, size, start, end, more) => ({
    ...{ value, segment, offset: offset * MIB, bytes: size * MIB, start, end },
    ...more,
  });
  const launch = (phase, kernel, buffer, kind = "launch") => ({ kind, phase, kernel, buffer });
  return {
    format: "tightrope-trace",
    version: 1,
    source: "plan",
    device: HOSTILE,
    budget_bytes: 12 * MIB,
    steps: [],
    events: [
      launch("forward", 0, 1),
      launch("forward", 1, 2),
      { kind: "store", buffer: 0, bytes: 2 * MIB },
      launch("backward", 2),
      launch("backward", 0, 3, "recompute"),
      launch("backward", 2),
    ],
    segments: [
      { purpose: "arena", bytes: 10 * MIB, start: 0, end: 7 },
      { purpose: "tier", bytes: 2 * MIB, start: 0, end: 7 },
    ],
    buffers: [
      buffer(0, 0, 0, 2, 0, 4, { arrival: "existing", departure: "offloaded" }),
      buffer(1, 0, 2, 4, 1, 2, { departure: "dropped" }),
      buffer(2, 0, 2, logitsMib, 2, 4),
      buffer(1, 0, 2, 4, 5, 7, { arrival: "recomputed" }),
      buffer(0, 1, 0, 2, 3, 7, { arrival: "moved", departure: "kept" }),
    ],
    values: [
      { role: "weight", name: "w", dtype: "f32", shape: [512, 1024], site: 0 },
      {
        role: "activation",
        dtype: "f32",
        shape: [1024, 1024],
        site: 1,
        uses: [{ operator: 2, last: 6 }],
      },
      { role: "activation", dtype: "f32", shape: [2048, 1024], site: 2, reason: HOSTILE },
    ],
    kernels: [0, 1, 2].map((operator) => ({ name: `k#${operator}`, operators: [operator] })),
    operators: ["relu", "matmul", "matmul"].map((name, at) => ({ name, site: at + 1 })),
    sites: [
      { file: "src/model.rs", line: 5 },
      { file: "src/model.rs", line: 10, scope: "body/mlp" },
      { file: "src/model.rs", line: 20, scope: HOSTILE },
      { file: "src/model.rs", line: 20, backward: true },
    ],
  };
}

/** One allocation from the user's code, and then a request that is refused for want of a gap. */
export function snapshot() {
  const frames = [
    { filename: "/env/site-packages/torch/nn/modules/linear.py", line: 125, name: "forward" },
    { filename: "/home/project/net.py", line: 41, name: "forward" },
    { filename: "/home/project/train.py", line: 7, name: "<module>" },
  ];
  const [address, size] = [2 ** 40, 6 * MIB];
  const block = {
    address: address + 7 * MIB,
    size,
    requested_size: size,
    state: "active_allocated",
    frames,
  };
  return {
    segments: [{ device: 0, address, total_size: 20 * MIB, blocks: [block] }],
    device_traces: [
      [
        { action: "alloc", addr: block.address, size, frames },
        { action: "oom", size: 10 * MIB, device_free: MIB, frames },
      ],
    ],
  };
}
