// Barriers in shared memory, through which warps that load hand stages to warps that multiply, and
// the copies that arrive at them. The bulk copies are Hopper's.

struct Barrier {
  unsigned long long state;

  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
  }

  __device__ void arrive() {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(shared_address(this)) : "memory");
  }

  // Arrives once this thread's copy_async calls are done.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Arrives once bulk copies have brought this many bytes.
  __device__ void arrive_after(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }

  __device__ bool has_passed(int parity) const {
    int passed;
    asm volatile("{ .reg .pred done; mbarrier.test_wait.parity.shared.b64 done, [%1], %2; selp.b32 %0, 1, 0, done; }"
                 : "=r"(passed) : "r"(shared_address(this)), "r"(parity) : "memory");
    return passed;
  }

  __device__ void wait(int parity) {
#if __CUDA_ARCH__ >= 900
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again; }"
                 ::"r"(shared_address(this)), "r"(parity) : "memory");
#else
    asm volatile("{ .reg .pred done; again: mbarrier.test_wait.parity.shared.b64 done, [%0], %1; @!done nanosleep.u32 32; @!done bra again; }"
                 ::"r"(shared_address(this)), "r"(parity) : "memory");
#endif
  }
};

// How long the device's cache keeps what a bulk copy reads.
enum class Eviction : unsigned long long { Normal = 0x1000'0000'0000'0000, First = 0x12f0'0000'0000'0000 };

__device__ inline void copy_bulk(void* to, const void* from, int bytes, Barrier& done, Eviction eviction) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
               ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&done)), "l"(static_cast<unsigned long long>(eviction)) : "memory");
}

// Copies a box of a matrix as panels, one for each chunk. What lies outside the matrix is zero.
__device__ inline void copy_box(void* to, const TensorMap& map, int row, int chunk, Barrier& done, Eviction eviction) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, {0, %2, %3}], [%4], %5;"
               ::"r"(shared_address(to)), "l"(&map), "r"(row), "r"(chunk), "r"(shared_address(&done)), "l"(static_cast<unsigned long long>(eviction)) : "memory");
}
