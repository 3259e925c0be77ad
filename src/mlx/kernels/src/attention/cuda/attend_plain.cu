// For f32 and for head sizes that tensor cores cannot take: one warp for each query, with an
// online softmax over 32 keys at a time. Pieces are never split.

constexpr int COLUMNS = (HEAD_DIM + WARP - 1) / WARP;

__device__ void run(const T* queries, const T* slab, const unsigned* tables, const float* sinks,
                    T* results, unsigned* next_ticket, float* partials) {
  const Piece piece = reinterpret_cast<const Piece*>(tables)[blockIdx.x / KV_HEADS];
  const int kv_head = blockIdx.x % KV_HEADS, query = threadIdx.x / WARP, lane = threadIdx.x % WARP;
  if (query >= piece.queries) return;
  const size_t at = piece.vector_at(query, kv_head);
  const int position = piece.position(query);
  const auto key_of = [&](int key) {
    return slab + keys_at(tables[piece.blocks_at + key / BLOCK_TOKENS], kv_head) + key % BLOCK_TOKENS * HEAD_DIM;
  };

  float highest = HAS_SINKS ? sinks[piece.head(query, kv_head)] * LOG2_E : LOWEST_SCORE;
  float total = HAS_SINKS, sums[COLUMNS] = {};
  for (int first = piece.first_key; first <= position; first += WARP) {
    const T* key = key_of(min(first + lane, position));
    float dot = 0;
    for (int i = 0; i < HEAD_DIM; i++) dot += float(queries[at + i]) * float(key[i]);
    const float score = score_of(dot, first + lane, position);

    const float raised = fmaxf(highest, warp_reduce(score, Max()));
    const float weight = exp2f(score - raised), shrink = exp2f(highest - raised);
    highest = raised;
    total = total * shrink + warp_reduce(weight, Sum());
    for (float& sum : sums) sum *= shrink;
    for (int j = 0; j < min(WARP, position + 1 - first); j++) {
      const T* value = key_of(first + j) + PAGE_ELEMENTS;
      const float share = __shfl_sync(ALL_LANES, weight, j);
      for (int c = 0; c < COLUMNS; c++) sums[c] += share * float(value[min(c * WARP + lane, HEAD_DIM - 1)]);
    }
  }
  for (int c = 0; c < COLUMNS; c++) {
    if (c * WARP + lane < HEAD_DIM) results[at + c * WARP + lane] = T(sums[c] / total);
  }
}
