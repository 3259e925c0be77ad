// Sorts the pairs of a token and an expert by expert, in one block. The table has an entry for each
// of `tiles` tiles (an expert, its first index in the order, and a count that may be zero), then
// the order. Within an expert the order varies from run to run, but no result depends on it.

__device__ void run(const unsigned* ids, unsigned* table, int pairs, int tiles, int tile_size) {
  __shared__ unsigned counts[EXPERTS], next_place[EXPERTS], first_tile[EXPERTS + 1];
  for (int id = threadIdx.x; id < EXPERTS; id += THREADS) counts[id] = 0;
  __syncthreads();
  for (int pair = threadIdx.x; pair < pairs; pair += THREADS) atomicAdd(&counts[ids[pair]], 1);
  __syncthreads();

  if (threadIdx.x < WARP) {
    // One integer holds both running sums: tiles in the high half, and pairs in the low half.
    unsigned long long before = 0;
    for (int id = threadIdx.x; id - threadIdx.x < EXPERTS; id += WARP) {
      const unsigned count = id < EXPERTS ? counts[id] : 0;
      const unsigned long long own = static_cast<unsigned long long>((count + tile_size - 1) / tile_size) << 32 | count;
      unsigned long long sum = own;
      for (int distance = 1; distance < WARP; distance *= 2) {
        const unsigned long long earlier = __shfl_up_sync(ALL_LANES, sum, distance);
        if (threadIdx.x >= distance) sum += earlier;
      }
      if (id < EXPERTS) next_place[id] = before + sum - own, first_tile[id] = (before + sum - own) >> 32;
      before += __shfl_sync(ALL_LANES, sum, WARP - 1);
    }
    first_tile[EXPERTS] = before >> 32;
  }
  __syncthreads();

  uint4* entries = reinterpret_cast<uint4*>(table);
  for (unsigned id = threadIdx.x; id < EXPERTS; id += THREADS) {
    for (unsigned done = 0, tile = first_tile[id]; done < counts[id]; done += tile_size) {
      entries[tile++] = {id, next_place[id] + done, min(counts[id] - done, unsigned(tile_size)), 0};
    }
  }
  for (int tile = first_tile[EXPERTS] + threadIdx.x; tile < tiles; tile += THREADS) entries[tile] = {};
  __syncthreads();
  for (int pair = threadIdx.x; pair < pairs; pair += THREADS) table[4 * tiles + atomicAdd(&next_place[ids[pair]], 1)] = pair;
}
