// The CUDA library exports neither its stream nor its allocator, and the bridge is also linked against
// the other libraries. So this mirrors the few layouts that it needs, from MLX's version 0.32.2 and cuda.h.
#pragma once

#include <dlfcn.h>

#include <condition_variable>
#include <mutex>

#include "mlx/array.h"
#include "mlx/stream.h"

namespace slab {

namespace mx = mlx::core;

// The start of mlx::core::cu::Worker, the thread that frees a batch of work's arrays once it has run.
struct Worker {
  std::weak_ptr<void> self;
  std::mutex mutex;
  std::condition_variable condition;
  uint64_t committed_batch, signaled_batch;
};

// The start of mlx::core::cu::CommandEncoder.
struct Encoder {
  void *device, *stream, *graph;
  std::shared_ptr<Worker> worker;
  int operations;
};

// CUlaunchAttribute, as CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION.
struct alignas(8) Overlap {
  int id = 6, padding = 0, value[16] = {1};
};

// CUlaunchConfig.
struct Config {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  Overlap* attributes;
  unsigned attribute_count;
};

// CUtensorMap.
struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

template <class Function>
Function* loaded(const char* name) {
  void* symbol = dlsym(RTLD_DEFAULT, name);
  if (!symbol) throw std::runtime_error(std::string("the CUDA build of MLX should have loaded ") + name);
  return reinterpret_cast<Function*>(symbol);
}

inline Encoder& encoder_of(mx::Stream stream) {
  static auto* get = loaded<Encoder&(mx::Stream)>("_ZN3mlx4core2cu19get_command_encoderENS0_6StreamE");
  return get(stream);
}

// As mlx::core::gpu_ptr. The array's own accessors would move it to the host.
inline void* address_of(const mx::array& array) {
  return *static_cast<char* const*>(array.buffer().ptr()) + array.offset();
}

} // namespace slab
