// Launches our kernels on MLX's stream as soon as they are asked for. Scheduling them as nodes of the
// graph would take the host longer than a small model's step takes the device.

#include <forward_list>
#include <span>

#include "cuda_buffers.h"
#include "mlx/transforms.h"
#include "node.h"

namespace {

using namespace slab;

// A stream belongs to one thread.
thread_local Buffers buffers;

// The primitive of an array whose work is already on the stream. To MLX the array is still lazy, so
// evaluating it waits for that work.
class Launched : public mx::Primitive {
 public:
  using Primitive::Primitive;

  static std::shared_ptr<mx::Primitive> on(mx::Stream stream) {
    static thread_local std::shared_ptr<mx::Primitive> last;
    if (!last || last->stream() != stream) last = std::make_shared<Launched>(stream);
    return last;
  }

  // MLX keeps a node's inputs until the stream has reached it.
  void eval_gpu(const std::vector<mx::array>& inputs, std::vector<mx::array>&) override {
    const_cast<std::vector<mx::array>&>(inputs).push_back(buffers.hand_over());
  }

  void eval_cpu(const std::vector<mx::array>&, std::vector<mx::array>&) override {
    throw std::invalid_argument("a CUDA kernel was put on a CPU stream");
  }

  const char* name() const override { return "Launched"; }
};

// Puts the operations of MLX's own that `array` needs on the stream.
void launch_graph(mx::array& array, mx::Stream stream) {
  if (array.status() != mx::array::Status::unscheduled) {
    if (array.event().valid() && array.event().stream() != stream) array.wait();
    return;
  }
  mx::Primitive& primitive = array.primitive();
  if (primitive.stream() != stream) return array.eval();
  if (typeid(primitive) == typeid(Launched)) return;

  for (mx::array& input : array.inputs()) launch_graph(input, stream);
  std::vector<mx::array> outputs = array.outputs();
  primitive.eval_gpu(array.inputs(), outputs);
  for (const mx::array& input : array.inputs()) buffers.hold(input);
  array.detach();
  for (const mx::array& output : outputs) {
    output.primitive_ptr() = Launched::on(stream);
    buffers.hold_new(output);
  }
}

// Makes MLX close a batch of work, which frees what is held once it has run. With ten batches in
// flight, this waits for one.
void close_batch(mx::Stream stream) {
  encoder_of(stream).operations = std::numeric_limits<int>::max() / 2;
  mx::async_eval({mx::array({}, mx::uint8, Launched::on(stream), {})});
}

// Describes a matrix as rows of 128-byte chunks, which a bulk copy swizzles as cuda/panels.cuh expects.
void describe(TensorMap& map, const mx::array& matrix, void* address, slab_box box) {
  using Encode = int(TensorMap*, int, uint32_t, void*, const uint64_t*, const uint64_t*, const uint32_t*,
                     const uint32_t*, int, int, int, int);
  static auto* encode = loaded<Encode>("cuTensorMapEncodeTiled");
  constexpr int BYTES = 0, NO_INTERLEAVE = 0, SWIZZLE_128 = 3, L2_FETCHES_256 = 3, FILL_WITH_ZEROS = 0;
  constexpr uint32_t CHUNK = 128;
  const uint64_t rows = matrix.shape(0), row_bytes = matrix.nbytes() / rows;
  const uint64_t sizes[] = {CHUNK, rows, row_bytes / CHUNK}, strides[] = {row_bytes, CHUNK};
  const uint32_t taken[] = {CHUNK, box.rows, box.chunks}, steps[] = {1, 1, 1};
  if (const int status = encode(&map, BYTES, 3, address, sizes, strides, taken, steps, NO_INTERLEAVE, SWIZZLE_128,
                                L2_FETCHES_256, FILL_WITH_ZEROS)) {
    throw std::runtime_error("a matrix has no tensor map: CUDA error " + std::to_string(status));
  }
}

void launch_kernel(slab_launch launch, std::span<mx::array*> arrays, mx::Stream stream) {
  static auto* start = loaded<int(const Config*, void*, void**, void**)>("cuLaunchKernelEx");
  void *addresses[SLAB_MAX_ARRAYS], *arguments[1 + SLAB_MAX_ARRAYS + SLAB_MAX_SIZES], **argument = arguments;
  TensorMap maps[2];
  if (launch.takes_maps) *argument++ = maps;
  for (size_t i = 0; i < arrays.size(); i++) {
    addresses[i] = address_of(*arrays[i]);
    *argument++ = &addresses[i];
    if (i < 2 && launch.boxes[i].rows > 0) describe(maps[i], *arrays[i], addresses[i], launch.boxes[i]);
  }
  for (int& size : launch.sizes) *argument++ = &size;

  Overlap overlap;
  const Config config{{launch.blocks[0], launch.blocks[1], 1}, {launch.threads, 1, 1},
                      launch.shared_bytes, encoder_of(stream).stream, &overlap, launch.overlaps};
  if (const int status = start(&config, launch.function, arguments, nullptr)) {
    throw std::runtime_error("a kernel did not start: CUDA error " + std::to_string(status));
  }
}

} // namespace

extern "C" int slab_cuda_node(
    mlx_array* results,
    const slab_launch* launch,
    const mlx_array* inputs,
    size_t input_count,
    const slab_output* outputs,
    size_t output_count,
    mlx_stream handle) {
  return reporting_errors([&] {
    const mx::Stream stream = mlx_stream_get_(handle);
    if (buffers.holds_too_much()) close_batch(stream);
    mx::array* arrays[SLAB_MAX_ARRAYS];
    std::forward_list<mx::array> made;
    for (size_t i = 0; i < input_count; i++) {
      launch_graph(*(arrays[i] = &mlx_array_get_(inputs[i])), stream);
      if (arrays[i]->flags().row_contiguous) continue;
      launch_graph(*(arrays[i] = &made.emplace_front(mx::contiguous(*arrays[i], false, stream))), stream);
    }
    for (size_t i = 0; i < output_count; i++) {
      const auto [sizes, rank, dtype] = outputs[i];
      made.push_front(mx::array(mx::Shape(sizes, sizes + rank), mlx_dtype_to_cpp(dtype), Launched::on(stream), {}));
      buffers.allocate(*(arrays[input_count + i] = &made.front()), stream);
    }
    launch_kernel(*launch, {arrays, input_count + output_count}, stream);
    for (size_t i = 0; i < input_count; i++) buffers.hold(*arrays[i]);
    for (size_t i = 0; i < output_count; i++) results[i] = mlx_array_new_(std::move(*arrays[input_count + i]));
  });
}

extern "C" int slab_cuda_stream(void** result, mlx_stream handle) {
  return reporting_errors([&] { *result = encoder_of(mlx_stream_get_(handle)).stream; });
}

extern "C" void* slab_cuda_address(mlx_array array) {
  return address_of(mlx_array_get_(array));
}

extern "C" void slab_cuda_free_buffers(void) {
  buffers.trim(0);
}

extern "C" int slab_cuda_synchronize(mlx_stream handle) {
  return reporting_errors([&] {
    const mx::Stream stream = mlx_stream_get_(handle);
    mx::synchronize(stream);
    if (stream.device != mx::Device::gpu) return;
    buffers.release();
    // The worker sleeps only while it has seen no batch at all, and spins otherwise. All are done
    // now, so it can count from zero again.
    Worker& worker = *encoder_of(stream).worker;
    const std::lock_guard lock(worker.mutex);
    worker.committed_batch = worker.signaled_batch = 0;
  });
}
