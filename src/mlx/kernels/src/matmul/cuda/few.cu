// The matmul for up to eight tokens, which is as fast as the weights can be read. A block makes 16
// outputs. Its warps split the input dimension, and each has DEPTH steps in flight.

__device__ void run(const void* codes, const void* factors, const T* bias, const T* x, const unsigned* table,
                    T* y, int inputs, int outputs, int tokens, int fan) {
  if (GROUPED) await_inputs();
  const Tile tile(table, tokens, 8);
  if (GROUPED && tile.count == 0) return;
  const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, pieces = inputs / PIECE;
  const int upper = blockIdx.y * 16 + lane / 4;
  const size_t first_row = size_t(tile.matrix) * outputs;
  const WeightRow rows[] = {{codes, factors, first_row + min(upper, outputs - 1), inputs},
                            {codes, factors, first_row + min(upper + 8, outputs - 1), inputs}};
  const uint4* octets = reinterpret_cast<const uint4*>(x + size_t(tile.row(lane / 4) / fan) * inputs);

  Piece weights[DEPTH][2];
  const auto load = [&](int first) {
#pragma unroll
    for (int i = 0; i < 2 * DEPTH; i++) {
      const int piece = first + i / 2 * 4 + lane % 4;
      weights[i / 2][i % 2] = rows[i % 2].load(piece, piece < pieces);
    }
  };
  load(warp * 4 * DEPTH);
  if (!GROUPED) await_inputs();

  float sums[2][4] = {};
  for (int first = warp * 4 * DEPTH; first < pieces; load(first += WARPS * 4 * DEPTH)) {
#pragma unroll
    for (int step = 0; step < DEPTH; step++) {
      // Past the end the weights are zeros, so any of the token's own values will do.
      const uint4* own = octets + min(first + step * 4 + lane % 4, pieces - 1) * OCTETS;
#pragma unroll
      for (int octet = 0; octet < OCTETS; octet++) {
        const uint4 input = own[octet];
        multiply_add(sums[0], Operand(weights[step][0], weights[step][1], octet, 0).pairs, input.x, input.y);
        multiply_add(sums[1], Operand(weights[step][0], weights[step][1], octet, 1).pairs, input.z, input.w);
      }
    }
  }

  __shared__ float of_warp[WARPS][8][16];
#pragma unroll
  for (int i = 0; i < 4; i++) of_warp[warp][lane % 4 * 2 + i % 2][lane / 4 + i / 2 * 8] = sums[0][i] + sums[1][i];
  __syncthreads();
  for (int i = threadIdx.x; i < tile.count * 16; i += THREADS) {
    const int output = blockIdx.y * 16 + i % 16;
    if (output >= outputs) return;
    float total = BIASED ? float(bias[first_row + output]) : 0;
#pragma unroll
    for (int other = 0; other < WARPS; other++) total += of_warp[other][i / 16][i % 16];
    y[size_t(tile.row(i / 16)) * outputs + output] = T(total);
  }
}
