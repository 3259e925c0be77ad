// One block for each token: rotates its queries and keys, and copies its values.

constexpr int WIDTH = HEADS * USED_DIM;

__device__ void run(const T* all, const float* rotations, T* rotated) {
  const size_t token = blockIdx.x;
  const T* qkv = all + token * 3 * WIDTH;
  const float *cos = rotations + token * 2 * FREQUENCIES, *sin = cos + FREQUENCIES;
#pragma unroll 4
  for (int at = threadIdx.x; at < 3 * WIDTH; at += THREADS) {
    const int i = at % USED_DIM;
    float value = float(qkv[at]);
    if (at < 2 * WIDTH && i < 2 * FREQUENCIES) {
      const float partner = float(qkv[at + (i < FREQUENCIES ? FREQUENCIES : -FREQUENCIES)]);
      value = value * cos[i % FREQUENCIES] + (i < FREQUENCIES ? -partner : partner) * sin[i % FREQUENCIES];
    }
    rotated[token * 3 * WIDTH + at] = T(value);
  }
}
