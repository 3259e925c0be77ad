// What both attention kernels share. One thread block computes one piece for one KV head.
//
// Keys come in tiles of TILE_KEYS, at fixed positions in their sequence. A piece that reads the sink
// block (StreamingLLM's attention sink) takes the first tile, and then goes on at its window.

// Mirrors Piece in pieces.rs. A row's queries are numbered by position, then by head
// within the group.
struct alignas(16) Piece {
  int first_query, queries;
  int token_of_position_zero;
  int blocks_at;
  int first_key, end_key;
  int split, splits;
  int partials_at, counters_at;
  // No block before this key is read, but for the sink block.
  int window_start, sink_block;
  // Where the bidirectional span that holds the queries ends, or zero.
  int span_end, unused[3];

  __device__ int after(int tile) const { return max(tile + TILE_KEYS, window_start / TILE_KEYS * TILE_KEYS); }
  __device__ bool reads(int key) const { return key < end_key && (key >= window_start || SINK_BLOCK > 0 && key < BLOCK_TOKENS); }
  __device__ unsigned block_of(int key, const unsigned* tables) const {
    return key < window_start || key >= end_key ? sink_block : tables[blocks_at + key / BLOCK_TOKENS];
  }

  __device__ int end_of_visible(int position) const { return max(position + 1, span_end); }
  __device__ bool is_visible(int key, int position) const {
    const int window = SINK_BLOCK > 0 && key < BLOCK_TOKENS ? SINK_BLOCK : WINDOW;
    return key < end_of_visible(position) && (WINDOW == 0 || position - key < window);
  }

  // Queries past the end repeat the last one.
  __device__ int number(int query) const { return first_query + min(query, queries - 1); }
  __device__ int position(int query) const { return number(query) / GROUP; }
  __device__ int head(int query, int kv_head) const { return kv_head * GROUP + number(query) % GROUP; }

  // Where the query, and its result, lie in [tokens][HEADS].
  __device__ size_t vector_at(int query, int kv_head) const {
    return size_t(token_of_position_zero + position(query)) * HEADS + head(query, kv_head);
  }
};

// A dot product, capped, times this is a score in base 2.
constexpr float SCORE_FACTOR = float(SOFTCAP > 0 ? SOFTCAP : SCALE) * LOG2_E;

__device__ inline float capped(float dot) { return SOFTCAP > 0 ? tanhf(dot * float(SCALE / (SOFTCAP > 0 ? SOFTCAP : 1))) : dot; }
