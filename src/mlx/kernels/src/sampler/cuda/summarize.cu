// One block sums up one part of a row, since a lone block would take long over all of it.

__device__ void run(const T* all_logits, float* summaries) {
  constexpr int PACKS = Row<T>::PACKS, PART_PACKS = (PACKS + PARTS - 1) / PARTS;
  const Row<T> row = {all_logits + size_t(blockIdx.x) * VOCABULARY};
  const int first = blockIdx.y * PART_PACKS;
  const auto each = [&](auto visit) { row.visit(first + threadIdx.x, min(first + PART_PACKS, PACKS), THREADS, visit); };

  Summary own = {-infinity(), 0, VOCABULARY - 1};
  each([&](unsigned, float logit) { own.highest = fmaxf(own.highest, logit); });
  own.highest = block_reduce(own.highest, Max());
  each([&](unsigned id, float logit) {
    own.total += logit == -infinity() ? 0 : __expf(logit - own.highest);
    if (logit == own.highest) own.token = min(own.token, id);
  });
  own.token = block_reduce(own.token, Min()), own.total = block_reduce(own.total, Sum());
  if (threadIdx.x == 0) reinterpret_cast<Summary*>(summaries)[blockIdx.x * PARTS + blockIdx.y] = own;
}
