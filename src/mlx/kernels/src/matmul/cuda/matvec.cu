// The matmul for a single token, which is as fast as the weights can be read. One block makes
// OUTPUTS outputs, so that each thread has several wide loads in flight.

constexpr int PACK = 16 / sizeof(T), DEPTH = 2;
using Packed = Pack<T, PACK>;

__device__ void run(const T* weight, const T* x, T* y, int inputs) {
  const int packs = inputs / PACK;
  const uint4* rows = reinterpret_cast<const uint4*>(weight) + size_t(blockIdx.x) * OUTPUTS * packs;
  uint4 weights[DEPTH][OUTPUTS];
  const auto load = [&](int first) {
#pragma unroll
    for (int i = 0; i < DEPTH * OUTPUTS; i++) {
      const int pack = first + i / OUTPUTS * THREADS;
      // Each weight is used once, so it should not displace the input from the cache.
      weights[i / OUTPUTS][i % OUTPUTS] = pack < packs ? __ldcs(rows + i % OUTPUTS * packs + pack) : uint4{};
    }
  };
  load(threadIdx.x);
  await_inputs();

  float sums[OUTPUTS] = {};
  for (int first = threadIdx.x; first < packs; load(first += DEPTH * THREADS)) {
#pragma unroll
    for (int step = 0; step < DEPTH; step++) {
      const Packed input = reinterpret_cast<const Packed*>(x)[min(first + step * THREADS, packs - 1)];
      for (int row = 0; row < OUTPUTS; row++) {
        const Packed own = reinterpret_cast<const Packed&>(weights[step][row]);
        for (int i = 0; i < PACK; i++) sums[row] += float(own.at[i]) * float(input.at[i]);
      }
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
