// The grid has a row of blocks for each token. A token has one gate, or `width` of them.

__device__ void run(const T* x, const T* gates, T* y, int width, int gate_count) {
  const size_t token = blockIdx.x;
  const int first = blockIdx.y * OWN * THREADS + threadIdx.x;
  float products[OWN];
#pragma unroll
  for (int i = 0; i < OWN; i++) {
    const int at = min(first + i * THREADS, width - 1);
    products[i] = float(x[token * width + at]) * sigmoid(gates[token * gate_count + min(at, gate_count - 1)]);
  }
#pragma unroll
  for (int i = 0; i < OWN; i++) {
    if (first + i * THREADS < width) y[token * width + first + i * THREADS] = T(products[i]);
  }
}
