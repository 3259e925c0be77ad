// One block for each token.

__device__ void run(const unsigned* rope_positions, const float* frequencies, const unsigned* axes, float* rotations, int count) {
  float* own = rotations + size_t(blockIdx.x) * 2 * count;
  for (int i = threadIdx.x; i < count; i += THREADS) {
    float sine, cosine;
    sincosf(rope_positions[3 * blockIdx.x + axes[i]] * frequencies[i], &sine, &cosine);
    own[i] = cosine * float(GAIN);
    own[count + i] = sine * float(GAIN);
  }
}
