// The grid has a row of blocks for each span. A thread takes one column through the span's tokens, in order.

__device__ void run(const T* x, const unsigned* spans, T* pooled, int width) {
  const int column = blockIdx.y * THREADS + threadIdx.x;
  if (column >= width) return;
  const unsigned first = spans[2 * blockIdx.x], end = spans[2 * blockIdx.x + 1];
  float result = float(x[size_t(first) * width + column]);
#pragma unroll 8
  for (unsigned token = first + 1; token < end; token++) {
    const float value = float(x[size_t(token) * width + column]);
    result = IS_MEAN ? result + value : fmaxf(result, value);
  }
  pooled[size_t(blockIdx.x) * width + column] = T(IS_MEAN ? result / float(end - first) : result);
}
