// Defaults for the settings that MLX takes only from the environment. They are made before `main`,
// while the process has one thread. A variable that the user has set stays as it is.
#pragma once

#include <cstdlib>

__attribute__((constructor)) static void set_mlx_defaults() {
  // An f32 checkpoint is multiplied in f32, on NVIDIA's tensor cores and on an M5 alike.
  setenv("MLX_ENABLE_TF32", "0", false);
#ifdef __linux__
  // The exception: our kernels go straight to the stream, and would overtake a graph.
  setenv("MLX_USE_CUDA_GRAPHS", "0", true);
  // cuDNN compiles attention again for every new length.
  setenv("MLX_CUDA_USE_CUDNN_SDPA", "0", false);
  // MLX keeps ten such batches in flight, and all of their activations with them.
  setenv("MLX_MAX_OPS_PER_BUFFER", "40", false);
#endif
}
