// One block for each piece and head. Its queries share the keys, which arrive a tile at a time.
// HEAD_DIM is USED_DIM rounded up to 16, and the rest is zeros.

constexpr int WIDTH = HEADS * USED_DIM;

struct alignas(16) Piece {
  int first_query, end_query, first_key, end_key;
};

__device__ inline void load_tile(Tile& tile, const T* keys, int first, int end) {
  for_each_run<HEAD_DIM>([&](int key, int column) {
    const bool exists = first + key < end && column < USED_DIM;
    const T* from = exists ? keys + size_t(first + key) * 3 * WIDTH + column : keys;
    copy_async(tile.keys.at(key, column), from, exists);
    copy_async(tile.values.at(key, column), from + WIDTH, exists);
  });
}

__device__ void run(const T* qkv, const unsigned* table, const float* biases, T* results) {
  extern __shared__ __align__(1024) char memory[];
  Tile* stages = reinterpret_cast<Tile*>(memory);
  const Piece* pieces = reinterpret_cast<const Piece*>(table);
  const Piece piece = pieces[blockIdx.x];
  const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, head_at = blockIdx.y * USED_DIM;
  const auto query_of = [&](int h) { return piece.first_query + warp * WARP_QUERIES + lane / 4 + 8 * h; };
  const auto load = [&](int tile, int stage) {
    if (tile < piece.end_key) load_tile(stages[stage], qkv + WIDTH + head_at, tile, piece.end_key);
    end_copy_group();
  };
  load(piece.first_key, 0);

  Softmax softmax;
  softmax.clear();
#pragma unroll
  for (int h = 0; h < 2; h++) {
    const T* query = qkv + size_t(min(query_of(h), piece.end_query - 1)) * 3 * WIDTH + head_at;
#pragma unroll
    for (int i = 0; i < 2 * QUERY_STEPS; i++) {
      softmax.queries[i / 2][h + i % 2 * 2] = i * 8 < USED_DIM ? reinterpret_cast<const unsigned*>(query)[i * 4 + lane % 4] : 0;
    }
  }

  for (int tile = piece.first_key, stage = 0; tile < piece.end_key; tile += TILE_KEYS, stage ^= 1) {
    load(tile + TILE_KEYS, stage ^ 1);
    await_all_but_last_group();
    publish_panels();
    __syncthreads();
    softmax.take(stages[stage], 0, true, SCALE * LOG2_E, [&](Softmax::Scores& scores) {
      if (MAX_DISTANCE > 0) {
        const float* bias = biases + blockIdx.y * (2 * MAX_DISTANCE + 1) + MAX_DISTANCE;
        Softmax::for_each(scores, [&](float& score, int key, int h) {
          score = fmaf(bias[max(-MAX_DISTANCE, min(MAX_DISTANCE, tile + key - query_of(h)))], 1 / SCALE, score);
        });
      }
      if (tile + TILE_KEYS <= piece.end_key) return;
      Softmax::for_each(scores, [&](float& score, int key, int) { score = tile + key < piece.end_key ? score : -infinity(); });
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
      const float2 sums = softmax.pair(h, i);
      pairs[i * 4 + lane % 4] = narrow_pair(sums.x * scale, sums.y * scale);
    }
  }
}
