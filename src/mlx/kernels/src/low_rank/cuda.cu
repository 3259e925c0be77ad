// A block takes a few tokens of one adapter down to its ranks, and from there up to a share of the
// outputs.

struct Tile {
  unsigned adapter, count, tokens[TILE];
};

// Where an adapter's parts lie. `spans` and `scales` are in the index, after these headers.
struct Adapter {
  unsigned ranks, first_row, first_up, up_stride, spans, scales;
};

constexpr int WARPS = THREADS / WARP;
// The ranks that a warp sums together, so that they share each load of the input.
constexpr int GROUP = 4;
constexpr int PARTIAL_SUMS = MOST_RANKS > WARPS * GROUP ? MOST_RANKS : WARPS * GROUP;

using Input = Pack<T, pack_size(INPUTS)>;
using Up = Pack<T, 16 / sizeof(T)>;
using OfTokens = Pack<float, TILE>;

// Leaves each rank's scaled sums in `low`. If the ranks are too few to occupy every warp, the warps
// split the inputs.
template <int TOKENS>
__device__ void go_down(const T* x, const T* down, const unsigned* scales, int ranks, const Tile& tile,
                        OfTokens* low) {
  constexpr int PACK = pack_size(INPUTS), PACKS = INPUTS / PACK;
  const int groups = ranks / GROUP, slices = groups < WARPS ? WARPS / groups : 1;
  const int lane = threadIdx.x % WARP;
  for (int job = threadIdx.x / WARP; job < groups * slices; job += WARPS) {
    const Input* rows = reinterpret_cast<const Input*>(down) + size_t(job % groups) * GROUP * PACKS;
    float sums[GROUP][TOKENS] = {};
#pragma unroll 2
    for (int pack = job / groups * WARP + lane; pack < PACKS; pack += slices * WARP) {
      Input weights[GROUP];
#pragma unroll
      for (int r = 0; r < GROUP; r++) weights[r] = rows[r * PACKS + pack];
#pragma unroll
      for (int t = 0; t < TOKENS; t++) {
        const Input input = reinterpret_cast<const Input*>(x)[size_t(tile.tokens[t]) * PACKS + pack];
#pragma unroll
        for (int r = 0; r < GROUP; r++) {
#pragma unroll
          for (int i = 0; i < PACK; i++) sums[r][t] += float(weights[r].at[i]) * float(input.at[i]);
        }
      }
    }
#pragma unroll
    for (int r = 0; r < GROUP; r++) {
#pragma unroll
      for (int t = 0; t < TOKENS; t++) {
        const float total = warp_reduce(sums[r][t], Sum());
        if (lane == 0) low[job * GROUP + r].at[t] = total;
      }
    }
  }
  __syncthreads();
  for (int at = threadIdx.x; at < ranks * TOKENS; at += THREADS) {
    const int rank = at / TOKENS, t = at % TOKENS;
    float total = 0;
    for (int slice = 0; slice < slices; slice++) total += low[slice * ranks + rank].at[t];
    low[rank].at[t] = total * __uint_as_float(scales[rank]);
  }
  __syncthreads();
}

template <int TOKENS>
__device__ void update(const T* x, const T* y, const T* down, const T* up, const unsigned* index,
                       const Tile& tile, OfTokens* low, T* sum) {
  constexpr int PACK = 16 / sizeof(T);
  Adapter own = {};
  if (tile.adapter < ADAPTERS) own = reinterpret_cast<const Adapter*>(index)[tile.adapter];
  if (own.ranks > 0) {
    go_down<TOKENS>(x, down + size_t(own.first_row) * INPUTS, index + own.scales, own.ranks, tile, low);
  }
  for (int output = blockIdx.y * THREADS + threadIdx.x; output < OUTPUTS; output += gridDim.y * THREADS) {
    // The first rank that this output reads, and how many.
    const unsigned span = own.ranks > 0 ? index[own.spans + output] : 0;
    const OfTokens* read = low + (span >> 16);
    const Up* row = reinterpret_cast<const Up*>(up + own.first_up + size_t(output) * own.up_stride);
    float totals[TOKENS];
#pragma unroll
    for (int t = 0; t < TOKENS; t++) totals[t] = float(y[size_t(tile.tokens[t]) * OUTPUTS + output]);
    for (int pack = 0; pack < int(span & 0xffff) / PACK; pack++) {
      const Up weights = row[pack];
#pragma unroll
      for (int i = 0; i < PACK; i++) {
#pragma unroll
        for (int t = 0; t < TOKENS; t++) totals[t] += float(weights.at[i]) * read[pack * PACK + i].at[t];
      }
    }
#pragma unroll
    for (int t = 0; t < TOKENS; t++) {
      if (t < tile.count) sum[size_t(tile.tokens[t]) * OUTPUTS + output] = T(totals[t]);
    }
  }
}

__device__ void run(const T* x, const T* y, const T* down, const T* up, const unsigned* index,
                    const unsigned* tiles, T* sum) {
  __shared__ OfTokens low[PARTIAL_SUMS];
  // A short tile repeats its tokens.
  const Tile tile = reinterpret_cast<const Tile*>(tiles)[blockIdx.x];
  if (tile.count == 1) update<1>(x, y, down, up, index, tile, low, sum);
  else update<TILE>(x, y, down, up, index, tile, low, sum);
}
