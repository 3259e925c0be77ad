// Puts a row's columns in the order in which its expert's weights were sorted (GPTQ's act-order).
// One block makes each pair of a token and an expert, from one of `fan` times fewer rows.

__device__ void run(const T* x, const unsigned* ids, const unsigned* orders, T* y, int width, int fan) {
  const unsigned* order = orders + size_t(ids[blockIdx.x]) * width;
  for (int column = threadIdx.x; column < width; column += THREADS) {
    y[size_t(blockIdx.x) * width + column] = x[size_t(blockIdx.x / fan) * width + order[column]];
  }
}
