// The 16-bit floats. CUDA's headers for them would take longer to compile than most kernels.

struct Bf16 {
  unsigned short bits;

  Bf16() = default;
  __device__ Bf16(float x) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
#else
    const unsigned wide = __float_as_uint(x);
    bits = x == x ? (wide + 0x7fff + (wide >> 16 & 1)) >> 16 : 0x7fff;
#endif
  }
  __device__ operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};

struct F16 {
  unsigned short bits;

  F16() = default;
  __device__ F16(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  __device__ operator float() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
};

// An E4M3 code, placed in the lowest exponents of an f32, is this many times too small.
constexpr float FP8_GAIN = 0x1p120f, LARGEST_FP8 = 448;

__device__ inline float widen_fp8(unsigned code) { return __uint_as_float((code & 0x80) << 24 | (code & 0x7f) << 20) * FP8_GAIN; }

// The nearest E4M3 codes of two floats, the first in the low byte.
__device__ inline unsigned narrow_to_fp8(float low, float high) {
#if __CUDA_ARCH__ >= 890
  unsigned short pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
#else
  const auto narrow = [](float x) {
    const unsigned bits = __float_as_uint(fminf(fabsf(x), LARGEST_FP8) / FP8_GAIN);
    return (bits + 0x7ffff + (bits >> 20 & 1)) >> 20 | __float_as_uint(x) >> 31 << 7;
  };
  return narrow(low) | narrow(high) << 8;
#endif
}

