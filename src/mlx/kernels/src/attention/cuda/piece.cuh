// What both attention kernels share. One thread block computes one piece for one KV head.
//
// If a piece reads the sink block (StreamingLLM's attention sink) apart from its window, that block
// replaces the one before the window, so that the keys are still contiguous.

// Mirrors Piece in pieces.rs. A row's queries are numbered by position, then by head
// within the group.
struct alignas(16) Piece {
  int first_query, queries;
  int token_of_position_zero;
  int blocks_at;
  int first_key, end_key;
  int split, splits;
  int partials_at, counters_at;
  // The keys before sink_end are read from the sink block.
  int sink_end, sink_block_id;

  __device__ bool is_sink_block(int key) const { return SINK_BLOCK > 0 && key < sink_end; }
  __device__ unsigned block_of(int key, const unsigned* tables) const {
    return is_sink_block(key) ? sink_block_id : tables[blocks_at + key / BLOCK_TOKENS];
  }
  __device__ int position_of_key(int key) const { return is_sink_block(key) ? key % BLOCK_TOKENS : key; }

  // Queries past the end repeat the last one.
  __device__ int number(int query) const { return first_query + min(query, queries - 1); }
  __device__ int position(int query) const { return number(query) / GROUP; }
  __device__ int head(int query, int kv_head) const { return kv_head * GROUP + number(query) % GROUP; }

  // Where the query, and its result, lie in [tokens][HEADS].
  __device__ size_t vector_at(int query, int kv_head) const {
    return size_t(token_of_position_zero + position(query)) * HEADS + head(query, kv_head);
  }
};

__device__ inline float score_of(float dot, int key, int position) {
  const float score = SOFTCAP > 0 ? float(SOFTCAP) * LOG2_E * tanhf(dot * float(SCALE / (SOFTCAP > 0 ? SOFTCAP : 1)))
                                  : dot * (float(SCALE) * LOG2_E);
  const int window = SINK_BLOCK > 0 && key < BLOCK_TOKENS ? SINK_BLOCK : WINDOW;
  const bool visible = key <= position && (WINDOW == 0 || position - key < window);
  return visible ? score : -infinity();
}
