// Copies between an array and a pinned buffer, whose header gives the count and the direction.

__device__ void run(const unsigned* address, const unsigned* outgoing, unsigned* incoming) {
  volatile unsigned* header = *reinterpret_cast<unsigned* const*>(address);
  volatile unsigned* words = header + HEADER_WORDS;
  const unsigned index = blockIdx.x * THREADS + threadIdx.x;
  // Each read crosses the bus, so all are issued at once. The buffer covers the whole grid.
  const unsigned count = header[0], to_host = header[1], word = words[index];
  if (index >= count) return;
  if (to_host) {
    words[index] = outgoing[index];
  } else {
    incoming[index] = word;
  }
}
