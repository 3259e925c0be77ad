// With few tokens, memory is idle during the small kernels between matmuls, and while a narrow matmul
// waits for its chain of tensor core steps. So a block that has asked for all of its own weights
// brings the start of the next matmul's into the device's cache.

// Prefetching keeps to a pace, in bytes a clock cycle for the whole card. A burst would fill the
// queues, and the kernels that run meanwhile would wait behind it.
constexpr int PREFETCH_PIECE = 4096, PREFETCH_PACE = 1800, LOAD_PACE = 1450;
// This much more is asked for when the block's sums are done, for the time until the next launch loads.
// A narrow matmul has left the memory idler, and no kernel after it waits for the memory.
constexpr int LAST_BYTES = 3 << 20, NARROW_LAST_BYTES = 7 << 20, NARROW_ROWS = 48;

// `ring` has been filled with `loaded` bytes since the clock showed `began`.
__device__ inline void prefetch_next(const Ring& ring, const Shape& shape, const char* next, unsigned began, int loaded) {
  const int bytes = shape.next_bytes, last_bytes = shape.halves * shape.rows <= NARROW_ROWS ? NARROW_LAST_BYTES : LAST_BYTES;
  const int stride = gridDim.x * PREFETCH_PIECE;
  int at = blockIdx.x * PREFETCH_PIECE;
  const auto prefetch = [&] {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(next + at), "n"(PREFETCH_PIECE) : "memory");
    at += stride;
  };
  for (unsigned due = began + loaded / LOAD_PACE * gridDim.x; at + PREFETCH_PIECE <= bytes && !ring.is_drained();) {
    const unsigned now = clock();
    if (int(now - due) >= 0) prefetch(), due = now + stride / PREFETCH_PACE;
    else __nanosleep(20);
  }
  for (const int end = min(bytes, at + last_bytes); at + PREFETCH_PIECE <= end;) prefetch();
}
