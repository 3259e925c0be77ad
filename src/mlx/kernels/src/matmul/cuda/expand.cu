// Dequantises rows of weights, one thread block for each. It writes the rows that `ids` names to
// the result, or else all rows into `scratch`, in place. Eight codes take BITS bytes.

__device__ inline unsigned long long load_octet(const unsigned char* bytes) {
  if (BITS == 4) return __ldg(reinterpret_cast<const unsigned*>(bytes));
  if (BITS == 8) return __ldg(reinterpret_cast<const unsigned long long*>(bytes));
  unsigned long long octet = 0;
  for (int i = 0; i < BITS; i++) octet |= static_cast<unsigned long long>(__ldg(bytes + i)) << 8 * i;
  return octet;
}

// Decodes a code as weights.cuh does, but exactly, in f32.
__device__ inline float value_of(unsigned code) {
  if (IS_FP4) return __uint_as_float((code & 8) << 28 | (code & 7) << 22) * 0x1p126f;
  return __uint_as_float(0x4b000000 | code) - 0x1p23f;
}

__device__ void run(const unsigned* codes, const void* factors, const void* ids, const unsigned* scratch, T* result, int inputs) {
  constexpr int BATCH = 4;
  const int octets = inputs / 8;
  const size_t row = GATHERS ? static_cast<const unsigned*>(ids)[blockIdx.x] : blockIdx.x;
  const unsigned char* bytes = reinterpret_cast<const unsigned char*>(codes) + row * octets * BITS;
  Pack<T, 8>* to = (GATHERS ? reinterpret_cast<Pack<T, 8>*>(result) : reinterpret_cast<Pack<T, 8>*>(const_cast<unsigned*>(scratch))) + size_t(blockIdx.x) * octets;

  for (int first = threadIdx.x; first < octets; first += BATCH * THREADS) {
    unsigned long long loaded[BATCH];
    Pack<T, 2> affine[BATCH];
    unsigned exponents[BATCH];
#pragma unroll
    for (int b = 0; b < BATCH; b++) {
      const unsigned octet = min(first + b * THREADS, octets - 1);
      const size_t group = row * (inputs / GROUP) + octet / (GROUP / 8);
      loaded[b] = load_octet(bytes + octet * BITS);
      if (IS_FP4) exponents[b] = static_cast<const unsigned char*>(factors)[group];
      else affine[b] = static_cast<const Pack<T, 2>*>(factors)[group];
    }
#pragma unroll
    for (int b = 0; b < BATCH; b++) {
      const float scale = IS_FP4 ? __uint_as_float(exponents[b] << 23) : float(affine[b].at[0]);
      const float bias = IS_FP4 ? 0 : float(affine[b].at[1]);
      Pack<T, 8> values;
#pragma unroll
      for (int i = 0; i < 8; i++) values.at[i] = T(fmaf(value_of(unsigned(loaded[b] >> i * BITS) & (1 << BITS) - 1), scale, bias));
      if (first + b * THREADS < octets) to[first + b * THREADS] = values;
    }
  }
}
