// This file comes before every kernel, after its constants. T is the type of the activations.

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffff;

// Attention scores are kept in base 2. The floor is finite, so that differences of maxima
// are never NaN.
constexpr float LOG2_E = 1.44269504089f, LOWEST_SCORE = -1e30f;

// From sm_90 on, a kernel starts while the one ahead of it still runs. It must wait here before it
// writes anything, or reads what a recent kernel wrote; and it must never read that with __ldg or
// through __restrict__, since such a load may be moved ahead of the wait.
//
// No kernel starts before an upload has ended. So a step's tables, and the state that earlier steps
// left, may be read at once.
__device__ inline void await_kernel_ahead() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start now, and not only when this one ends.
__device__ inline void start_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

__device__ inline void await_inputs() { await_kernel_ahead(), start_dependents(); }

// Brings a line into the device's cache.
__device__ inline void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

__device__ inline float infinity() { return __int_as_float(0x7f800000); }

// Elements that one instruction loads.
template <class Element, int COUNT>
struct alignas(sizeof(Element) * COUNT > 16 ? 16 : sizeof(Element) * COUNT) Pack {
  Element at[COUNT];
};

// The driver's description of a matrix for bulk copies. A launch can describe its first two inputs.
struct alignas(64) TensorMap {
  unsigned long long opaque[16];
};

struct TensorMaps {
  TensorMap of_input[2];
};

// How many of a row's elements fit a 16-byte load, if all rows stay aligned.
constexpr int pack_size(int width) { return width % (16 / sizeof(T)) == 0 ? 16 / sizeof(T) : 1; }

struct Sum {
  template <class V> __device__ V operator()(V a, V b) const { return a + b; }
};

struct Max {
  template <class V> __device__ V operator()(V a, V b) const { return a > b ? a : b; }
};

// Reduces over each run of LANES lanes. All of them get the result.
template <int LANES = WARP, class V, class Combine>
__device__ V warp_reduce(V value, Combine combine) {
#pragma unroll
  for (int distance = LANES / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
  }
  return value;
}

// Reduces over the block in a fixed order. All threads get the result. Zero must be
// neutral for `combine`.
template <class V, class Combine>
__device__ V block_reduce(V value, Combine combine) {
  __shared__ V of_warp[WARP];
  const int lane = threadIdx.x % WARP;
  value = warp_reduce(value, combine);
  __syncthreads();
  if (lane == 0) of_warp[threadIdx.x / WARP] = value;
  __syncthreads();
  return warp_reduce(lane < THREADS / WARP ? of_warp[lane] : V(0), combine);
}

__device__ inline float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

__device__ inline float silu(float x) { return x * sigmoid(x); }

// A run of tokens, and the state slots that it starts from and ends in. It mirrors
// RecurrentRow in batch.rs.
struct alignas(16) RecurrentRow {
  unsigned first_token, tokens, from, to, replayed, drafted, unused[2];

  __device__ bool has_state() const { return from != 0xffffffff; }
};
