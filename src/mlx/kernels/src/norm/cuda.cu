// One block for each token. The row stays in registers between the sum and the scaling.

constexpr int PACK = pack_size(WIDTH), PACKS = WIDTH / PACK;
constexpr int ROUNDS = (PACKS + THREADS - 1) / THREADS;
using Packed = Pack<T, PACK>;

// To add nothing, pass one array as `delta` and `nothing`: a second kernel takes seconds
// to compile.
__device__ void run(const T* x, const T* delta, const T* nothing, const float* weight, T* sum, T* normed) {
  for (int at = threadIdx.x * 32; blockIdx.x == 0 && at < (1 + CENTRES) * WIDTH; at += THREADS * 32) prefetch_line(weight + at);
  await_inputs();
  const size_t row = size_t(blockIdx.x) * PACKS;
  Packed values[ROUNDS];
  Pack<float, PACK> weights[ROUNDS];
  float total = 0, squares = 0;
#pragma unroll
  for (int round = 0; round < ROUNDS; round++) {
    const int pack = round * THREADS + threadIdx.x;
    if (pack >= PACKS) break;
    weights[round] = reinterpret_cast<const Pack<float, PACK>*>(weight)[pack];
    Packed value = reinterpret_cast<const Packed*>(x)[row + pack];
    if (delta != nothing) {
      const Packed added = reinterpret_cast<const Packed*>(delta)[row + pack];
      for (int i = 0; i < PACK; i++) value.at[i] = T(float(value.at[i]) + float(added.at[i]));
      reinterpret_cast<Packed*>(sum)[row + pack] = value;
    }
    for (int i = 0; i < PACK; i++) total += float(value.at[i]);
    values[round] = value;
  }

  const float mean = CENTRES ? block_reduce(total, Sum()) / WIDTH : 0;
#pragma unroll
  for (int round = 0; round < ROUNDS; round++) {
    if (round * THREADS + threadIdx.x >= PACKS) break;
    for (int i = 0; i < PACK; i++) {
      const float centred = float(values[round].at[i]) - mean;
      squares += centred * centred;
    }
  }

  const float scale = rsqrtf(block_reduce(squares, Sum()) / WIDTH + float(EPS));
#pragma unroll
  for (int round = 0; round < ROUNDS; round++) {
    const int pack = round * THREADS + threadIdx.x;
    if (pack >= PACKS) break;
    Packed value = values[round];
    Pack<float, PACK> bias = {};
    if (CENTRES) bias = reinterpret_cast<const Pack<float, PACK>*>(weight)[PACKS + pack];
    for (int i = 0; i < PACK; i++) {
      value.at[i] = T((float(value.at[i]) - mean) * scale * weights[round].at[i] + bias.at[i]);
    }
    reinterpret_cast<Packed*>(normed)[row + pack] = value;
  }
}
