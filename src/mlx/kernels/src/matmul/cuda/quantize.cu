// Rounds each token to FP8, with a scale of its own. One block takes a token.

constexpr int PACKS = WIDTH / 8, ROUNDS = (PACKS + THREADS - 1) / THREADS;

__device__ void run(const T* x, unsigned char* codes, float* scales) {
  const size_t row = size_t(blockIdx.x) * PACKS;
  Pack<T, 8> values[ROUNDS];
  // Compared as bits, NaN is the largest value, so it reaches the scale.
  unsigned largest = 0;
#pragma unroll
  for (int round = 0; round < ROUNDS; round++) {
    values[round] = reinterpret_cast<const Pack<T, 8>*>(x)[row + min(round * THREADS + int(threadIdx.x), PACKS - 1)];
    for (const T value : values[round].at) largest = max(largest, __float_as_uint(value) & 0x7fffffff);
  }
  const float scale = __uint_as_float(block_reduce(largest, Max())) / LARGEST_FP8, inverse = scale > 1e-30f ? 1 / scale : 0;
  if (threadIdx.x == 0) scales[blockIdx.x] = scale;
#pragma unroll
  for (int round = 0; round < ROUNDS; round++) {
    const auto pair = [&](int i) { return narrow_to_fp8(values[round].at[i] * inverse, values[round].at[i + 1] * inverse); };
    const int pack = round * THREADS + threadIdx.x;
    if (pack < PACKS) reinterpret_cast<uint2*>(codes)[row + pack] = {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
  }
}
