// One thread block handles one row of logits. Nothing is sorted: each search is a pass over logits
// that are in the L2 cache.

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

// A part of a row: its highest logit, the first token that has it, and the weight of all beside that.
struct Summary {
  float highest, total;
  unsigned token;
};

template <class Element>
struct Row {
  static constexpr int WIDEST = 16 / sizeof(Element), PACK = VOCABULARY % WIDEST == 0 ? WIDEST : 1;
  static constexpr int PACKS = VOCABULARY / PACK;

  const Element* logits;

  template <class Visit>
  __device__ void visit(int first, int end, int stride, Visit visit) const {
    // A pass waits for memory, not arithmetic, so several loads go out before any is used.
    constexpr int BATCH = 4;
    for (; first < end; first += BATCH * stride) {
      Pack<Element, PACK> loaded[BATCH];
#pragma unroll
      for (int b = 0; b < BATCH; b++) {
        loaded[b] = reinterpret_cast<const Pack<Element, PACK>*>(logits)[min(first + b * stride, end - 1)];
      }
#pragma unroll
      for (int b = 0; b < BATCH; b++) {
        const int pack = first + b * stride;
        if (pack >= end) break;
#pragma unroll
        for (int i = 0; i < PACK; i++) visit(unsigned(pack * PACK + i), float(loaded[b].at[i]));
      }
    }
  }

  template <class Visit>
  __device__ void each(Visit each) const { visit(threadIdx.x, PACKS, THREADS, each); }

  // The likeliest token after `bound`, as its rank and then its inverted id: ties go to
  // the lower id.
  __device__ Ranked best_under(Ranked bound) const {
    Ranked best = 0;
    each([&](unsigned id, float logit) {
      const Ranked ranked = Ranked(rank_of(logit)) << 32 | ~id;
      if (ranked < bound && ranked > best) best = ranked;
    });
    return block_reduce(best, Max());
  }
};

// One thread's own list of logits, interleaved with those of the others. As no thread touches
// another's, the order of a sum over them never depends on timing.
struct Shortlist {
  static constexpr int BATCH = 8;

  float* column;
  int count = 0;

  __device__ void push(float logit) { column[count++ * THREADS] = logit; }

  template <class Keep>
  __device__ void retain(Keep keep) {
    const int end = count;
    count = 0;
    for (int first = 0; first < end; first += BATCH) {
      // Loads that follow a store would each wait for it.
      float batch[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; i++) batch[i] = column[min(first + i, end - 1) * THREADS];
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        if (first + i < end && keep(batch[i])) push(batch[i]);
      }
    }
  }
};

struct Extent {
  float least, most;
};

// The logits from `floor` to `ceiling`. Some token has the ceiling.
struct Band {
  Row<float> row;
  // Room for the shortlists.
  float* spare;
  float floor, ceiling;

  __device__ bool holds(float logit) const { return logit >= floor && logit <= ceiling; }

  __device__ float weight(float logit, float sharpness = 1) const { return __expf((logit - ceiling) * sharpness); }

  template <class Term>
  __device__ float sum(Term term) const {
    float total = 0;
    row.each([&](unsigned, float logit) { total += holds(logit) ? term(logit) : 0.0f; });
    return block_reduce(total, Sum());
  }

  // The lowest and highest of the logits that pass the test.
  template <class Test>
  __device__ Extent extent(Test test) const {
    float least = infinity(), most = -infinity();
    row.each([&](unsigned, float logit) {
      if (holds(logit) && test(logit)) least = fminf(least, logit), most = fmaxf(most, logit);
    });
    return {block_reduce(least, Min()), block_reduce(most, Max())};
  }

  // Functions that several filters call are not inlined, which halves the time to compile.
  __device__ __noinline__ float count() const { return sum([](float) { return 1.0f; }); }

  __device__ __noinline__ float mass(float sharpness = 1) const {
    return sum([&](float logit) { return weight(logit, sharpness); });
  }

  // The highest key, of at most `most`, at or above which the tokens weigh `target`; or else the
  // lowest. Each halving moves a bound onto a real key, so ties cost no passes, and drops the
  // tokens outside the bounds, so later passes are short.
  template <class Key, class Weigh>
  __device__ float key_reaching(float target, float most, Key key, Weigh weigh) const {
    Shortlist open = {spare + threadIdx.x};
    float least = infinity(), above_most = 0;
    row.each([&](unsigned, float logit) {
      if (holds(logit)) open.push(logit), least = fminf(least, key(logit));
    });
    least = block_reduce(least, Min());
    while (least < most) {
      const float half = least + (most - least) / 2, middle = half > least ? half : most;
      float above = 0, next_above = infinity(), next_below = -infinity();
      open.retain([&](float logit) {
        const float own = key(logit);
        if (own < least || own > most) return false;
        if (own < middle) {
          next_below = fmaxf(next_below, own);
        } else {
          above += weigh(logit), next_above = fminf(next_above, own);
        }
        return true;
      });
      above = above_most + block_reduce(above, Sum());
      if (above > 0 && above >= target) {
        least = block_reduce(next_above, Min());
      } else {
        most = block_reduce(next_below, Max()), above_most = above;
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

  // The last token with any weight whose predecessors weigh at most `uniform` of the `total`. Each
  // warp weighs one stretch of the row, and then all threads share the stretch that has the token.
  __device__ unsigned pick(float uniform, float sharpness, float& total) const {
    constexpr int PACKS = Row<float>::PACKS, STRETCH = (PACKS + WARP - 1) / WARP;
    constexpr int RUN = (STRETCH + THREADS - 1) / THREADS;
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const auto weigh = [&](float logit) { return holds(logit) ? weight(logit, sharpness) : 0.0f; };
    const auto end_of = [](int stretch) { return min((stretch + 1) * STRETCH, PACKS); };
    __shared__ float stretches[WARP], warps[WARP], runs[THREADS];

    float own = 0;
    row.visit(warp * STRETCH + lane, end_of(warp), WARP, [&](unsigned, float logit) { own += weigh(logit); });
    stretches[warp] = warp_reduce(own, Sum());
    __syncthreads();
    total = 0;
    for (float stretch : stretches) total += stretch;
    int chosen = 0;
    float before = 0, passed = 0;
    for (int stretch = 0; stretch < WARP; passed += stretches[stretch++]) {
      if (stretches[stretch] > 0 && passed <= uniform * total) chosen = stretch, before = passed;
    }

    const int first = chosen * STRETCH + threadIdx.x * RUN, end = min(first + RUN, end_of(chosen));
    own = 0;
    row.visit(first, end, 1, [&](unsigned, float logit) { own += weigh(logit); });
    runs[threadIdx.x] = own;
    warps[warp] = warp_reduce(own, Sum());
    __syncthreads();
    for (int other = 0; other < warp; other++) before += warps[other];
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
