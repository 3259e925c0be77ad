// One warp for each head of each token: normalise, rotate, and write to the queries or the slab.

constexpr int WARPS = THREADS / WARP, ALL_HEADS = HEADS + 2 * KV_HEADS;
constexpr unsigned PADDING = 0xffffffff;

__device__ void run(const T* qkv, const float* rotations, const float* norm_weights,
                    const unsigned* slots, const T* slab, const unsigned* ticket, T* queries) {
  __shared__ float heads[WARPS][HEAD_DIM];
  const int lane = threadIdx.x % WARP, head = blockIdx.y * WARPS + threadIdx.x / WARP;
  const size_t token = blockIdx.x;
  if (head >= ALL_HEADS) return;
  const unsigned slot = slots[token];
  const bool is_query = head < HEADS, is_value = head >= HEADS + KV_HEADS;

  float* x = heads[threadIdx.x / WARP];
  float squares = 0;
#pragma unroll
  for (int i = lane; i < HEAD_DIM; i += WARP) {
    x[i] = float(qkv[(token * ALL_HEADS + head) * HEAD_DIM + i]);
    squares += x[i] * x[i];
  }
  if (slot == PADDING) return;
  if (NORMALISES && !is_value) {
    const float scale = rsqrtf(warp_reduce(squares, Sum()) / HEAD_DIM + float(EPS));
    for (int i = lane; i < HEAD_DIM; i += WARP) x[i] *= scale * norm_weights[(is_query ? 0 : HEAD_DIM) + i];
  }
  __syncwarp();

  T* destination = is_query
      ? queries + (token * HEADS + head) * HEAD_DIM
      : const_cast<T*>(slab) + keys_at(slot / BLOCK_TOKENS, (head - HEADS) % KV_HEADS) +
          is_value * PAGE_ELEMENTS + slot % BLOCK_TOKENS * HEAD_DIM;
  const float *cos = rotations + token * 2 * FREQUENCIES, *sin = cos + FREQUENCIES;
#pragma unroll
  for (int i = lane; i < HEAD_DIM; i += WARP) {
    float value = x[i];
    if (!is_value && i < 2 * FREQUENCIES) {
      const float partner = i < FREQUENCIES ? -x[i + FREQUENCIES] : x[i - FREQUENCIES];
      value = value * cos[i % FREQUENCIES] + partner * sin[i % FREQUENCIES];
    }
    destination[i] = T(value);
  }
}
