// A row of blocks for each token.

__device__ void run(const T* x, const unsigned* sources, T* y, int width) {
  const size_t row = size_t(blockIdx.x) * width;
  const int column = blockIdx.y * THREADS + threadIdx.x;
  if (column < width) y[row + column] = x[row + sources[column]];
}
