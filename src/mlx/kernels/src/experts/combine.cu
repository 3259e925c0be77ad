// Sums each token's expert outputs times their routing weights, best expert first. The grid has a
// row of blocks for each token.

__device__ void run(const T* outputs, const float* shares, T* y, int width) {
  using Packed = Pack<T, PACK>;
  const int packs = width / PACK, pack = blockIdx.y * THREADS + threadIdx.x;
  if (pack >= packs) return;
  float sums[PACK] = {};
#pragma unroll
  for (int rank = 0; rank < CHOSEN; rank++) {
    const size_t pair = size_t(blockIdx.x) * CHOSEN + rank;
    const Packed output = reinterpret_cast<const Packed*>(outputs)[pair * packs + pack];
    for (int i = 0; i < PACK; i++) sums[i] += float(output.at[i]) * shares[pair];
  }
  Packed result;
  for (int i = 0; i < PACK; i++) result.at[i] = T(sums[i]);
  reinterpret_cast<Packed*>(y)[size_t(blockIdx.x) * packs + pack] = result;
}
