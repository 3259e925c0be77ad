// One row of logits and one block of threads. Nothing is sorted: every question is a pass over
// logits that are in the L2 cache.

static_assert(THREADS == WARP * WARP, "with every lane in use, reductions need no neutral value");

using Ranked = unsigned long long;

struct Min {
  template <class V> __device__ V operator()(V a, V b) const { return a < b ? a : b; }
};

// An integer that sorts as the float does. Adding zero makes -0 into +0.
__device__ inline unsigned rank_of(float logit) {
  const unsigned bits = __float_as_uint(logit + 0.0f);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

template <class Element>
struct Row {
  static constexpr int WIDEST = 16 / sizeof(Element), PACK = VOCABULARY % WIDEST == 0 ? WIDEST : 1;
  static constexpr int PACKS = VOCABULARY / PACK;

  const Element* logits;

  template <class Visit>
  __device__ void visit(int first, int end, int stride, Visit visit) const {
#pragma unroll 2
    for (int pack = first; pack < end; pack += stride) {
      const auto loaded = reinterpret_cast<const Pack<Element, PACK>*>(logits)[pack];
#pragma unroll
      for (int i = 0; i < PACK; i++) visit(unsigned(pack * PACK + i), float(loaded.at[i]));
    }
  }

  template <class Visit>
  __device__ void each(Visit each) const { visit(threadIdx.x, PACKS, THREADS, each); }

  // The likeliest token after `bound`, as its rank and then its inverted id: ties go to the lower id.
  __device__ Ranked best_under(Ranked bound) const {
    Ranked best = 0;
    each([&](unsigned id, float logit) {
      const Ranked ranked = Ranked(rank_of(logit)) << 32 | ~id;
      if (ranked < bound && ranked > best) best = ranked;
    });
    return block_reduce(best, Max());
  }
};

struct Extent {
  float least, most;
};

// The logits from `floor` to `ceiling`. Some token has the ceiling.
struct Band {
  Row<float> row;
  float floor, ceiling;

  __device__ bool holds(float logit) const { return logit >= floor && logit <= ceiling; }

  __device__ float weight(float logit, float sharpness = 1) const { return __expf((logit - ceiling) * sharpness); }

  template <class Term>
  __device__ float sum(Term term) const {
    float total = 0;
    row.each([&](unsigned, float logit) { total += holds(logit) ? term(logit) : 0.0f; });
    return block_reduce(total, Sum());
  }

  // Of the logits that pass the test.
  template <class Test>
  __device__ Extent extent(Test test) const {
    float least = infinity(), most = -infinity();
    row.each([&](unsigned, float logit) {
      if (holds(logit) && test(logit)) least = fminf(least, logit), most = fmaxf(most, logit);
    });
    return {block_reduce(least, Min()), block_reduce(most, Max())};
  }

  // What several filters ask is kept out of line, which halves the time to compile.
  __device__ __noinline__ Extent whole() const { return extent([](float) { return true; }); }

  __device__ __noinline__ float count() const { return sum([](float) { return 1.0f; }); }

  __device__ __noinline__ float mass(float sharpness = 1) const {
    return sum([&](float logit) { return weight(logit, sharpness); });
  }

  // The highest key, of at most `most`, at or above which the tokens weigh `target`; or else the
  // lowest. Each halving moves a bound onto a real key, so ties cost no passes.
  template <class Key, class Weigh>
  __device__ float key_reaching(float target, float most, Key key, Weigh weigh) const {
    const Extent all = whole();
    float least = fminf(key(all.least), key(all.most));
    while (least < most) {
      const float half = least + (most - least) / 2, middle = half > least ? half : most;
      float above = 0, next_above = infinity(), next_below = -infinity();
      row.each([&](unsigned, float logit) {
        const float own = key(logit);
        const bool is_above = holds(logit) && own >= middle, is_below = holds(logit) && own < middle;
        above += is_above ? weigh(logit) : 0.0f;
        next_above = is_above ? fminf(next_above, own) : next_above;
        next_below = is_below ? fmaxf(next_below, own) : next_below;
      });
      above = block_reduce(above, Sum());
      if (above > 0 && above >= target) {
        least = block_reduce(next_above, Min());
      } else {
        most = block_reduce(next_below, Max());
      }
    }
    return least;
  }

  __device__ __noinline__ float kth_highest(float k) const {
    return key_reaching(k, ceiling, [](float logit) { return logit; }, [](float) { return 1.0f; });
  }

  __device__ unsigned first_at_ceiling() const {
    unsigned first = VOCABULARY - 1;
    row.each([&](unsigned id, float logit) { first = logit == ceiling ? min(first, id) : first; });
    return block_reduce(first, Min());
  }

  // The last token with any weight whose predecessors weigh at most `uniform` of the `total`.
  __device__ unsigned pick(float uniform, float sharpness, float& total) const {
    constexpr int PACKS = Row<float>::PACKS, RUN = (PACKS + THREADS - 1) / THREADS;
    const int first = threadIdx.x * RUN, end = min(first + RUN, PACKS);
    const auto weigh = [&](float logit) { return holds(logit) ? weight(logit, sharpness) : 0.0f; };
    float own = 0;
    row.visit(first, end, 1, [&](unsigned, float logit) { own += weigh(logit); });

    __shared__ float runs[THREADS], warps[WARP];
    const int warp = threadIdx.x / WARP;
    runs[threadIdx.x] = own;
    warps[warp] = warp_reduce(own, Sum());
    __syncthreads();
    float before = total = 0;
    for (int other = 0; other < THREADS / WARP; other++) {
      if (other == warp) before = total;
      total += warps[other];
    }
    for (int other = warp * WARP; other < threadIdx.x; other++) before += runs[other];

    unsigned token = 0;
    row.visit(first, end, 1, [&](unsigned id, float logit) {
      const float weight = weigh(logit);
      if (weight > 0 && before <= uniform * total) token = id;
      before += weight;
    });
    return block_reduce(token, Max());
  }
};
