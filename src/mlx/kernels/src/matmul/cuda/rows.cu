// Dequantises the rows that `ids` names, a block for each.

__device__ void run(const void* plain, const void* units, const unsigned* ids, T* rows, int outputs, int inputs, int width) {
  const Matrix matrix{plain, units, 0, outputs, inputs};
  for (int input = threadIdx.x; input < width; input += THREADS) rows[size_t(blockIdx.x) * width + input] = T(matrix.at(ids[blockIdx.x], input));
}
