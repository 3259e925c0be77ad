// Loads a page from the slab into a tile of shared memory that tensor cores can read. One warp runs
// each function.

// A page of codes, as it is in the slab.
struct Codes {
  uint4 words[PAGE_BYTES / sizeof(uint4)];
};

// Calls visit(token, column) for each run of eight elements that falls to this lane.
template <int DIM, class Visit>
__device__ void for_each_run(Visit visit) {
#pragma unroll
  for (int round = 0; round < DIM / 16; round++) {
    const int element = (round * WARP + threadIdx.x % WARP) * 8;
    visit(element / DIM, element % DIM);
  }
}

// Slots past the end may hold anything, and a weight of zero would not cancel NaN.
template <int DIM>
__device__ void load_side(T (*rows)[DIM + 8], const StoredVector<DIM>* kept, int filled) {
  for_each_run<DIM>([&](int token, int column) {
    copy_async(&rows[token][column], reinterpret_cast<const T*>(kept) + token * DIM + column, token < filled);
  });
}

__device__ inline void start_loading(Tile& tile, const Page* page, int filled) {
  load_side<HEAD_DIM>(tile.keys, page->keys, filled);
  load_side<VALUE_DIM>(tile.values, page->values, filled);
}

__device__ inline void start_loading(Codes& codes, const Page* page, int filled) {
#pragma unroll
  for (int i = threadIdx.x % WARP; i < PAGE_BYTES / 16; i += WARP) {
    copy_async(reinterpret_cast<T*>(&codes.words[i]), reinterpret_cast<const T*>(page) + 8 * i, filled > 0);
  }
}

template <int DIM>
__device__ void decode_side(T (*rows)[DIM + 8], const StoredVector<DIM>* kept, const Bf16* scales, int filled) {
  for_each_run<DIM>([&](int token, int column) {
    const float scale = token < filled ? float(scales[token]) : 0, offset = -(32768 + HALF_OF_CODES - 0.5f) * scale;
    // Placed in the second byte of the float 32768, a code adds its value to it. A conversion
    // instruction would be slower.
    const auto at = [&](unsigned word, int byte) {
      return fmaf(__uint_as_float(__byte_perm(word, 0x47000000, 0x7404 | byte << 4)), scale, offset);
    };
    const unsigned char* bytes = kept[token].bytes + column * BITS / 8;
    Pack<unsigned, 4> pairs;
    if constexpr (BITS == 8) {
      const auto words = *reinterpret_cast<const Pack<unsigned, 2>*>(bytes);
#pragma unroll
      for (int i = 0; i < 4; i++) pairs.at[i] = narrow_pair(at(words.at[i / 2], i % 2 * 2), at(words.at[i / 2], i % 2 * 2 + 1));
    } else {
      const unsigned word = *reinterpret_cast<const unsigned*>(bytes);
#pragma unroll
      for (int i = 0; i < 4; i++) pairs.at[i] = narrow_pair(at(word & 0x0f0f0f0f, i), at(word >> 4 & 0x0f0f0f0f, i));
    }
    *reinterpret_cast<Pack<unsigned, 4>*>(&rows[token][column]) = pairs;
  });
}

__device__ inline void decode(Tile& tile, const Codes& codes, int filled) {
  const Page& page = reinterpret_cast<const Page&>(codes);
  __syncwarp();
  decode_side<HEAD_DIM>(tile.keys, page.keys, page.scales(), filled);
  decode_side<VALUE_DIM>(tile.values, page.values, page.scales() + BLOCK_TOKENS, filled);
}

// Undoes the Hadamard transform (see hadamard), where each lane holds four consecutive
// elements of a result.
__device__ inline float4 inverse_hadamard(float4 x) {
  if (BITS == 0) return x;
  constexpr int LANES = VALUE_HADAMARD / 4;
  const int lane = threadIdx.x % WARP;
  const unsigned fellows = ALL_LANES >> (WARP - LANES) << lane / LANES * LANES;
  const float a = x.x + x.y, b = x.x - x.y, c = x.z + x.w, d = x.z - x.w, gain = rsqrtf(VALUE_HADAMARD);
  float four[4] = {a + c, b + d, a - c, b - d};
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2) {
#pragma unroll
    for (float& own : four) own = __shfl_xor_sync(fellows, own, distance) + (lane & distance ? -own : own);
  }
  return {four[0] * gain, four[1] * gain, four[2] * gain, four[3] * gain};
}
