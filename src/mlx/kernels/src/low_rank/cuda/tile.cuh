// What both of LoRA's kernels share. Tensor cores take a tile of one adapter's tokens as their rows.
//
// A lane loads neighbouring elements, and so gives the tensor cores a row in another order than theirs.
// Both operands have that order, so the same pairs meet.

// Mirrors the tables of mod.rs. A short tile repeats its tokens.
struct Tile {
  unsigned adapter, count, tokens[TILE];
};

// Where an adapter's parts lie. `starts` and `scales` are in the index, after these headers.
struct Adapter {
  unsigned ranks, first_rank, first_step, steps, starts, scales;
};

__device__ inline Adapter adapter_of(const Tile& tile, const unsigned* index) {
  return tile.adapter < ADAPTERS ? reinterpret_cast<const Adapter*>(index)[tile.adapter] : Adapter{};
}

// The ranks are [tile][slice][token][MOST_RANKS], and the grid has a row of blocks for each tile.
__device__ inline size_t low_at(int slice, int token) { return ((size_t(blockIdx.y) * SLICES + slice) * TILE + token) * MOST_RANKS; }

// One tensor core step, of 32 bytes. A lane has two words of two tokens, and two of the weights.
__device__ inline void multiply_step(float (&sums)[4], const unsigned* upper, const unsigned* lower, const unsigned* weights) {
  const unsigned tokens[] = {upper[0], lower[0], upper[1], lower[1]};
  if constexpr (sizeof(T) == 4) multiply_add_f32(sums, tokens, weights[0], weights[1]);
  else multiply_add(sums, tokens, weights[0], weights[1]);
}

// Elements of a row of this width, with zeros past its end.
template <int WIDTH, int COUNT>
__device__ Pack<T, COUNT> load_pack(const T* row, int first) {
  if (WIDTH % COUNT == 0) return first < WIDTH ? *reinterpret_cast<const Pack<T, COUNT>*>(row + first) : Pack<T, COUNT>{};
  Pack<T, COUNT> pack;
#pragma unroll
  for (int i = 0; i < COUNT; i++) pack.at[i] = first + i < WIDTH ? row[first + i] : T(0.f);
  return pack;
}
