// The instructions of sm_80 and later that attention and the matmuls are made of.
//
// In a 16 by 8 matrix of sums, lane l has columns 2 * (l % 4) and the next, of rows l / 4 (elements
// 0 and 1) and l / 4 + 8 (elements 2 and 3).

__device__ inline unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Copies 16 bytes in the background, or writes zeros without reading.
__device__ inline void copy_async(void* to, const void* from, bool reads) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(reads ? 16 : 0) : "memory");
}

__device__ inline void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

__device__ inline void await_all_but_last_group() { asm volatile("cp.async.wait_group 1;" ::: "memory"); }

__device__ inline void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Loads four 8 by 8 matrices; each lane names one of their 32 rows.
__device__ inline void load_matrices(unsigned (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)) : "memory");
}

__device__ inline void load_transposed(unsigned (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)) : "memory");
}

#define MMA(shape, type)                                                                           \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 "                               \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                            \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                 \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// sums (16 by 8) += a (16 by 16) times b (16 by 8).
__device__ inline void multiply_add(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  if constexpr (IS_BF16) MMA("m16n8k16", "bf16"); else MMA("m16n8k16", "f16");
}

// The same for FP8, from sm_89 on, where a row of the same bytes has 32 elements.
__device__ inline void multiply_add_fp8(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  MMA("m16n8k32", "e4m3");
}

// The same for f32, where it has 8. Each float is split into two of the tensor cores' short ones.
// Tensor cores round towards zero, so the long sums are kept outside them.
__device__ inline void multiply_add_f32(float (&totals)[4], const unsigned (&whole)[4], unsigned first, unsigned second) {
  const auto part = [](unsigned x, bool is_low) {
    const unsigned high = (x + 0x1000) & 0xffffe000;
    return is_low ? __float_as_uint(__uint_as_float(x) - __uint_as_float(high)) : high;
  };
  float sums[4] = {};
#pragma unroll
  for (int term = 0; term < 3; term++) {
    const unsigned a[] = {part(whole[0], term == 0), part(whole[1], term == 0), part(whole[2], term == 0), part(whole[3], term == 0)};
    const unsigned b0 = part(first, term == 1), b1 = part(second, term == 1);
    MMA("m16n8k8", "tf32");
  }
#pragma unroll
  for (int i = 0; i < 4; i++) totals[i] += sums[i];
}

__device__ inline unsigned narrow_pair(float low, float high) {
  unsigned pair;
  if constexpr (IS_BF16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
