// One warp normalises and rotates each vector of each token, and writes it to the queries
// or the slab.

constexpr int WARPS = THREADS / WARP;
// Queries and keys come first. Values and the queries' tails follow, and get no RoPE.
constexpr int ROTATED = HEADS + STORED_HEADS, UNROTATED = STORED_HEADS + (LATENT ? HEADS : 0);
constexpr int WIDTH = ROTATED * HEAD_DIM + UNROTATED * VALUE_DIM;
constexpr unsigned PADDING = 0xffffffff;

// Writes element(i) for each i: as a query's if `query` is set, or else to a page. `x` is scratch.
template <int DIM, int HADAMARD, class Element>
__device__ void write(Element element, float* x, T* query, StoredVector<DIM>* kept, Bf16* kept_scale) {
  const int lane = threadIdx.x % WARP;
  T* floats = query ? query : reinterpret_cast<T*>(kept);
#pragma unroll
  for (int i = lane; i < DIM; i += WARP) {
    if (BITS == 0) floats[i] = T(element(i)); else x[i] = element(i);
  }
  if constexpr (BITS > 0) {
    hadamard<DIM, HADAMARD>(x);
    if (query) {
      for (int i = lane; i < DIM; i += WARP) query[i] = T(x[i]);
      return;
    }
    // Compared as bits, NaN is the largest value, so it reaches the scale.
    unsigned largest = 0;
    for (int i = lane; i < DIM; i += WARP) largest = max(largest, __float_as_uint(x[i]) & 0x7fffffff);
    const Bf16 scale(__uint_as_float(warp_reduce(largest, Max())) / HALF_OF_CODES);
    const auto code = [&](int i) {
      const float steps = x[i] / float(scale);
      return IS_FP8 ? narrow_to_fp8(steps, 0) : unsigned(fminf(fmaxf(steps + HALF_OF_CODES, 0), 2 * HALF_OF_CODES - 1));
    };
    for (int i = lane; i < DIM * BITS / 8; i += WARP) kept->bytes[i] = BITS == 8 ? code(i) : code(2 * i) | code(2 * i + 1) << 4;
    if (lane == 0) *kept_scale = scale;
  }
}

__device__ void run(const T* qkv, const float* rotations, const float* norm_weights,
                    const unsigned* slots, const T* slab, const unsigned* fence, T* queries) {
  __shared__ float inputs[WARPS][HEAD_DIM], turned[WARPS][BITS == 0 ? 1 : HEAD_DIM > VALUE_DIM ? HEAD_DIM : VALUE_DIM];
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, vector = blockIdx.y * WARPS + warp;
  const size_t token = blockIdx.x;
  if (vector >= ROTATED + UNROTATED) return;
  const unsigned slot = slots[token], block = slot / BLOCK_TOKENS, place = slot % BLOCK_TOKENS;
  const auto query_of = [&](int head) { return queries + (token * HEADS + head) * QUERY_DIM; };

  if (vector >= ROTATED) {
    const int index = vector - ROTATED;
    const T* from = qkv + token * WIDTH + ROTATED * HEAD_DIM + index * VALUE_DIM;
    if (slot == PADDING) return;
    Page* page = page_at(slab, block, index % KV_HEADS);
    T* tail = LATENT && index >= KV_HEADS ? query_of(index - KV_HEADS) + HEAD_DIM : nullptr;
    float scale = 1;
    if (NORMALISES_VALUES) {
      float squares = 0;
      for (int i = lane; i < VALUE_DIM; i += WARP) squares += float(from[i]) * float(from[i]);
      scale = rsqrtf(warp_reduce(squares, Sum()) / VALUE_DIM + float(EPS));
    }
    const auto value = [&](int i) { return NORMALISES_VALUES ? float(from[i]) * scale * norm_weights[2 * HEAD_DIM + i] : float(from[i]); };
    return write<VALUE_DIM, VALUE_HADAMARD>(value, turned[warp], tail, &page->values[place], page->scales() + BLOCK_TOKENS + place);
  }

  const bool is_query = vector < HEADS;
  float *x = inputs[warp], squares = 0;
#pragma unroll
  for (int i = lane; i < HEAD_DIM; i += WARP) {
    x[i] = float(qkv[token * WIDTH + vector * HEAD_DIM + i]);
    squares += x[i] * x[i];
  }
  if (slot == PADDING) return;
  if (NORMALISES) {
    const float scale = rsqrtf(warp_reduce(squares, Sum()) / HEAD_DIM + float(EPS));
    for (int i = lane; i < HEAD_DIM; i += WARP) x[i] *= scale * norm_weights[(is_query ? 0 : HEAD_DIM) + i];
  }
  __syncwarp();

  const float *cos = rotations + token * 2 * FREQUENCIES, *sin = cos + FREQUENCIES;
  const auto rotated = [&](int i) {
    if (i >= 2 * FREQUENCIES) return x[i];
    const float partner = i < FREQUENCIES ? -x[i + FREQUENCIES] : x[i - FREQUENCIES];
    return x[i] * cos[i % FREQUENCIES] + partner * sin[i % FREQUENCIES];
  };
  Page* page = page_at(slab, block, is_query ? 0 : vector - HEADS);
  write<HEAD_DIM, KEY_HADAMARD>(rotated, turned[warp], is_query ? query_of(vector) : nullptr, &page->keys[place], page->scales() + place);
}
