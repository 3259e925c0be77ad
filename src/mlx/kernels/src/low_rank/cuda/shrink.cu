// A block takes one slice of a tile's inputs down to RANK_MULTIPLE of its adapter's ranks. Its warps
// share the slice, a run of 128 bytes at a time.

constexpr int WARPS = THREADS / WARP, PACK = 16 / sizeof(T), RUN = 8 * PACK, RUNS = (INPUTS + RUN - 1) / RUN;
constexpr int SLICE_RUNS = (RUNS + SLICES - 1) / SLICES, OCTADS = RANK_MULTIPLE / 8;

// One run of the ranks' weights, in the order in which a warp loads them.
using Run = Pack<T, PACK>[OCTADS][2][WARP];

__device__ inline void shrink(const T* x, const Run* down, const unsigned* scales, int slice, const Tile& tile, T* low) {
  __shared__ float partial[WARPS][TILE][RANK_MULTIPLE];
  const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, row = lane / 4, column = lane % 4;
  const T* rows[] = {x + size_t(tile.tokens[row]) * INPUTS, x + size_t(tile.tokens[row + 8]) * INPUTS};
  float sums[OCTADS][4] = {};
#pragma unroll 2
  for (int run = slice * SLICE_RUNS + warp; run < min((slice + 1) * SLICE_RUNS, RUNS); run += WARPS) {
    Pack<T, 2 * PACK> tokens[2];
    Pack<T, PACK> weights[OCTADS][2];
#pragma unroll
    for (int h = 0; h < 2; h++) tokens[h] = load_pack<INPUTS, 2 * PACK>(rows[h], run * RUN + column * 2 * PACK);
#pragma unroll
    for (int i = 0; i < 2 * OCTADS; i++) weights[i / 2][i % 2] = down[run][i / 2][i % 2][lane];
#pragma unroll
    for (int i = 0; i < 4 * OCTADS; i++) {
      const auto words = [&](const auto& of) { return reinterpret_cast<const unsigned*>(&of) + i / OCTADS * 2; };
      multiply_step(sums[i % OCTADS], words(tokens[0]), words(tokens[1]), words(weights[i % OCTADS]));
    }
  }
#pragma unroll
  for (int i = 0; i < 4 * OCTADS; i++) partial[warp][row + i % 4 / 2 * 8][i / 4 * 8 + column * 2 + i % 2] = sums[i / 4][i % 4];
  __syncthreads();

  static_assert(THREADS == TILE * RANK_MULTIPLE);
  const int token = threadIdx.x / RANK_MULTIPLE, rank = threadIdx.x % RANK_MULTIPLE;
  float total = 0;
  for (const auto& of_warp : partial) total += of_warp[token][rank];
  low[token * MOST_RANKS + rank] = T(total * __uint_as_float(scales[rank]));
}

// This runs beside the matmul ahead, which began only once `x` was written and `low` had been read.
// `y` is an input so that the matmul is launched first.
__device__ void run(const T* y, const T* x, const T* down, const unsigned* index, const unsigned* tiles, const T* low,
                    unsigned* fence, int must_wait) {
  if (must_wait) await_inputs(); else start_dependents();
  const Tile& tile = reinterpret_cast<const Tile*>(tiles)[blockIdx.y];
  const Adapter own = adapter_of(tile, index);
  const int slice = blockIdx.x % SLICES, first = blockIdx.x / SLICES * RANK_MULTIPLE;
  if (first < own.ranks) {
    shrink(x, reinterpret_cast<const Run*>(down) + size_t(own.first_rank + first) / RANK_MULTIPLE * RUNS, index + own.scales + first,
           slice, tile, const_cast<T*>(low) + low_at(slice, 0) + first);
  }
  // The next kernel waits for this one only, so this one must not end before the matmul.
  if (blockIdx.x == gridDim.x - 1 && blockIdx.y == gridDim.y - 1 && threadIdx.x == 0) await_inputs();
}
