// Loads pages from the slab into a tile of shared memory that tensor cores can read. Each warp loads
// its own keys, of which those before `end` are written. Other slots may hold anything, and a weight
// of zero would not cancel NaN, so they become zeros.

constexpr int TILE_PAGES = TILE_KEYS / BLOCK_TOKENS, PAGE_WARPS = WARPS / TILE_PAGES;

// A tile's pages of codes, as they are in the slab.
struct Codes {
  uint4 words[TILE_PAGES][PAGE_BYTES / sizeof(uint4)];
};

template <int DIM, int KEPT>
__device__ void load_side(Panels<DIM>& panels, const StoredVector<KEPT>* kept, int first_column, int end) {
  for_each_run<DIM>([&](unsigned key, unsigned column) {
    copy_async(panels.at(key, column), reinterpret_cast<const T*>(kept) + first_column + key % BLOCK_TOKENS * KEPT + column, int(key) < end);
  });
}

__device__ inline void start_loading(Tile& tile, const Page* page, int first_column, int end) {
  load_side(tile.keys, page->keys, 0, end);
  load_side(tile.values, page->values, first_column, end);
}

__device__ inline void start_loading(Codes& codes, const Page* page, int, int end) {
  const int index = threadIdx.x / WARP / PAGE_WARPS;
#pragma unroll
  for (int i = threadIdx.x % (PAGE_WARPS * WARP); i < PAGE_BYTES / 16; i += PAGE_WARPS * WARP) {
    copy_async(&codes.words[index][i], reinterpret_cast<const uint4*>(page) + i, index * BLOCK_TOKENS < end);
  }
}

template <int DIM, int KEPT>
__device__ void decode_side(Panels<DIM>& panels, const StoredVector<KEPT>* kept, const Bf16* scales, int first_column, int end) {
  for_each_run<DIM>([&](unsigned key, unsigned column) {
    const float scale = int(key) < end ? float(scales[key % BLOCK_TOKENS]) : 0, offset = -(32768 + HALF_OF_CODES - 0.5f) * scale;
    // Placed in the second byte of the float 32768, a code adds its value to it. A conversion
    // instruction would be slower.
    const auto at = [&](unsigned word, int byte) {
      if (IS_FP8) return widen_fp8(word >> 8 * byte) * scale;
      return fmaf(__uint_as_float(__byte_perm(word, 0x47000000, 0x7404 | byte << 4)), scale, offset);
    };
    const unsigned char* bytes = kept[key % BLOCK_TOKENS].bytes + (first_column + column) * BITS / 8;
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
    *reinterpret_cast<Pack<unsigned, 4>*>(panels.at(key, column)) = pairs;
  });
}

__device__ inline void decode(Tile& tile, const Codes& codes, int first_column, int end) {
  const Page& page = reinterpret_cast<const Page&>(codes.words[threadIdx.x / WARP / PAGE_WARPS]);
  decode_side(tile.keys, page.keys, page.scales(), 0, end);
  decode_side(tile.values, page.values, page.scales() + BLOCK_TOKENS, first_column, end);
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
