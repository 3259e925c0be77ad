// A panel is rows of 128 bytes in shared memory, as Hopper's warpgroup instructions (wgmma) read
// them. It starts on a multiple of 1,024 bytes, and the 16-byte parts of each row are swizzled so
// that eight rows of one part lie in different banks. Unless WGMMA is set, each warp loads
// its own operands from the same panels.

constexpr int PANEL_BYTES = 128, PART_BYTES = 16, PANEL_PARTS = PANEL_BYTES / PART_BYTES;

__device__ inline int place_in_panel(int row, int part) { return row * PANEL_BYTES + (part ^ row % 8) * PART_BYTES; }

// How wgmma names an operand that starts here. Adding 1 moves it by a part.
__device__ inline unsigned long long describe(const void* start) {
  return shared_address(start) / PART_BYTES % (1 << 14) | 0x4000'0040'0040'0000;
}

// Makes what threads wrote to shared memory visible to wgmma.
__device__ inline void publish_panels() {
  if constexpr (WGMMA) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// A group of wgmma instructions runs in the background.
__device__ inline void begin_group() {
  if constexpr (WGMMA) asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ inline void end_group() {
  if constexpr (WGMMA) asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int STILL_RUNNING>
__device__ void await_groups() {
  if constexpr (WGMMA) asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_RUNNING) : "memory");
}

// Keeps the compiler from moving any use of these sums across the start of a group or a wait.
template <int OCTADS>
__device__ void pin(float (&sums)[OCTADS][4]) {
#pragma unroll
  for (int i = 0; WGMMA && i < 4 * OCTADS; i++) asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}
