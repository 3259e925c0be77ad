// What both attention kernels share. One block computes one piece for one KV head.

// As in pieces.rs. A row's queries are numbered by position, then by head within the group.
struct alignas(16) Piece {
  int first_query, queries;
  int token_of_position_zero;
  int blocks_at;
  int first_key, end_key;
  int split, splits;
  int partials_at, counters_at;
  int unused[2];

  // Queries past the end repeat the last one.
  __device__ int number(int query) const { return first_query + min(query, queries - 1); }
  __device__ int position(int query) const { return number(query) / GROUP; }
  __device__ int head(int query, int kv_head) const { return kv_head * GROUP + number(query) % GROUP; }

  // Where the query, and its result, lie in [tokens][HEADS][HEAD_DIM].
  __device__ size_t vector_at(int query, int kv_head) const {
    return (size_t(token_of_position_zero + position(query)) * HEADS + head(query, kv_head)) * HEAD_DIM;
  }
};

// Scores are kept in base 2. The floor is finite, so that differences of maxima are never NaN.
constexpr float LOG2_E = 1.44269504089f, LOWEST_SCORE = -1e30f;

__device__ inline float score_of(float dot, int key, int position) {
  const float score = SOFTCAP > 0 ? float(SOFTCAP) * LOG2_E * tanhf(dot * float(SCALE / (SOFTCAP > 0 ? SOFTCAP : 1)))
                                  : dot * (float(SCALE) * LOG2_E);
  const bool visible = key <= position && (WINDOW == 0 || position - key < WINDOW);
  return visible ? score : -infinity();
}
