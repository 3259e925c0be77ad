// Paged attention for f32 and for head sizes that tensor cores cannot take: one warp for each
// query, with an online softmax over a tile of 32 keys at a time. Pieces are never split.

constexpr int COLUMNS = (VALUE_DIM + WARP - 1) / WARP;

__device__ void run(const T* queries, const T* slab, const unsigned* tables, const float* sinks,
                    T* results, unsigned* next_fence, float* partials) {
  const Piece piece = reinterpret_cast<const Piece*>(tables)[blockIdx.x / KV_HEADS];
  const int kv_head = blockIdx.x % KV_HEADS, query = threadIdx.x / WARP, lane = threadIdx.x % WARP;
  if (query >= piece.queries) return;
  const size_t at = piece.vector_at(query, kv_head);
  const T* vector = queries + at * QUERY_DIM;
  const int position = piece.position(query);
  const auto page_of = [&](int key) { return page_at(slab, piece.block_of(key, tables), kv_head); };

  float highest = HAS_SINKS ? sinks[piece.head(query, kv_head)] * LOG2_E : LOWEST_SCORE;
  float total = HAS_SINKS, sums[COLUMNS] = {};
  for (int first = piece.first_key; first < piece.end_key; first = piece.after(first)) {
    const int key = first + lane, place = key % BLOCK_TOKENS;
    const bool sees = piece.is_visible(key, position);
    const Page* page = page_of(key);
    float dot = 0;
    for (int i = 0; i < HEAD_DIM; i++) dot += float(vector[i]) * page->keys[place].at(i, page->scale(0, place));
    for (int i = HEAD_DIM; i < QUERY_DIM; i++) dot += float(vector[i]) * page->values[place].at(i - HEAD_DIM, page->scale(1, place));
    const float score = sees ? __fmul_rn(capped(dot), SCORE_FACTOR) : -infinity();

    const float raised = fmaxf(highest, warp_reduce(score, Max()));
    const float weight = exp2f(score - raised), shrink = exp2f(highest - raised);
    highest = raised;
    total = total * shrink + warp_reduce(weight, Sum());
    for (float& sum : sums) sum *= shrink;
    for (unsigned seen = __ballot_sync(ALL_LANES, sees); seen != 0; seen &= seen - 1) {
      const int j = __ffs(seen) - 1;
      const Page* page = page_of(first + j);
      const int place = (first + j) % BLOCK_TOKENS;
      const float share = __shfl_sync(ALL_LANES, weight, j), scale = page->scale(1, place);
      for (int c = 0; c < COLUMNS; c++) sums[c] += share * page->values[place].at(min(c * WARP + lane, VALUE_DIM - 1), scale);
    }
  }

  __shared__ float result[THREADS / WARP][COLUMNS * WARP];
  for (int c = 0; c < COLUMNS; c++) result[query][c * WARP + lane] = sums[c] / total;
  hadamard<VALUE_DIM, VALUE_HADAMARD>(result[query]);
  for (int i = lane; i < VALUE_DIM; i += WARP) results[at * VALUE_DIM + i] = T(result[query][i]);
}
