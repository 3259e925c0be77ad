// Paged attention on tensor cores, for decode and prefill in one launch. A block walks a piece's keys
// a tile at a time, loading the next one meanwhile, so a KV head is read once for all the queries of
// its group. Registers cannot hold the sums of wide values, so each slice of their columns has its
// own block.
//
// A query's result has the same bits in any batch, because its arithmetic depends only on positions.
// Keys are cut into segments at fixed positions. Each segment has a softmax of its own, and these
// are merged from first to last, whether one block computes them or many.

constexpr int ALL_SLICES = KV_HEADS * SLICES;

// As segment_end in pieces.rs.
__device__ inline int segment_end(int key) {
  const int length = min(max((1 << (31 - __clz(key | 1))) / SEGMENTS_A_DOUBLING, SHORTEST_SEGMENT), LONGEST_SEGMENT);
  return (key | (length - 1)) + 1;
}

// One query's softmax over some of its keys, before the division.
struct alignas(16) Partial {
  float sums[SLICE], highest, total, unused[6];
};

// Floats are loaded straight into one of two tiles. Codes have two stages, and share one tile.
struct Shared {
  Tile tiles[BITS ? 1 : 2];
  Partial partials[WARPS * WARP_QUERIES];

  __device__ Codes* codes() { return reinterpret_cast<Codes*>(this + 1); }
};
static_assert(sizeof(Shared) + (BITS ? 2 * sizeof(Codes) : 0) == SHARED_BYTES && sizeof(Partial) == PARTIAL_WORDS * sizeof(float));

// How the sums of the segments so far and those of the next one add up.
struct Merge {
  float earlier, later;

  __device__ Merge(float& highest, float& total, float its_highest, float its_total) {
    const float raised = fmaxf(highest, its_highest);
    earlier = fast_exp2(highest - raised), later = fast_exp2(its_highest - raised);
    highest = raised, total = (*this)(total, its_total);
  }

  __device__ float operator()(float sum, float more) const { return fmaf(sum, earlier, __fmul_rn(more, later)); }
};

// Merges a segment into a warp's partials.
__device__ inline void end_segment(const Softmax& softmax, Partial* partials, int queries, bool is_first) {
  const int lane = threadIdx.x % WARP;
#pragma unroll
  for (int h = 0; h < 2; h++) {
    Partial& partial = partials[lane / 4 + 8 * h];
    float highest = is_first ? LOWEST_SCORE : partial.highest, total = is_first ? 0 : partial.total;
    const Merge merge(highest, total, softmax.highest[h], warp_reduce<4>(softmax.total[h], Sum()));
    __syncwarp();
    if (lane / 4 + 8 * h >= queries) continue;
    partial.highest = highest, partial.total = total;
#pragma unroll
    for (int octad = 0; octad < SLICE / 8; octad++) {
      float2& kept = *reinterpret_cast<float2*>(&partial.sums[octad * 8 + lane % 4 * 2]);
      const float2 sums = is_first ? float2{} : kept, more = softmax.pair(h, octad);
      kept = {merge(sums.x, more.x), merge(sums.y, more.y)};
    }
  }
}

// Leaves each query's result in `shared.partials`.
__device__ inline void scan(Shared& shared, const Piece& piece, int kv_head, int first_column, const T* queries, const T* slab,
                            const unsigned* tables) {
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0), lane = threadIdx.x % WARP;
  const int own_page = warp / PAGE_WARPS * BLOCK_TOKENS, own_queries = piece.queries - warp * WARP_QUERIES;
  const int first_loaded = TILE_VALUES > SLICE ? 0 : first_column;
  const auto end_in = [&](int tile) { return piece.reads(tile + own_page) ? piece.end_key - tile : 0; };

  // The table is read a tile before its page, and the page a tile before its use.
  unsigned block = piece.block_of(piece.first_key + own_page, tables);
  const auto load = [&](int tile, int stage) {
    const unsigned next = piece.block_of(piece.after(tile) + own_page, tables);
    if (tile < piece.end_key) {
      const Page* page = page_at(slab, block, kv_head);
      if constexpr (BITS > 0) start_loading(shared.codes()[stage], page, first_loaded, end_in(tile));
      else start_loading(shared.tiles[stage], page, first_loaded, end_in(tile));
    }
    end_copy_group();
    block = next;
  };
  load(piece.first_key, 0);

  Softmax softmax;
  softmax.clear();
  int position[2];
#pragma unroll
  for (int h = 0; h < 2; h++) {
    const int query = warp * WARP_QUERIES + lane / 4 + 8 * h;
    const unsigned* pairs = reinterpret_cast<const unsigned*>(queries + piece.vector_at(query, kv_head) * QUERY_DIM);
    position[h] = piece.position(query);
#pragma unroll
    for (int i = 0; i < 2 * QUERY_STEPS; i++) softmax.queries[i / 2][h + i % 2 * 2] = query < piece.queries ? pairs[i * 4 + lane % 4] : 0;
  }

  const int first_position = piece.position(0), last_position = piece.position(piece.queries - 1);
  bool is_first = true;
  for (int tile = piece.first_key, stage = 0; tile < piece.end_key; tile = piece.after(tile), stage ^= 1) {
    const int next = piece.after(tile);
    load(next, stage ^ 1);
    await_all_but_last_group();
    if constexpr (BITS > 0) {
      if (PAGE_WARPS > 1) __syncthreads(); else __syncwarp();
      decode(shared.tiles[0], shared.codes()[stage], first_loaded, end_in(tile));
    }
    publish_panels();
    __syncthreads();
    softmax.take(shared.tiles[BITS ? 0 : stage], first_column, own_queries > 0, SCORE_FACTOR, [&](Softmax::Scores& scores) {
      Softmax::for_each(scores, [](float& score, int, int) { score = capped(score); });
      if (tile + TILE_KEYS <= piece.end_of_visible(first_position) && (WINDOW == 0 || last_position - tile < WINDOW)) return;
      Softmax::for_each(scores, [&](float& score, int key, int h) { score = piece.is_visible(tile + key, position[h]) ? score : -infinity(); });
    });
    if (next >= min(segment_end(tile), piece.end_key)) {
      if (own_queries > 0) end_segment(softmax, shared.partials + warp * WARP_QUERIES, own_queries, is_first);
      softmax.clear();
      is_first = false;
    }
    __syncthreads();
  }
}

// The kernel ahead may still write these pages, so they are only brought to the device's cache.
__device__ inline void prefetch(const Piece& piece, int kv_head, const T* slab, const unsigned* tables) {
  const int own_page = threadIdx.x / WARP / PAGE_WARPS * BLOCK_TOKENS;
  unsigned blocks[SHORTEST_SEGMENT / TILE_KEYS];
#pragma unroll
  for (int i = 0, tile = piece.first_key; i < SHORTEST_SEGMENT / TILE_KEYS; i++, tile = piece.after(tile)) blocks[i] = piece.block_of(tile + own_page, tables);
  for (const unsigned block : blocks) {
    const char* page = reinterpret_cast<const char*>(page_at(slab, block, kv_head));
    for (int at = threadIdx.x % (PAGE_WARPS * WARP) * 128; at < PAGE_BYTES; at += PAGE_WARPS * WARP * 128) prefetch_line(page + at);
  }
}

// Four columns of one query, gathered from several partials.
struct Merged {
  float4 sums = {};
  float highest = LOWEST_SCORE, total = 0;

  __device__ void add(float4 more, float its_highest, float its_total) {
    const Merge merge(highest, total, its_highest, its_total);
    sums = {merge(sums.x, more.x), merge(sums.y, more.y), merge(sums.z, more.z), merge(sums.w, more.w)};
  }
};

__device__ void run(const T* queries, const T* slab, const unsigned* tables, const float* sinks,
                    T* results, unsigned* next_fence, float* partials) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Piece piece = reinterpret_cast<const Piece*>(tables)[blockIdx.x / ALL_SLICES];
  const int slice = blockIdx.x % ALL_SLICES, kv_head = slice / SLICES, first_column = slice % SLICES * SLICE;
  if (blockIdx.x < FIRST_BLOCKS) prefetch(piece, kv_head, slab, tables);
  await_inputs();
  scan(shared, piece, kv_head, first_column, queries, slab, tables);

  constexpr int QUADS = SLICE / 4;
  const auto partial_of = [&](int split, int query) {
    return reinterpret_cast<Partial*>(partials) + (size_t(piece.partials_at) + split * piece.queries + query) * ALL_SLICES + slice;
  };
  const auto finish = [&](Merged merged, int query, int column) {
    if (HAS_SINKS) merged.add({}, __fmul_rn(sinks[piece.head(query, kv_head)], LOG2_E), 1);
    const float scale = __frcp_rn(merged.total);
    const float4 sums = inverse_hadamard(merged.sums);
    *reinterpret_cast<uint2*>(results + piece.vector_at(query, kv_head) * VALUE_DIM + first_column + column) = {
        narrow_pair(sums.x * scale, sums.y * scale), narrow_pair(sums.z * scale, sums.w * scale)};
  };

  for (int quad = threadIdx.x; quad < piece.queries * QUADS; quad += THREADS) {
    const int query = quad / QUADS, column = quad % QUADS * 4;
    const Partial& own = shared.partials[query];
    const Merged merged{*reinterpret_cast<const float4*>(&own.sums[column]), own.highest, own.total};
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
  __syncthreads();
  bool is_last = false;
  if (threadIdx.x == 0) {
    unsigned finished;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(finished) : "l"(tables + piece.counters_at + slice), "r"(piece.splits - 1) : "memory");
    is_last = finished == piece.splits - 1;
  }
  if (!__syncthreads_or(is_last)) return;

  // The loads of this many splits, for two quads, are in flight together.
  constexpr int BATCH = 8;
  for (int first_quad = threadIdx.x; first_quad < piece.queries * QUADS; first_quad += 2 * THREADS) {
    const auto quad_of = [&](int i) { return min(first_quad + i * THREADS, piece.queries * QUADS - 1); };
    Merged merged[2];
    for (int first = 0; first < piece.splits; first += BATCH) {
      float4 sums[2 * BATCH];
      float2 states[2 * BATCH];
#pragma unroll
      for (int i = 0; i < 2 * BATCH; i++) {
        const Partial* partial = partial_of(min(first + i / 2, piece.splits - 1), quad_of(i % 2) / QUADS);
        sums[i] = __ldcg(reinterpret_cast<const float4*>(partial->sums) + quad_of(i % 2) % QUADS);
        states[i] = __ldcg(reinterpret_cast<const float2*>(&partial->highest));
      }
#pragma unroll
      for (int i = 0; i < 2 * BATCH; i++) {
        if (first + i / 2 < piece.splits) merged[i % 2].add(sums[i], states[i].x, states[i].y);
      }
    }
#pragma unroll
    for (int i = 0; i < 2; i++) {
      if (first_quad + i * THREADS < piece.queries * QUADS) finish(merged[i], quad_of(i) / QUADS, quad_of(i) % QUADS * 4);
    }
  }
}
