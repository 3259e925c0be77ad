// An online softmax on tensor cores, over keys and values in shared memory.

constexpr int SLICE = VALUE_DIM / SLICES;
constexpr int KEY_STEPS = HEAD_DIM / 16, QUERY_STEPS = QUERY_DIM / 16, STEPS = SLICE / 16;

// Eight elements of padding put the rows of an ldmatrix in different banks.
struct Tile {
  T keys[BLOCK_TOKENS][HEAD_DIM + 8], values[BLOCK_TOKENS][VALUE_DIM + 8];
};

// A warp's 16 queries. Index h picks between a lane's two rows.
struct Softmax {
  unsigned queries[QUERY_STEPS][4];
  float sums[2 * STEPS][4] = {}, highest[2] = {LOWEST_SCORE, LOWEST_SCORE}, total[2] = {};

  // score_of(dot product, key within the pages, h) is in base 2.
  template <int PAGES, class Score>
  __device__ void take(const Tile* pages, int first_column, Score score_of) {
    const int lane = threadIdx.x % WARP;
    unsigned loaded[4];
    float scores[2 * PAGES][4] = {};
#pragma unroll
    for (int step = 0; step < QUERY_STEPS; step++) {
#pragma unroll
      for (int p = 0; p < PAGES; p++) {
        const int token = lane % 8 + lane / 16 * 8, column = step * 16 + lane / 8 % 2 * 8;
        load_matrices(loaded, step < KEY_STEPS ? &pages[p].keys[token][column] : &pages[p].values[token][column - HEAD_DIM]);
        multiply_add(scores[2 * p], queries[step], loaded[0], loaded[1]);
        multiply_add(scores[2 * p + 1], queries[step], loaded[2], loaded[3]);
      }
    }

#pragma unroll
    for (int h = 0; h < 2; h++) {
      float raised = highest[h];
#pragma unroll
      for (int i = 0; i < 4 * PAGES; i++) {
        float& score = scores[i / 2][2 * h + i % 2];
        score = score_of(score, i / 2 * 8 + lane % 4 * 2 + i % 2, h);
        raised = fmaxf(raised, score);
      }
      raised = warp_reduce<4>(raised, Max());
      const float shrink = fast_exp2(highest[h] - raised);
      highest[h] = raised;
      total[h] *= shrink;
#pragma unroll
      for (int i = 0; i < 4 * PAGES; i++) {
        float& score = scores[i / 2][2 * h + i % 2];
        total[h] += score = fast_exp2(score - raised);
      }
#pragma unroll
      for (int i = 0; i < 4 * STEPS; i++) sums[i / 2][2 * h + i % 2] *= shrink;
    }

#pragma unroll
    for (int p = 0; p < PAGES; p++) {
      const float *left = scores[2 * p], *right = scores[2 * p + 1];
      const unsigned weights[4] = {narrow_pair(left[0], left[1]), narrow_pair(left[2], left[3]),
                                   narrow_pair(right[0], right[1]), narrow_pair(right[2], right[3])};
#pragma unroll
      for (int step = 0; step < STEPS; step++) {
        load_transposed(loaded, &pages[p].values[lane % 16][first_column + step * 16 + lane / 16 * 8]);
        multiply_add(sums[2 * step], weights, loaded[0], loaded[1]);
        multiply_add(sums[2 * step + 1], weights, loaded[2], loaded[3]);
      }
    }
  }
};
