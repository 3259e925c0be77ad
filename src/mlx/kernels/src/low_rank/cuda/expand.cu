// A warp takes a tile from its ranks up to a group of outputs, and adds that to `y`. With GATED, it
// also takes the group that those gate, and stores their SwiGLU.

constexpr int PARTS = GATED ? 2 : 1, WIDTH = OUTPUTS / PARTS, GROUPS = (WIDTH + GROUP - 1) / GROUP;
constexpr int WARPS = THREADS / WARP, STEP_RANKS = 32 / sizeof(T), OWN = GROUP / 4;

using Words = Pack<unsigned, 2>;
// One step's ranks of each output of a group.
using Step = Words[GROUP][4];
// Product j has outputs 2j and 2j + 1 of every OWN, so that a lane ends with OWN neighbours.
using Sums = float[OWN / 2][4];

__device__ inline void multiply(Sums& sums, const T* low, const Step& weights) {
  const int row = threadIdx.x % WARP / 4, column = threadIdx.x % 4;
#pragma unroll
  for (int slice = 0; slice < SLICES; slice++) {
    const auto of_token = [&](int token) { return reinterpret_cast<const Words*>(low + low_at(slice, token))[column]; };
    const Words upper = of_token(row), lower = of_token(row + 8);
#pragma unroll
    for (int j = 0; j < OWN / 2; j++) {
      const Words own = weights[row / 2 * OWN + 2 * j + row % 2][column];
      multiply_step(sums[j], upper.at, lower.at, own.at);
    }
  }
}

// Rounding two floats at once is four times as quick.
__device__ inline Pack<T, 2> rounded(float first, float second) {
  if constexpr (sizeof(T) == 4) return {first, second};
  const unsigned pair = narrow_pair(first, second);
  return reinterpret_cast<const Pack<T, 2>&>(pair);
}

__device__ inline void store(T* row, int first, const Pack<T, OWN>& pack) {
  if (WIDTH % OWN == 0) {
    if (first < WIDTH) *reinterpret_cast<Pack<T, OWN>*>(row + first) = pack;
    return;
  }
#pragma unroll
  for (int i = 0; i < OWN; i++) {
    if (first + i < WIDTH) row[first + i] = pack.at[i];
  }
}

__device__ void run(const T* y, const T* low, const T* up, const unsigned* index, const unsigned* tiles, const unsigned* fence, T* result) {
  const int first_group = blockIdx.x * WARPS + threadIdx.x / WARP, row = threadIdx.x % WARP / 4;
  const Tile& tile = reinterpret_cast<const Tile*>(tiles)[blockIdx.y];
  const Adapter own = adapter_of(tile, index);
  const size_t tokens[] = {tile.tokens[row], tile.tokens[row + 8]};
  const int count = tile.count;
  const auto steps_of = [&](int group) { return reinterpret_cast<const Step*>(up) + own.first_step + group * own.steps; };
  // A group's first rank is read ahead, since the loads of its ranks depend on it.
  unsigned first_ranks[PARTS];
  const auto read_ahead = [&](int group) {
#pragma unroll
    for (int part = 0; part < PARTS; part++) {
      const int place = part * GROUPS + min(group, GROUPS - 1);
      first_ranks[part] = index[own.starts + place];
      prefetch_line(steps_of(place)[0][threadIdx.x % WARP * GROUP / WARP]);
    }
  };
  read_ahead(first_group);
  await_inputs();

#pragma unroll 1
  for (int group = first_group; group < GROUPS; group += gridDim.x * WARPS) {
    const int first = group * GROUP + threadIdx.x % 4 * OWN;
    Pack<T, OWN> values[PARTS][2];
#pragma unroll
    for (int i = 0; i < 2 * PARTS; i++) values[i / 2][i % 2] = load_pack<WIDTH, OWN>(y + tokens[i % 2] * OUTPUTS + i / 2 * WIDTH, first);
    const T* ranks[] = {low + first_ranks[0], low + first_ranks[PARTS - 1]};
    if (const int next = group + gridDim.x * WARPS; next < GROUPS) {
      const int lane = threadIdx.x % WARP, part = lane / 2 % PARTS;
      prefetch_line(y + (lane % 2 ? tokens[1] : tokens[0]) * OUTPUTS + part * WIDTH + next * GROUP);
      read_ahead(next);
    }
    Sums sums[PARTS] = {};
#pragma unroll 1
    for (int step = 0; step < own.steps; step++) {
#pragma unroll
      for (int part = 0; part < PARTS; part++) multiply(sums[part], ranks[part] + step * STEP_RANKS, steps_of(part * GROUPS + group)[step]);
    }
#pragma unroll
    for (int h = 0; h < 2; h++) {
      Pack<T, OWN> pack;
#pragma unroll
      for (int j = 0; j < OWN / 2; j++) {
        const auto sum = [&](int part) {
          const T* base = &values[part][h].at[2 * j];
          return rounded(base[0] + sums[part][j][2 * h], base[1] + sums[part][j][2 * h + 1]);
        };
        const Pack<T, 2> own = sum(0), gated = sum(PARTS - 1);
        const Pack<T, 2> pair = GATED ? rounded(silu(own.at[0]) * gated.at[0], silu(own.at[1]) * gated.at[1]) : own;
        pack.at[2 * j] = pair.at[0], pack.at[2 * j + 1] = pair.at[1];
      }
      if (row + 8 * h < count) store(result + tokens[h] * WIDTH, first, pack);
    }
  }
}
