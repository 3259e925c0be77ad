// The slab is [block][kv head] of pages, and may pass 2^31 elements. BITS is 0 unless the KV cache
// is quantised.

constexpr int GROUP = HEADS / KV_HEADS;
// With latent attention (MLA), each query has a tail, which is scored against the values.
constexpr int QUERY_DIM = HEAD_DIM + (LATENT ? VALUE_DIM : 0);
constexpr float HALF_OF_CODES = IS_FP8 ? LARGEST_FP8 : (1 << BITS) / 2;

// One stored key or value. With four bits, the even element of each pair is in the low
// half of a byte.
template <int DIM>
struct StoredVector {
  unsigned char bytes[BITS ? DIM * BITS / 8 : DIM * sizeof(T)];

  __device__ float at(int i, float scale) const {
    if (BITS == 0) return float(reinterpret_cast<const T*>(bytes)[i]);
    if (IS_FP8) return widen_fp8(bytes[i]) * scale;
    const int code = BITS == 8 ? bytes[i] : bytes[i / 2] >> i % 2 * 4 & 15;
    return (code - (HALF_OF_CODES - 0.5f)) * scale;
  }
};

struct alignas(16) Page {
  StoredVector<HEAD_DIM> keys[BLOCK_TOKENS];
  StoredVector<VALUE_DIM> values[BLOCK_TOKENS];

  // Only codes are followed by scales: those of the keys, then those of the values.
  __device__ Bf16* scales() const { return reinterpret_cast<Bf16*>(const_cast<Page*>(this + 1)); }
  __device__ float scale(int side, int token) const { return BITS ? float(scales()[side * BLOCK_TOKENS + token]) : 1; }
};

constexpr int PAGE_BYTES = sizeof(Page) + (BITS ? 2 * BLOCK_TOKENS * sizeof(Bf16) : 0);
static_assert(PAGE_BYTES * KV_HEADS == BLOCK_BYTES);

__device__ inline Page* page_at(const T* slab, unsigned block, int kv_head) {
  return reinterpret_cast<Page*>(reinterpret_cast<char*>(const_cast<T*>(slab)) + (size_t(block) * KV_HEADS + kv_head) * PAGE_BYTES);
}

// The Hadamard transform of format.rs, by one warp, on a vector in shared memory. It does nothing
// if the KV cache is not quantised.
template <int DIM, int SIZE>
__device__ void hadamard(float* x) {
  if (BITS == 0) return;
  const int lane = threadIdx.x % WARP;
#pragma unroll
  for (int distance = 1; distance < SIZE; distance *= 2) {
    const float gain = distance == 1 ? rsqrtf(SIZE) : 1;
    __syncwarp();
    for (int pair = lane; pair < DIM / 2; pair += WARP) {
      const int i = pair / distance * 2 * distance + pair % distance;
      const float a = x[i] * gain, b = x[i + distance] * gain;
      x[i] = a + b;
      x[i + distance] = a - b;
    }
  }
  __syncwarp();
}
