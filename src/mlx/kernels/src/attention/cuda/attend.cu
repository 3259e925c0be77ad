// Paged attention on tensor cores, with an online softmax, for decode and prefill in one launch.
//
// Four warps walk a piece's keys PAGES pages at a time, loading the next ones meanwhile. In a wide
// piece (prefill), each warp has 16 queries of its own and reads all the pages. In a narrow one
// (decode), all warps have the same queries and each reads one page. Either way a KV head is read
// once for all the queries of its group. Registers cannot hold the sums of a whole latent, so each
// slice of its columns has its own thread block.
//
// PAGES is four, or two where shared memory is short. Then only the first two warps have a page.

constexpr int WARPS = THREADS / WARP, WARP_QUERIES = 16, TILE_KEYS = PAGES * BLOCK_TOKENS;
constexpr int ALL_SLICES = KV_HEADS * SLICES;

// One query's softmax over some of its keys, before the division.
struct alignas(16) Partial {
  float sums[SLICE], highest, total, unused[6];
};

// Floats are loaded straight into one of two stages. Codes have the two stages, and share tiles.
union Shared {
  Tile stages[2][PAGES];
  struct {
    Tile tiles[PAGES];
    Codes stages[2][BITS ? PAGES : 1];
  } coded;
  Partial partials[WARPS][WARP_QUERIES];
};
static_assert(sizeof(Shared) == SHARED_BYTES && sizeof(Partial) == PARTIAL_WORDS * sizeof(float));

__device__ void save(const Softmax& softmax, Partial* partials) {
  const int lane = threadIdx.x % WARP;
#pragma unroll
  for (int h = 0; h < 2; h++) {
    Partial& partial = partials[lane / 4 + 8 * h];
    partial.highest = softmax.highest[h];
    partial.total = warp_reduce<4>(softmax.total[h], Sum());
#pragma unroll
    for (int i = 0; i < 2 * STEPS; i++) {
      *reinterpret_cast<float2*>(&partial.sums[i * 8 + lane % 4 * 2]) = {softmax.sums[i][2 * h], softmax.sums[i][2 * h + 1]};
    }
  }
}

// Leaves each warp's results in `shared.partials`.
template <bool WIDE>
__device__ void scan(Shared& shared, const Piece& piece, int kv_head, int first_column, const T* queries, const T* slab,
                     const unsigned* tables) {
  const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, own = warp * BLOCK_TOKENS;
  const bool has_page = PAGES == WARPS || warp < PAGES;
  const auto barrier = [] { if (WIDE) __syncthreads(); else __syncwarp(); };
  const auto block_of = [&](int tile) { return piece.block_of(min(tile + own, piece.end_key - 1), tables); };

  // The table is read a tile before its page, and the page a tile before its use.
  unsigned block = block_of(piece.first_key);
  const auto load = [&](int tile, int stage) {
    const unsigned next = block_of(tile + TILE_KEYS);
    if (has_page && tile < piece.end_key) {
      const Page* page = page_at(slab, block, kv_head);
      if constexpr (BITS > 0) start_loading(shared.coded.stages[stage][warp], page, piece.end_key - tile - own);
      else start_loading(shared.stages[stage][warp], page, piece.end_key - tile - own);
    }
    end_copy_group();
    block = next;
  };
  load(piece.first_key, 0);

  Softmax softmax;
  int position[2];
#pragma unroll
  for (int h = 0; h < 2; h++) {
    const int query = (WIDE ? warp * WARP_QUERIES : 0) + lane / 4 + 8 * h;
    const unsigned* pairs = reinterpret_cast<const unsigned*>(queries + piece.vector_at(query, kv_head) * QUERY_DIM);
    position[h] = piece.position(query);
#pragma unroll
    for (int i = 0; i < 2 * QUERY_STEPS; i++) softmax.queries[i / 2][h + i % 2 * 2] = pairs[i * 4 + lane % 4];
  }

  for (int tile = piece.first_key, stage = 0; (WIDE || has_page) && tile < piece.end_key; tile += TILE_KEYS, stage ^= 1) {
    load(tile + TILE_KEYS, stage ^ 1);
    await_all_but_last_group();
    Tile* tiles = BITS ? shared.coded.tiles : shared.stages[stage];
    if constexpr (BITS > 0) {
      if (has_page) decode(tiles[warp], shared.coded.stages[stage][warp], piece.end_key - tile - own);
    }
    barrier();
    softmax.take<WIDE ? PAGES : 1>(WIDE ? tiles : tiles + warp, first_column, [&](float dot, int key, int h) {
      return score_of(dot, piece.position_of_key(tile + (WIDE ? 0 : own) + key), position[h]);
    });
    barrier();
  }
  __syncthreads();
  save(softmax, shared.partials[warp]);
  __syncthreads();
}

// Four columns of one query, gathered from several partials.
struct Merged {
  float4 sums = {};
  float highest = LOWEST_SCORE, total = 0;

  __device__ void add(float4 more, float its_highest, float its_total) {
    const float raised = fmaxf(highest, its_highest);
    const float mine = fast_exp2(highest - raised), its = fast_exp2(its_highest - raised);
    sums = {sums.x * mine + more.x * its, sums.y * mine + more.y * its,
            sums.z * mine + more.z * its, sums.w * mine + more.w * its};
    total = total * mine + its_total * its;
    highest = raised;
  }
};

__device__ void run(const T* queries, const T* slab, const unsigned* tables, const float* sinks,
                    T* results, unsigned* next_fence, float* partials) {
  extern __shared__ uint4 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Piece piece = reinterpret_cast<const Piece*>(tables)[blockIdx.x / ALL_SLICES];
  const int slice = blockIdx.x % ALL_SLICES, kv_head = slice / SLICES, first_column = slice % SLICES * SLICE;
  const bool wide = piece.queries > WARP_QUERIES;
  if (wide) scan<true>(shared, piece, kv_head, first_column, queries, slab, tables);
  else scan<false>(shared, piece, kv_head, first_column, queries, slab, tables);

  constexpr int QUADS = SLICE / 4;
  const auto partial_of = [&](int split, int query) {
    return reinterpret_cast<Partial*>(partials) + (size_t(piece.partials_at) + split * piece.queries + query) * ALL_SLICES + slice;
  };
  const auto finish = [&](Merged merged, int query, int column) {
    if (HAS_SINKS) merged.add({}, sinks[piece.head(query, kv_head)] * LOG2_E, 1);
    const float scale = __frcp_rn(merged.total);
    const float4 sums = inverse_hadamard(merged.sums);
    *reinterpret_cast<uint2*>(results + piece.vector_at(query, kv_head) * VALUE_DIM + first_column + column) = {
        narrow_pair(sums.x * scale, sums.y * scale), narrow_pair(sums.z * scale, sums.w * scale)};
  };

  for (int quad = threadIdx.x; quad < piece.queries * QUADS; quad += THREADS) {
    const int query = quad / QUADS, column = quad % QUADS * 4;
    Merged merged;
    for (int part = 0; part < (wide ? 1 : PAGES); part++) {
      const Partial& partial = shared.partials[part + query / WARP_QUERIES][query % WARP_QUERIES];
      merged.add(*reinterpret_cast<const float4*>(&partial.sums[column]), partial.highest, partial.total);
    }
    if (piece.splits == 1) {
      finish(merged, query, column);
    } else {
      Partial* partial = partial_of(piece.split, query);
      *reinterpret_cast<float4*>(&partial->sums[column]) = merged.sums;
      if (column == 0) *reinterpret_cast<float2*>(&partial->highest) = {merged.highest, merged.total};
    }
  }
  if (piece.splits == 1) return;

  // The last split to finish merges all of them, in order. The counter wraps to zero for
  // the next layer.
  __threadfence();
  __syncthreads();
  unsigned* counter = const_cast<unsigned*>(tables) + piece.counters_at + slice;
  if (!__syncthreads_or(threadIdx.x == 0 && atomicInc(counter, piece.splits - 1) == piece.splits - 1)) return;
  __threadfence();
  for (int quad = threadIdx.x; quad < piece.queries * QUADS; quad += THREADS) {
    const int query = quad / QUADS, column = quad % QUADS * 4;
    Merged merged;
#pragma unroll 8
    for (int split = 0; split < piece.splits; split++) {
      const Partial* partial = partial_of(split, query);
      const float2 state = __ldcg(reinterpret_cast<const float2*>(&partial->highest));
      merged.add(__ldcg(reinterpret_cast<const float4*>(&partial->sums[column])), state.x, state.y);
    }
    finish(merged, query, column);
  }
}
