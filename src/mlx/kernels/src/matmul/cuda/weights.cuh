// Loads weights, packed as MLX packs them, into a tensor core's first operand. BITS is 16
// for unquantised weights. A lane loads one piece of a row at a time, and four lanes make
// a step along it.
//
// The order of a sum does not matter, so a lane gives the tensor core whichever eight neighbouring
// weights it has, an octet, and the same eight of the activations.

constexpr int PIECE = BITS == 16 ? 8 : BITS == 8 ? 16 : 32;
constexpr int OCTETS = PIECE / 8, WORDS = PIECE * BITS / 32, WARPS = THREADS / WARP;

__device__ inline unsigned pair_fma(unsigned a, unsigned b, unsigned c) {
  if constexpr (IS_BF16) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

constexpr unsigned twice(unsigned bf16, unsigned f16) { return (IS_BF16 ? bf16 : f16) * 0x10001; }

// (a & b) | c in one instruction, which the compiler splits if both are constants.
__device__ inline unsigned and_or(unsigned a, unsigned b, unsigned c) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

struct Piece {
  unsigned words[WORDS];
  // A scale and a bias, or mxfp4's exponent.
  unsigned factors;

  // Codes become floats by landing in the low bits of a power of two. A conversion would be slower.
  __device__ unsigned pair(int octet, int index) const {
    if constexpr (BITS == 16) {
      return words[index];
    } else if constexpr (BITS == 4) {
      const unsigned codes = __byte_perm(words[octet], words[octet] >> 4, index | (4 + index) << 8);
      if constexpr (IS_FP4) {
        // The code goes in the lowest exponents, where a float's subnormals are spaced as
        // fp4's are.
        const unsigned tiny = and_or(codes << 12, 0x80008000, (codes & 0x70007) << (IS_BF16 ? 6 : 9));
        const float scale = __uint_as_float(factors << 23);
        return pair_fma(pair_fma(tiny, twice(0x7e80, 0x7400), 0), narrow_pair(scale, scale), 0);
      }
      constexpr unsigned BASE = twice(0x4300, 0x6400), ONE = twice(0x3f80, 0x3c00);
      const unsigned whole = pair_fma(and_or(codes, 0xf000f, BASE), ONE, BASE | 0x80008000);
      return pair_fma(whole, __byte_perm(factors, 0, 0x1010), __byte_perm(factors, 0, 0x3232));
    } else {
      const auto both = reinterpret_cast<const Pack<T, 2>&>(factors);
      const float scale = both.at[0], offset = float(both.at[1]) - (BITS == 8 ? 32768 : 1 << BITS) * scale;
      const int first = octet * 8 + index * 2;
      return narrow_pair(fmaf(raised(first), scale, offset), fmaf(raised(first + 1), scale, offset));
    }
  }

  __device__ float raised(int code) const {
    const int word = code * BITS / 32, shift = code * BITS % 32;
    if (BITS == 8) return __uint_as_float(__byte_perm(words[word], 0x47000000, 0x7404 | shift << 1));
    const unsigned low = __funnelshift_r(words[word], words[word + 1 < WORDS ? word + 1 : word], shift);
    return __uint_as_float(and_or(low << (23 - BITS), ((1 << BITS) - 1) << (23 - BITS), (127 + BITS) << 23));
  }
};

struct WeightRow {
  const unsigned* words;
  const unsigned char* factors;

  WeightRow() = default;
  __device__ WeightRow(const void* codes, const void* all_factors, size_t row, int inputs)
      : words(static_cast<const unsigned*>(codes) + row * (inputs / PIECE * WORDS)),
        factors(static_cast<const unsigned char*>(all_factors) + row * (inputs / GROUP * (IS_FP4 ? 1 : 4))) {}

  // Loads a piece, or zeros unless it `exists`. It avoids __ldg, which the compiler would
  // move past await_inputs.
  __device__ Piece load(unsigned piece, bool exists) const {
    Piece loaded = {};
    if (!exists) return loaded;
    unsigned(&to)[WORDS] = loaded.words;
    if constexpr (WORDS == 4) {
      // Each weight is used once, so it should not displace the activations from the cache.
      asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "l"(words + piece * WORDS));
    } else {
#pragma unroll
      for (int i = 0; i < WORDS; i++) to[i] = words[piece * WORDS + i];
    }
    if constexpr (IS_FP4) loaded.factors = factors[piece];
    else if constexpr (BITS < 16) loaded.factors = reinterpret_cast<const unsigned*>(factors)[piece / (GROUP / PIECE)];
    return loaded;
  }
};

// Half an octet of two rows, as a tensor core takes them.
struct Operand {
  unsigned pairs[4];

  Operand() = default;
  __device__ Operand(const Piece& upper, const Piece& lower, int octet, int half)
      : pairs{upper.pair(octet, 2 * half), lower.pair(octet, 2 * half), upper.pair(octet, 2 * half + 1), lower.pair(octet, 2 * half + 1)} {}
};

// The rows of the result that a block makes, all with one matrix of a stack.
struct Tile {
  int matrix, count, first;
  const unsigned* order;

  // If GROUPED, `table` is as group.cu writes it.
  __device__ Tile(const unsigned* table, int tokens, int size) {
    if (GROUPED) {
      const uint4 entry = reinterpret_cast<const uint4*>(table)[blockIdx.x];
      matrix = entry.x, first = entry.y, count = entry.z, order = table + 4 * gridDim.x;
    } else {
      matrix = 0, first = blockIdx.x * size, count = min(size, tokens - first);
    }
  }

  // Indices past the end repeat the last row.
  __device__ unsigned row(int index) const {
    const int place = first + min(index, count - 1);
    return GROUPED ? order[place] : place;
  }
};
