// One block for each token and one thread for each expert, which counts those that beat it.

constexpr int GROUP = EXPERTS / GROUPS;

// Maps NaN to minus infinity, so that every rank is taken exactly once.
__device__ inline float ordered(float x) { return x == x ? x : -infinity(); }

__device__ inline int rank_of(int own, const float* values, int count) {
  int rank = 0;
  for (int i = 0; i < count; i++) rank += values[i] > values[own] || (values[i] == values[own] && i < own);
  return rank;
}

__device__ void run(const T* logits, const float* correction, const float* scales, unsigned* ids, float* shares) {
  __shared__ float ratings[THREADS], of_group[GROUPS], best;
  const bool exists = threadIdx.x < EXPERTS;
  const int id = exists ? threadIdx.x : 0;
  const float scale = scales[id], bias = correction[id];
  await_inputs();
  const float logit = float(logits[size_t(blockIdx.x) * EXPERTS + id]);
  float score = 1 / (1 + expf(-logit));
  ratings[threadIdx.x] = ordered(SIGMOID ? score + bias : logit);
  __syncthreads();

  if (CHOSEN_GROUPS < GROUPS) {
    if (threadIdx.x < GROUPS) {
      float first = -infinity(), second = -infinity();
      for (int i = id * GROUP; i < (id + 1) * GROUP; i++) {
        second = fmaxf(second, fminf(first, ratings[i]));
        first = fmaxf(first, ratings[i]);
      }
      of_group[id] = ordered(SIGMOID && GROUP > 1 ? first + second : first);
    }
    __syncthreads();
    if (rank_of(id / GROUP, of_group, GROUPS) >= CHOSEN_GROUPS) ratings[threadIdx.x] = -infinity();
    __syncthreads();
  }

  const int rank = exists ? rank_of(id, ratings, EXPERTS) : EXPERTS;
  if (rank == 0) best = logit;
  __syncthreads();
  if (!SIGMOID) score = expf(logit - best);
  const float sum = block_reduce(rank < (RENORMALISES ? CHOSEN : EXPERTS) ? score : 0.f, Sum());
  if (rank < CHOSEN) {
    const size_t place = size_t(blockIdx.x) * CHOSEN + rank;
    ids[place] = id;
    shares[place] = (RENORMALISES || !SIGMOID ? score / (sum + (RENORMALISES ? float(EPS) : 0)) : score) * scale;
  }
}
