// Copies between an array and a pinned buffer, whose address comes in two parts.

__device__ inline volatile unsigned& word_of(int high, int low, int index) {
  return reinterpret_cast<volatile unsigned*>(size_t(high) << LOW_BITS | low)[index];
}

__device__ void run(unsigned* incoming, int high, int low, int count) {
  const int index = blockIdx.x * THREADS + threadIdx.x;
  const unsigned word = index < count ? word_of(high, low, index) : 0;
  await_kernel_ahead();
  if (index < count) incoming[index] = word;
  // The next kernel may read the words without waiting.
  __threadfence();
}

__device__ void run(const unsigned* outgoing, unsigned* fence, int high, int low, int count) {
  const int index = blockIdx.x * THREADS + threadIdx.x;
  await_inputs();
  if (index < count) word_of(high, low, index) = outgoing[index];
}
