// The matmul for the widths, formats and cards that gemm.cu cannot take. A warp makes ROWS outputs of
// a tile, for TOKENS tokens at a time, and its lanes share out the inputs.

__device__ void run(const void* plain, const void* units, const T* bias, const T* x, const unsigned* table, T* y,
                    int outputs, int inputs, int tokens, int fan, int is_biased, int is_sorted) {
  const Tokens tile(table, is_sorted, blockIdx.x, gridDim.x, tokens);
  const int lane = threadIdx.x % WARP, first_output = (blockIdx.y * (THREADS / WARP) + threadIdx.x / WARP) * ROWS;
  const Matrix matrix{plain, units, tile.matrix, outputs, inputs};
  for (int first = 0; first < tile.count && first_output < outputs; first += TOKENS) {
    const T* sources[TOKENS];
#pragma unroll
    for (int token = 0; token < TOKENS; token++) sources[token] = x + size_t(tile.row(first + token) / fan) * inputs;

    float sums[ROWS][TOKENS] = {};
    for (int input = lane; input < inputs; input += WARP) {
#pragma unroll
      for (int row = 0; row < ROWS; row++) {
        const float weight = matrix.at(min(first_output + row, outputs - 1), input);
#pragma unroll
        for (int token = 0; token < TOKENS; token++) sums[row][token] = fmaf(weight, sources[token][input], sums[row][token]);
      }
    }
#pragma unroll
    for (int i = 0; i < ROWS * TOKENS; i++) {
      const int output = first_output + i % ROWS, token = first + i / ROWS;
      const float sum = warp_reduce(sums[i % ROWS][i / ROWS], Sum());
      if (lane > 0 || output >= outputs || token >= tile.count) continue;
      y[size_t(tile.row(token)) * outputs + output] = T(is_biased ? sum + bias[size_t(tile.matrix) * outputs + output] : sum);
    }
  }
}
