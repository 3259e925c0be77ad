// An online softmax on tensor cores, over keys and values in shared memory. A block's four warps
// have 16 queries each, and add up SLICE columns of the values.

constexpr int WARPS = THREADS / WARP, WARP_QUERIES = 16, PANEL_WIDTH = 64, TILE_PANEL_BYTES = TILE_KEYS * PANEL_BYTES;
constexpr int KEY_STEPS = HEAD_DIM / 16, QUERY_STEPS = QUERY_DIM / 16, SLICE_PANELS = (SLICE + PANEL_WIDTH - 1) / PANEL_WIDTH;
// A latent is also the tail of its key, so a tile needs all of it.
constexpr int TILE_VALUES = QUERY_DIM > HEAD_DIM ? VALUE_DIM : SLICE;

// TILE_KEYS vectors, side by side in panels.
template <int DIM>
struct Panels {
  char bytes[(DIM + PANEL_WIDTH - 1) / PANEL_WIDTH][TILE_PANEL_BYTES];

  __device__ char* at(int key, int column) { return bytes[column / PANEL_WIDTH] + place_in_panel(key, column % PANEL_WIDTH / 8); }
};

struct Tile {
  Panels<HEAD_DIM> keys;
  Panels<TILE_VALUES> values;
};

// Calls visit(key, column) for each run of eight elements that this lane loads into a tile. A warp's
// keys are consecutive, and lie in one page.
constexpr int WARP_KEYS = TILE_KEYS / WARPS;

template <int DIM, class Visit>
__device__ void for_each_run(Visit visit) {
  constexpr int RUNS = WARP_KEYS * DIM / 8;
#pragma unroll
  for (int first = 0; first < RUNS; first += WARP) {
    const unsigned run = first + threadIdx.x % WARP;
    if (RUNS % WARP == 0 || run < RUNS) visit(threadIdx.x / WARP * WARP_KEYS + run / (DIM / 8), run % (DIM / 8) * 8);
  }
}

// Index h picks between a lane's two queries.
struct Softmax {
  using Scores = float[TILE_KEYS / 8][4];

  unsigned queries[QUERY_STEPS][4];
  float sums[SLICE_PANELS][8][4], highest[2], total[2];

  __device__ void clear() {
#pragma unroll
    for (int i = 0; i < SLICE_PANELS * 32; i++) sums[i / 32][i / 4 % 8][i % 4] = 0;
    highest[0] = highest[1] = LOWEST_SCORE, total[0] = total[1] = 0;
  }

  // The sums of two neighbouring columns, in the eight from 8 * octad on.
  __device__ float2 pair(int h, int octad) const { return {sums[octad / 8][octad % 8][2 * h], sums[octad / 8][octad % 8][2 * h + 1]}; }

  // change(dot products) may cap them and mask them with minus infinity, and `factor` makes them
  // scores in base 2. A masked key changes no bit of any sum.
  template <class Change>
  __device__ void take(Tile& tile, int first_column, bool has_queries, float factor, Change change) {
    if (!WGMMA && !has_queries) return;
    Scores scores = {};
    score(scores, tile);
    if (has_queries) change(scores), weigh(scores, factor);
    add_values(scores, tile, first_column);
  }

  // Calls visit(score, key within the tile, h) for each of this lane's scores.
  template <class Visit>
  __device__ static void for_each(Scores& scores, Visit visit) {
#pragma unroll
    for (int i = 0; i < TILE_KEYS / 2; i++) visit(scores[i / 4][i % 4], i / 4 * 8 + int(threadIdx.x % 4) * 2 + i % 2, i % 4 / 2);
  }

  __device__ void score(Scores& scores, Tile& tile) {
    const auto at = [&](int key, int column) { return column < HEAD_DIM ? tile.keys.at(key, column) : tile.values.at(key, column - HEAD_DIM); };
    // If both products take as many registers, ptxas 13.0 gives them the same ones, and loses the
    // queries. So short queries are copied anew for each tile, in a way that it cannot see through.
    const unsigned zero = WGMMA && QUERY_STEPS <= 4 && highest[0] != highest[0];
    unsigned copies[QUERY_STEPS][4];
#pragma unroll
    for (int i = 0; i < 4 * QUERY_STEPS; i++) copies[i / 4][i % 4] = queries[i / 4][i % 4] ^ zero;
    pin(scores);
    begin_group();
#pragma unroll
    for (int step = 0; step < QUERY_STEPS; step++) {
      if constexpr (WGMMA) {
        wgmma_keys(scores, copies[step], describe(&tile) + (at(0, step * 16) - tile.keys.at(0, 0)) / PART_BYTES);
        continue;
      }
#pragma unroll
      for (int page = 0; page < TILE_KEYS / 16; page++) {
        const unsigned lane = threadIdx.x % WARP, key = page * 16 + lane % 8 + lane / 16 * 8, column = step * 16 + lane / 8 % 2 * 8;
        unsigned loaded[4];
        load_matrices(loaded, step < KEY_STEPS ? tile.keys.at(key, column) : tile.values.at(key, column - HEAD_DIM));
        multiply_add(scores[2 * page], queries[step], loaded[0], loaded[1]);
        multiply_add(scores[2 * page + 1], queries[step], loaded[2], loaded[3]);
      }
    }
    end_group();
    await_groups<0>();
    pin(scores);
  }

  __device__ void weigh(Scores& scores, float factor) {
    float most[2] = {-infinity(), -infinity()}, shrink[2];
    for_each(scores, [&](float& score, int, int h) { most[h] = fmaxf(most[h], score); });
#pragma unroll
    for (int h = 0; h < 2; h++) {
      const float raised = fmaxf(highest[h], __fmul_rn(warp_reduce<4>(most[h], Max()), factor));
      shrink[h] = fast_exp2(highest[h] - raised);
      highest[h] = raised;
      total[h] = __fmul_rn(total[h], shrink[h]);
    }
    for_each(scores, [&](float& score, int, int h) { total[h] += score = fast_exp2(fmaf(score, factor, -highest[h])); });
#pragma unroll
    for (int i = 0; i < SLICE / 2; i++) sums[i / 32][i / 4 % 8][i % 4] *= shrink[i % 4 / 2];
  }

  __device__ void add_values(const Scores& scores, Tile& tile, int first_column) {
    unsigned weights[TILE_KEYS / 16][4];
#pragma unroll
    for (int i = 0; i < TILE_KEYS / 4; i++) weights[i / 4][i % 4] = narrow_pair(scores[i / 2][i % 2 * 2], scores[i / 2][i % 2 * 2 + 1]);
    const int first = TILE_VALUES > SLICE ? first_column : 0;
#pragma unroll
    for (auto& panel : sums) pin(panel);
    begin_group();
#pragma unroll
    for (int page = 0; page < TILE_KEYS / 16; page++) {
      if constexpr (WGMMA) {
#pragma unroll
        for (int panel = 0; panel < SLICE_PANELS; panel++) {
          wgmma_values(sums[panel], weights[page], describe(tile.values.at(0, first)) + (panel * TILE_KEYS + page * 16) * PANEL_PARTS);
        }
        continue;
      }
#pragma unroll
      for (int step = 0; step < SLICE / 16; step++) {
        unsigned loaded[4];
        load_transposed(loaded, tile.values.at(page * 16 + threadIdx.x % 16, first + step * 16 + threadIdx.x % WARP / 16 * 8));
        multiply_add(sums[step / 4][step % 4 * 2], weights[page], loaded[0], loaded[1]);
        multiply_add(sums[step / 4][step % 4 * 2 + 1], weights[page], loaded[2], loaded[3]);
      }
    }
    end_group();
    await_groups<0>();
#pragma unroll
    for (auto& panel : sums) pin(panel);
  }
};
