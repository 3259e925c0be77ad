// Turns packed codes into a tensor core's first operand. A code becomes a float by landing in the
// low bits of a power of two, since a conversion instruction would be slower.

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

// Two codes of WIDTH bits, less the middle of their range.
template <int WIDTH>
__device__ unsigned centred(unsigned codes) {
  constexpr unsigned BASE = twice(0x4300, 0x6400), ONE = twice(0x3f80, 0x3c00), NEGATIVE = 0x80008000;
  if constexpr (WIDTH == 8 && IS_BF16) {
    // bf16 has room for seven bits. The eighth chooses between taking off 256 and 128.
    return pair_fma(and_or(codes, 0x7f007f, BASE), ONE, and_or(~codes, 0x800080, BASE | NEGATIVE));
  }
  return pair_fma(and_or(codes, ((1 << WIDTH) - 1) * 0x10001, BASE), ONE, BASE | NEGATIVE | (0x10001 << (WIDTH - 1)));
}

// The levels, a byte each, of the four codes in a word's low half.
__device__ inline unsigned look_up(unsigned codes) {
  const unsigned low = __byte_perm(unsigned(LOW_LEVELS), unsigned(LOW_LEVELS >> 32), codes & 0x7777);
  const unsigned high = __byte_perm(unsigned(HIGH_LEVELS), unsigned(HIGH_LEVELS >> 32), codes & 0x7777);
  return __byte_perm(low, high, and_or(codes >> 1, 0x4444, 0x3210));
}

__device__ inline unsigned decode(Codes& codes, int pair) {
  unsigned levels;
  if constexpr (Form(FORM) == Form::Affine) {
    levels = centred<BITS>(codes.pair_of(pair));
  } else if constexpr (Form(FORM) == Form::Table) {
    const unsigned word = codes.low_word(pair);
    levels = centred<8>(__byte_perm(look_up(word), look_up(word >> 16), pair % 4 * 0x101 + 0x400));
  } else {
    const unsigned bytes = codes.pair_of(pair);
    levels = and_or(bytes << 8, 0x80008000, (bytes & 0x7f007f) << (IS_BF16 ? 4 : 7));
  }
  const auto factor = [&](int kind) {
    return __byte_perm(reinterpret_cast<const unsigned&>(codes.factors.of[pair * GROUPS / PAIRS][kind]), 0, pair % 2 ? 0x3232 : 0x1010);
  };
  return pair_fma(levels, factor(0), HAS_OFFSETS ? factor(KINDS - 1) : 0);
}
