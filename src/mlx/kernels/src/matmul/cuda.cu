// The product for a single token, which is as fast as the weights can be read. One block makes
// OUTPUTS outputs, so that each thread has several wide loads in flight.

constexpr int PACK = 16 / sizeof(T);
using Packed = Pack<T, PACK>;

// Each weight is used once, so it should not displace the input from the cache.
__device__ inline Packed load_streaming(const Packed* from) {
  const uint4 bits = __ldcs(reinterpret_cast<const uint4*>(from));
  return reinterpret_cast<const Packed&>(bits);
}

__device__ void run(const T* weight, const T* x, T* y, int inputs) {
  const int packs = inputs / PACK;
  const Packed* rows = reinterpret_cast<const Packed*>(weight) + size_t(blockIdx.x) * OUTPUTS * packs;
  float sums[OUTPUTS] = {};
#pragma unroll 2
  for (int pack = threadIdx.x; pack < packs; pack += THREADS) {
    Packed weights[OUTPUTS];
    for (int row = 0; row < OUTPUTS; row++) weights[row] = load_streaming(rows + row * packs + pack);
    const Packed input = reinterpret_cast<const Packed*>(x)[pack];
    for (int row = 0; row < OUTPUTS; row++) {
      for (int i = 0; i < PACK; i++) sums[row] += float(weights[row].at[i]) * float(input.at[i]);
    }
  }

  __shared__ float of_warp[THREADS / WARP][OUTPUTS];
  for (int row = 0; row < OUTPUTS; row++) of_warp[threadIdx.x / WARP][row] = warp_reduce(sums[row], Sum());
  __syncthreads();
  if (threadIdx.x < OUTPUTS) {
    float total = 0;
    for (int warp = 0; warp < THREADS / WARP; warp++) total += of_warp[warp][threadIdx.x];
    y[blockIdx.x * OUTPUTS + threadIdx.x] = T(total);
  }
}
