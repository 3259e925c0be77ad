// One block for each piece and head. Each warp has 16 queries, and all share the keys, which arrive
// four pages at a time. HEAD_DIM is USED_DIM rounded up to 16, and the rest is zeros.

constexpr int WARPS = THREADS / WARP, TILE_KEYS = WARPS * BLOCK_TOKENS, WIDTH = HEADS * USED_DIM;

struct alignas(16) Piece {
  int first_query, end_query, first_key, end_key;
};

// One warp loads a page of keys and values.
__device__ inline void load_page(Tile& page, const T* keys, int first, int end) {
#pragma unroll
  for (int round = 0; round < STEPS; round++) {
    const int element = (round * WARP + threadIdx.x % WARP) * 8;
    const int key = element / HEAD_DIM, column = element % HEAD_DIM;
    const bool exists = first + key < end && column < USED_DIM;
    const T* from = exists ? keys + size_t(first + key) * 3 * WIDTH + column : keys;
    copy_async(&page.keys[key][column], from, exists);
    copy_async(&page.values[key][column], from + WIDTH, exists);
  }
}

__device__ void run(const T* qkv, const unsigned* table, T* results) {
  __shared__ __align__(16) char memory[2 * WARPS * sizeof(Tile)];
  const auto stages = reinterpret_cast<Tile(*)[WARPS]>(memory);
  const Piece* pieces = reinterpret_cast<const Piece*>(table);
  const Piece piece = pieces[blockIdx.x];
  const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, head_at = blockIdx.y * USED_DIM;
  const auto query_of = [&](int h) { return piece.first_query + warp * 16 + lane / 4 + 8 * h; };
  const auto load = [&](int tile, int stage) {
    if (tile < piece.end_key) load_page(stages[stage][warp], qkv + WIDTH + head_at, tile + warp * BLOCK_TOKENS, piece.end_key);
    end_copy_group();
  };
  load(piece.first_key, 0);

  Softmax softmax;
#pragma unroll
  for (int h = 0; h < 2; h++) {
    const T* query = qkv + size_t(min(query_of(h), piece.end_query - 1)) * 3 * WIDTH + head_at;
#pragma unroll
    for (int i = 0; i < 2 * STEPS; i++) {
      softmax.queries[i / 2][h + i % 2 * 2] = i * 8 < USED_DIM ? reinterpret_cast<const unsigned*>(query)[i * 4 + lane % 4] : 0;
    }
  }

  for (int tile = piece.first_key, stage = 0; tile < piece.end_key; tile += TILE_KEYS, stage ^= 1) {
    load(tile + TILE_KEYS, stage ^ 1);
    await_all_but_last_group();
    __syncthreads();
    softmax.take<WARPS>(stages[stage], 0, [&](float dot, int key, int) {
      return tile + key < piece.end_key ? dot * (SCALE * LOG2_E) : -infinity();
    });
    __syncthreads();
  }

#pragma unroll
  for (int h = 0; h < 2; h++) {
    const float scale = __frcp_rn(warp_reduce<4>(softmax.total[h], Sum()));
    if (query_of(h) >= piece.end_query) continue;
    unsigned* pairs = reinterpret_cast<unsigned*>(results + size_t(query_of(h) - pieces[0].first_query) * WIDTH + head_at);
#pragma unroll
    for (int i = 0; i < USED_DIM / 8; i++) {
      pairs[i * 4 + lane % 4] = narrow_pair(softmax.sums[i][2 * h] * scale, softmax.sums[i][2 * h + 1] * scale);
    }
  }
}
