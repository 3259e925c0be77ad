// One warp normalises and rotates each vector of each token, and writes it to the queries
// or the slab.

constexpr int WARPS = THREADS / WARP;
// Queries and keys come first. Values and the queries' tails follow, and get no RoPE.
constexpr int ROTATED = HEADS + STORED_HEADS, UNROTATED = STORED_HEADS + (LATENT ? HEADS : 0);
constexpr int WIDTH = ROTATED * HEAD_DIM + UNROTATED * VALUE_DIM;
// How many elements of a query or a key each lane takes.
constexpr int OWN = (HEAD_DIM + WARP - 1) / WARP;
constexpr unsigned PADDING = 0xffffffff;

// Writes a vector, of which element(n) is this lane's nth element: as a query if `query` is set, or
// else to a page. `x` is scratch.
template <int DIM, int HADAMARD, class Element>
__device__ void write(Element element, float* x, T* query, StoredVector<DIM>* kept, Bf16* kept_scale) {
  const int lane = threadIdx.x % WARP;
  T* floats = query ? query : reinterpret_cast<T*>(kept);
#pragma unroll
  for (int own = 0; own * WARP < DIM; own++) {
    const int i = own * WARP + lane;
    if (i >= DIM) break;
    if (BITS == 0) floats[i] = T(element(own)); else x[i] = element(own);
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
  const bool is_query = vector < HEADS;
  float weights[OWN];
#pragma unroll
  for (int i = 0; NORMALISES && i < OWN; i++) weights[i] = norm_weights[(is_query ? 0 : HEAD_DIM) + min(i * WARP + lane, HEAD_DIM - 1)];
  await_inputs();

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
    const auto value = [&](int own) {
      const int i = own * WARP + lane;
      return NORMALISES_VALUES ? float(from[i]) * scale * norm_weights[2 * HEAD_DIM + i] : float(from[i]);
    };
    return write<VALUE_DIM, VALUE_HADAMARD>(value, turned[warp], tail, &page->values[place], page->scales() + BLOCK_TOKENS + place);
  }

  // These are asked for first, so that they arrive together with the vector.
  float cos[OWN], sin[OWN];
#pragma unroll
  for (int i = 0; i < OWN; i++) {
    if (i * WARP + lane >= 2 * FREQUENCIES) continue;
    const float* pair = rotations + token * 2 * FREQUENCIES + (i * WARP + lane) % max(FREQUENCIES, 1);
    cos[i] = pair[0], sin[i] = pair[FREQUENCIES];
  }
  float *x = inputs[warp], squares = 0;
#pragma unroll
  for (int own = 0; own < OWN; own++) {
    const int i = own * WARP + lane;
    if (i >= HEAD_DIM) break;
    x[i] = float(qkv[token * WIDTH + vector * HEAD_DIM + i]);
    squares += x[i] * x[i];
  }
  if (slot == PADDING) return;
  if (NORMALISES) {
    const float scale = rsqrtf(warp_reduce(squares, Sum()) / HEAD_DIM + float(EPS));
#pragma unroll
    for (int i = 0; i < OWN; i++) {
      if (i * WARP + lane < HEAD_DIM) x[i * WARP + lane] *= scale * weights[i];
    }
  }
  __syncwarp();

  const auto rotated = [&](int own) {
    const int i = own * WARP + lane;
    if (i >= 2 * FREQUENCIES) return x[i];
    const float partner = i < FREQUENCIES ? -x[i + FREQUENCIES] : x[i - FREQUENCIES];
    return x[i] * cos[own] + partner * sin[own];
  };
  Page* page = page_at(slab, block, is_query ? 0 : vector - HEADS);
  write<HEAD_DIM, KEY_HADAMARD>(rotated, turned[warp], is_query ? query_of(vector) : nullptr, &page->keys[place], page->scales() + place);
}
