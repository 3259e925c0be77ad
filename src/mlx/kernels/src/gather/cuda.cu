// One block copies each row.

template <class Unit>
__device__ void copy(const void* from, void* to, int bytes) {
  for (int i = threadIdx.x; i < bytes / sizeof(Unit); i += THREADS) {
    static_cast<Unit*>(to)[i] = static_cast<const Unit*>(from)[i];
  }
}

__device__ void run(const unsigned char* table, const unsigned* ids, unsigned char* rows, int bytes) {
  const unsigned char* from = table + size_t(ids[blockIdx.x]) * bytes;
  unsigned char* to = rows + size_t(blockIdx.x) * bytes;
  if (bytes % sizeof(uint4) == 0) copy<uint4>(from, to, bytes);
  else copy<unsigned char>(from, to, bytes);
}
