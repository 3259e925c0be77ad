// TEAM threads for each group of each token: a warp if the groups are small, else the block.

constexpr int ROUNDS = (GROUP + TEAM - 1) / TEAM;

__device__ void run(const T* projected, const T* x, const float* weight, T* y, int columns) {
  const int first = (blockIdx.y * (THREADS / TEAM) + threadIdx.x / TEAM) * GROUP;
  if (first >= WIDTH) return;
  float weights[ROUNDS];
#pragma unroll
  for (int round = 0; round < ROUNDS; round++) weights[round] = weight[first + min(round * TEAM + int(threadIdx.x) % TEAM, GROUP - 1)];
  await_inputs();
  const size_t token = blockIdx.x;
  float values[ROUNDS], gates[ROUNDS], squares = 0;
#pragma unroll
  for (int round = 0; round < ROUNDS; round++) {
    const int i = round * TEAM + threadIdx.x % TEAM;
    if (i >= GROUP) break;
    gates[round] = silu(float(projected[token * columns + FIRST_GATE_COLUMN + first + i]));
    values[round] = float(x[token * WIDTH + first + i]) * (GATES_FIRST ? gates[round] : 1);
    squares += values[round] * values[round];
  }
  squares = TEAM == WARP ? warp_reduce(squares, Sum()) : block_reduce(squares, Sum());
  const float scale = rsqrtf(squares / GROUP + float(EPS));
#pragma unroll
  for (int round = 0; round < ROUNDS; round++) {
    const int i = round * TEAM + threadIdx.x % TEAM;
    if (i >= GROUP) break;
    y[token * WIDTH + first + i] = T(values[round] * scale * weights[round] * (GATES_FIRST ? 1 : gates[round]));
  }
}
