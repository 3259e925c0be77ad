// The first two structs mirror `sampling.rs` in slabserve-core. Entry is what `table` in
// mod.rs writes.

struct LogitAdjustment {
  unsigned token;
  float bias, repeat, penalty;
};

struct SamplerParams {
  float top_n_sigma;
  unsigned top_k;
  float typical_p, top_p, min_p, xtc_threshold, temperature;
  unsigned mirostat;
  float mirostat_mu, uniform;
  unsigned top_logprobs, forced_token;
};

struct Entry {
  unsigned is_plain, adjustments_at, adjustments, mask_at;
  SamplerParams params;
};

__device__ void adjust(Row<T> raw, const Entry& entry, const unsigned* table, float* adjusted) {
  const unsigned* mask = table + entry.mask_at;
  const auto allows = [&](unsigned id) { return entry.mask_at == 0 || mask[id / 32] >> id % 32 & 1; };
  // Stored one by one, a thread's neighbouring logits would each take a transaction.
  constexpr int PACK = Row<T>::PACK;
  Pack<float, PACK> pack;
  raw.each([&](unsigned id, float logit) {
    pack.at[id % PACK] = allows(id) ? logit : -infinity();
    if (id % PACK == PACK - 1) reinterpret_cast<Pack<float, PACK>*>(adjusted)[id / PACK] = pack;
  });
  __syncthreads();
  for (unsigned index = threadIdx.x; index < entry.adjustments; index += THREADS) {
    const LogitAdjustment adjustment = reinterpret_cast<const LogitAdjustment*>(table + entry.adjustments_at)[index];
    const float biased = adjusted[adjustment.token] + adjustment.bias;
    adjusted[adjustment.token] = (biased > 0 ? biased / adjustment.repeat : biased * adjustment.repeat) - adjustment.penalty;
  }
  __syncthreads();
}

__device__ void filter(Band& band, const SamplerParams& params) {
  const auto weight = [&](float logit) { return band.weight(logit); };
  if (params.top_n_sigma > 0) {
    const float count = band.count();
    const float mean = band.sum([](float logit) { return logit; }) / count;
    const float variance = band.sum([=](float logit) { return (logit - mean) * (logit - mean); }) / count;
    band.floor = fmaxf(band.floor, band.ceiling - params.top_n_sigma * sqrtf(variance));
  }
  if (params.top_k < VOCABULARY) band.floor = band.kth_highest(params.top_k);
  if (params.typical_p < 1) {
    const float total = band.mass(), top = band.ceiling;
    const float expected = band.sum([&](float logit) { return weight(logit) * (logit - top); }) / total;
    const auto nearness = [=](float logit) { return -fabsf(logit - top - expected); };
    const float least = band.key_reaching(params.typical_p * total, 0, nearness, weight);
    const Extent kept = band.extent([=](float logit) { return nearness(logit) >= least; });
    band.floor = kept.least, band.ceiling = kept.most;
  }
  if (params.top_p < 1) {
    const float target = params.top_p * band.mass();
    band.floor = band.key_reaching(target, band.ceiling, [](float logit) { return logit; }, weight);
  }
  band.floor = fmaxf(band.floor, band.ceiling + logf(params.min_p));
  if (params.xtc_threshold <= 0.5f) {
    const float least = band.ceiling + logf(params.xtc_threshold * band.mass());
    band.ceiling = fminf(band.ceiling, band.extent([=](float logit) { return logit >= least; }).least);
  }
}

// The exponent of Zipf's law that best fits the likeliest tokens.
__device__ float zipf_exponent(const Band& band, float sharpness) {
  __shared__ float found[ZIPF_TOKENS], sorted[ZIPF_TOKENS];
  __shared__ unsigned above;
  const int count = fminf(band.count(), ZIPF_TOKENS), own = threadIdx.x;
  const float last = band.kth_highest(count);
  if (own == 0) above = 0;
  if (own < count) found[own] = last;
  __syncthreads();
  band.row.each([&](unsigned, float logit) {
    if (logit > last && band.holds(logit)) found[atomicAdd(&above, 1u)] = logit;
  });
  __syncthreads();
  if (own < count) {
    int place = 0;
    for (int other = 0; other < count; other++) {
      place += found[other] > found[own] || (found[other] == found[own] && other < own);
    }
    sorted[place] = found[own];
  }
  __syncthreads();
  const float step = own + 1 < count ? log1pf(1.0f / (own + 1)) : 0.0f;
  const float fall = own + 1 < count ? (sorted[own] - sorted[own + 1]) * sharpness : 0.0f;
  return block_reduce(step * fall, Sum()) / block_reduce(step * step, Sum());
}

__device__ void mirostat(Band& band, const SamplerParams& params, float sharpness) {
  if (params.mirostat == 1) {
    const float exponent = zipf_exponent(band, sharpness), excess = exponent - 1;
    const float k = powf(excess * exp2f(params.mirostat_mu) / (1 - powf(VOCABULARY, -excess)), 1 / exponent);
    band.floor = band.kth_highest(floorf(fmaxf(k, 1)));
  } else if (params.mirostat == 2) {
    const float total = band.mass(sharpness);
    const float depth = (logf(total) - params.mirostat_mu * logf(2)) * params.temperature;
    band.floor = fmaxf(band.floor, band.ceiling + fminf(depth, 0));
  }
}

// Samples `token` and returns its surprise. If no token is left, it returns NaN and leaves `token`
// as it is.
__device__ float sample_token(const float* adjusted, float* spare, const SamplerParams& params, unsigned& token) {
  Band band = {{adjusted}, spare, -3e38f, 3e38f};
  band.ceiling = band.extent([](float) { return true; }).most;
  if (band.ceiling < band.floor) return __int_as_float(0x7fc00000);
  filter(band, params);
  if (params.temperature == 0) {
    token = band.first_at_ceiling();
    return 0;
  }
  float sharpness = 1 / params.temperature, total;
  mirostat(band, params, sharpness);
  token = band.pick(params.uniform, sharpness, total);
  return (logf(total) - (adjusted[token] - band.ceiling) * sharpness) / logf(2);
}

__device__ void run(const T* all_logits, const float* summaries, const unsigned* table, unsigned* records, float* scratch) {
  const Row<T> raw = {all_logits + size_t(blockIdx.x) * VOCABULARY};
  const Entry entry = reinterpret_cast<const Entry*>(table + 1)[blockIdx.x];
  uint2* record = reinterpret_cast<uint2*>(records + blockIdx.x * table[0]);

  static_assert(WARP % PARTS == 0);
  const Summary part = reinterpret_cast<const Summary*>(summaries)[blockIdx.x * PARTS + threadIdx.x % PARTS];
  const float highest = warp_reduce<PARTS>(part.highest, Max());
  const float log_total = logf(warp_reduce<PARTS>(__fmul_rn(part.total, __expf(part.highest - highest)), Sum()));
  unsigned token = warp_reduce<PARTS>(part.highest == highest ? part.token : VOCABULARY - 1u, Min());
  Ranked best = Ranked(rank_of(highest)) << 32 | ~token;
  float surprise = 0;

  if (isnan(log_total)) {
    token = 0;
  } else if (entry.params.forced_token < VOCABULARY) {
    token = entry.params.forced_token;
  } else if (!entry.is_plain) {
    float* adjusted = scratch + size_t(blockIdx.x) * 2 * ROOM;
    adjust(raw, entry, table, adjusted);
    surprise = sample_token(adjusted, adjusted + ROOM, entry.params, token);
  }

  const auto report = [&](int place, unsigned id, float value) {
    if (threadIdx.x == 0) record[place] = {id, __float_as_uint(value)};
  };
  const auto logprob = [&](unsigned id) { return float(raw.logits[id]) - highest - log_total; };
  report(0, token, surprise);
  report(1, token, logprob(token));
  for (int place = 0; place < entry.params.top_logprobs && !isnan(log_total); place++) {
    if (place > 0) best = raw.best_under(best);
    report(2 + place, ~unsigned(best), logprob(~unsigned(best)));
  }
}
