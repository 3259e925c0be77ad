// A row of blocks for each token.

constexpr int PACK = pack_size(WIDTH), PACKS = WIDTH / PACK;
using Packed = Pack<T, PACK>;

__device__ void run(const T* gate_and_up, T* gated) {
  const Packed* both = reinterpret_cast<const Packed*>(gate_and_up) + size_t(blockIdx.x) * 2 * PACKS;
  for (int pack = blockIdx.y * THREADS + threadIdx.x; pack < PACKS; pack += gridDim.y * THREADS) {
    const Packed gate = both[pack], up = both[PACKS + pack];
    Packed result;
    for (int i = 0; i < PACK; i++) result.at[i] = T(silu(float(gate.at[i])) * float(up.at[i]));
    reinterpret_cast<Packed*>(gated)[size_t(blockIdx.x) * PACKS + pack] = result;
  }
}
