// Copies KV blocks. The grid has a row of thread blocks for each pair of a source and a target.
// Pages are a multiple of 16 bytes.

__device__ void run(const T* slab, const unsigned* pairs, const unsigned* fence, unsigned* next_fence) {
  const uint4* from = reinterpret_cast<const uint4*>(page_at(slab, pairs[2 * blockIdx.x], blockIdx.y));
  uint4* to = reinterpret_cast<uint4*>(page_at(slab, pairs[2 * blockIdx.x + 1], blockIdx.y));
  for (int i = threadIdx.x; i < PAGE_BYTES / sizeof(uint4); i += THREADS) to[i] = from[i];
}
