// Puts a function of ours into the MLX graph, as an operation on a CPU stream.
#pragma once

#include "mlx/c/array.h"
#include "mlx/c/stream.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
  void* data;
  size_t bytes;
} slab_buffer;

typedef struct {
  const int* shape;
  size_t rank;
  mlx_dtype dtype;
} slab_output;

// `run` is called at most once, on the stream's thread, with the inputs and then the outputs, and
// returns false if it failed. `drop` is called exactly once, on any thread.
typedef struct {
  void* state;
  bool (*run)(void* state, const slab_buffer* buffers, size_t count);
  void (*drop)(void* state);
} slab_function;

// Fills `results` with `output_count` new arrays. Returns non-zero on an error.
int slab_cpu_node(
    mlx_array* results,
    slab_function function,
    const mlx_array* inputs,
    size_t input_count,
    const slab_output* outputs,
    size_t output_count,
    mlx_stream stream);

#ifdef __cplusplus
}
#endif
