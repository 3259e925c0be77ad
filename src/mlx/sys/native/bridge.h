// Makes a function or a CUDA kernel of ours an operation on MLX's arrays.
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

// Makes a version of a lazy scatter that writes into its target's own buffer, whoever else holds it.
int slab_in_place(mlx_array* result, mlx_array scatter);

#define SLAB_MAX_ARRAYS 16
#define SLAB_MAX_SIZES 16

// How much of a matrix one bulk copy takes: some rows, and some chunks of 128 bytes.
typedef struct {
  unsigned rows, chunks;
} slab_box;

// `function` is a CUfunction. It takes the inputs, the outputs, and as many of `sizes` as it wants.
typedef struct {
  void* function;
  unsigned blocks[2], threads, shared_bytes;
  int sizes[SLAB_MAX_SIZES];
  // It may start before the kernel ahead of it has ended, and waits for that one itself.
  bool overlaps;
  // Its first argument is two tensor maps, one for each of the first inputs whose box has rows.
  bool takes_maps;
  slab_box boxes[2];
} slab_launch;

// As slab_cpu_node, for at most SLAB_MAX_ARRAYS inputs and outputs together. It launches at once.
int slab_cuda_node(
    mlx_array* results,
    const slab_launch* launch,
    const mlx_array* inputs,
    size_t input_count,
    const slab_output* outputs,
    size_t output_count,
    mlx_stream stream);

// Gives the CUstream on which MLX and our kernels run. Returns non-zero on an error.
int slab_cuda_stream(void** result, mlx_stream stream);

// The address on the card of an evaluated array.
void* slab_cuda_address(mlx_array array);

// Lets go of the buffers that are kept for outputs. MLX has them back after slab_cuda_synchronize.
void slab_cuda_free_buffers(void);

// As mlx_synchronize, for the CUDA library. It also puts that library's busy thread to sleep.
int slab_cuda_synchronize(mlx_stream stream);

#ifdef __cplusplus
}
#endif
