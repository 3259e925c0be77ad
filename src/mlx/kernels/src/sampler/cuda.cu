// One block for each row. Nothing is sorted: a filter's floor is found one bit at a time, and each
// bit costs a pass over logits that are in the L2 cache.

struct Draw {
  float temperature;
  unsigned top_k;
  float top_p, min_p, uniform;
  unsigned alternatives;
};

constexpr int PACK = pack_size(VOCABULARY), PACKS = VOCABULARY / PACK;
using Packed = Pack<T, PACK>;
using Ranked = unsigned long long;

// An integer that sorts as the float does. Adding zero makes -0 into +0.
__device__ inline unsigned rank_of(float logit) {
  const unsigned bits = __float_as_uint(logit + 0.0f);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

struct Row {
  const Packed* packs;

  template <class Visit>
  __device__ void visit(int first, int end, int stride, Visit visit) const {
#pragma unroll 4
    for (int pack = first; pack < end; pack += stride) {
      const Packed loaded = packs[pack];
#pragma unroll
      for (int i = 0; i < PACK; i++) visit(unsigned(pack * PACK + i), float(loaded.at[i]));
    }
  }

  template <class Weigh>
  __device__ float sum(Weigh weigh) const {
    float total = 0;
    visit(threadIdx.x, PACKS, THREADS, [&](unsigned, float logit) { total += weigh(logit); });
    return block_reduce(total, Sum());
  }

  // The likeliest token after `bound`, as its rank and then its inverted id: ties go to the lower id.
  __device__ Ranked best_under(Ranked bound) const {
    Ranked best = 0;
    visit(threadIdx.x, PACKS, THREADS, [&](unsigned id, float logit) {
      const Ranked ranked = Ranked(rank_of(logit)) << 32 | ~id;
      if (ranked < bound && ranked > best) best = ranked;
    });
    return block_reduce(best, Max());
  }

  // The highest rank at or above which the tokens weigh `target` or more.
  template <class Weigh>
  __device__ unsigned floor_reaching(float target, Weigh weigh) const {
    unsigned floor = 0;
    for (int bit = 31; bit >= 32 - SIGNIFICANT_BITS; bit--) {
      const unsigned trial = floor | 1u << bit;
      if (sum([&](float logit) { return rank_of(logit) >= trial ? weigh(logit) : 0.0f; }) >= target) floor = trial;
    }
    return floor;
  }

  // The last token with any weight whose predecessors weigh at most `uniform` of the whole.
  template <class Weigh>
  __device__ unsigned pick(float uniform, Weigh weigh) const {
    constexpr int RUN = (PACKS + THREADS - 1) / THREADS;
    const int first = threadIdx.x * RUN, end = min(first + RUN, PACKS);
    float own = 0;
    visit(first, end, 1, [&](unsigned, float logit) { own += weigh(logit); });

    __shared__ float runs[THREADS], warps[WARP];
    const int warp = threadIdx.x / WARP;
    runs[threadIdx.x] = own;
    warps[warp] = warp_reduce(own, Sum());
    __syncthreads();
    float before = 0, total = 0;
    for (int other = 0; other < THREADS / WARP; other++) {
      if (other == warp) before = total;
      total += warps[other];
    }
    for (int other = warp * WARP; other < threadIdx.x; other++) before += runs[other];

    unsigned token = 0;
    visit(first, end, 1, [&](unsigned id, float logit) {
      const float weight = weigh(logit);
      if (weight > 0 && before <= uniform * total) token = id;
      before += weight;
    });
    return block_reduce(token, Max());
  }
};

// `table` is the width of a record, then the draws.
__device__ void run(const T* all_logits, const unsigned* table, unsigned* records) {
  const T* logits = all_logits + size_t(blockIdx.x) * VOCABULARY;
  const Row row = {reinterpret_cast<const Packed*>(logits)};
  const Draw draw = reinterpret_cast<const Draw*>(table + 1)[blockIdx.x];
  uint2* record = reinterpret_cast<uint2*>(records + blockIdx.x * table[0]);

  Ranked best = row.best_under(~Ranked(0));
  unsigned token = min(~unsigned(best), VOCABULARY - 1u);
  const float highest = float(logits[token]);
  const auto mass = [&](float logit) { return __expf(logit - highest); };
  const float log_total = logf(row.sum(mass));
  const auto report = [&](int place, unsigned id) {
    if (threadIdx.x == 0) record[place] = {id, __float_as_uint(float(logits[id]) - highest - log_total)};
  };
  if (isnan(log_total)) return report(0, 0);

  if (draw.temperature > 0) {
    unsigned floor = 0;
    if (draw.top_k < VOCABULARY) floor = row.floor_reaching(draw.top_k, [](float) { return 1.0f; });
    if (draw.top_p < 1) {
      const auto kept = [=](float logit) { return rank_of(logit) >= floor ? mass(logit) : 0.0f; };
      floor = max(floor, row.floor_reaching(draw.top_p * row.sum(kept), kept));
    }
    const float least = logf(draw.min_p), sharpness = 1 / draw.temperature;
    token = row.pick(draw.uniform, [&](float logit) {
      return rank_of(logit) >= floor && logit - highest >= least ? __expf((logit - highest) * sharpness) : 0.0f;
    });
  }
  report(0, token);

  for (int place = 1; place <= draw.alternatives; place++) {
    if (place > 1) best = row.best_under(best);
    report(place, ~unsigned(best));
  }
}
