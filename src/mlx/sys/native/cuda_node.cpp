// The CUDA library exports neither its stream nor its allocator, and this file is also linked against
// the other libraries. So it mirrors the few layouts that it needs, from MLX's version 0.32.2 and cuda.h.

#include <dlfcn.h>

#include "bridge.h"
#include "mlx/ops.h"
#include "node.h"

namespace {

// MLX closes a batch of work after some operations, and holds all of a batch's arrays until it has
// run. A launch of ours counts as one operation for each so many bytes that it makes.
constexpr size_t BYTES_AN_OPERATION = 8 << 20;

// MLX keeps arrays as small as this in the host's memory, where each read would cross the bus.
constexpr int SCALAR_BYTES = 8;

// The start of mlx::core::cu::CommandEncoder.
struct Encoder {
  void *device, *stream, *graph;
  std::shared_ptr<void> worker;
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

template <class Function>
Function* loaded(const char* name) {
  void* symbol = dlsym(RTLD_DEFAULT, name);
  if (!symbol) throw std::runtime_error(std::string("the CUDA build of MLX should have loaded ") + name);
  return reinterpret_cast<Function*>(symbol);
}

// As mlx::core::gpu_ptr. The array's own accessors would move it to the host.
void* address_of(const mx::array& array) {
  return *static_cast<char* const*>(array.buffer().ptr()) + array.offset();
}

// Joining no arrays allocates the result on the device and launches nothing.
void allocate(mx::array& output, mx::Stream stream) {
  if (output.nbytes() <= SCALAR_BYTES) {
    mx::array larger({2 * SCALAR_BYTES}, mx::uint8, nullptr, {});
    allocate(larger, stream);
    const mx::array::Flags flags{.contiguous = true, .row_contiguous = true, .col_contiguous = false};
    return output.copy_shared_buffer(larger, output.strides(), flags, output.size());
  }
  static thread_local std::shared_ptr<mx::Primitive> join;
  if (!join || join->stream() != stream) {
    join = mx::concatenate({output, output}, 0, stream).primitive_ptr();
  }
  std::vector<mx::array> outputs{output};
  join->eval_gpu({}, outputs);
}

mx::array contiguous_copy(const mx::array& input, mx::Stream stream) {
  std::vector<mx::array> copy{mx::contiguous(input, false, stream)};
  copy[0].primitive().eval_gpu({input}, copy);
  return copy[0];
}

class CudaNode : public mx::Primitive {
 public:
  CudaNode(mx::Stream stream, const slab_launch& launch) : Primitive(stream), launch_(launch) {}

  void eval_gpu(const std::vector<mx::array>& inputs, std::vector<mx::array>& outputs) override {
    static auto* encoder_of = loaded<Encoder&(mx::Stream)>("_ZN3mlx4core2cu19get_command_encoderENS0_6StreamE");
    static auto* launch = loaded<int(const Config*, void*, void**, void**)>("cuLaunchKernelEx");
    static thread_local size_t uncounted_bytes = 0;

    void *addresses[SLAB_MAX_ARRAYS], *arguments[SLAB_MAX_ARRAYS + SLAB_MAX_SIZES];
    size_t count = 0;
    for (size_t given = inputs.size(); count < given; count++) {
      const bool is_strided = !inputs[count].flags().row_contiguous;
      // As one more input, the copy is kept until the kernel has run.
      if (is_strided) const_cast<std::vector<mx::array>&>(inputs).push_back(contiguous_copy(inputs[count], stream()));
      addresses[count] = address_of(is_strided ? inputs.back() : inputs[count]);
    }
    for (mx::array& output : outputs) {
      allocate(output, stream());
      addresses[count++] = address_of(output);
      uncounted_bytes += output.nbytes();
    }
    for (size_t i = 0; i < count; i++) arguments[i] = &addresses[i];
    for (int& size : launch_.sizes) arguments[count++] = &size;

    Encoder& encoder = encoder_of(stream());
    encoder.operations += uncounted_bytes / BYTES_AN_OPERATION;
    uncounted_bytes %= BYTES_AN_OPERATION;
    Overlap overlap;
    const Config config{{launch_.blocks[0], launch_.blocks[1], 1}, {launch_.threads, 1, 1},
                        launch_.shared_bytes, encoder.stream, &overlap, launch_.overlaps};
    if (const int status = launch(&config, launch_.function, arguments, nullptr)) {
      throw std::runtime_error("a kernel did not start: CUDA error " + std::to_string(status));
    }
  }

  void eval_cpu(const std::vector<mx::array>&, std::vector<mx::array>&) override {
    throw std::invalid_argument("a CUDA kernel was put on a CPU stream");
  }

  const char* name() const override { return "CudaNode"; }

 private:
  slab_launch launch_;
};

} // namespace

extern "C" int slab_cuda_node(
    mlx_array* results,
    const slab_launch* launch,
    const mlx_array* inputs,
    size_t input_count,
    const slab_output* outputs,
    size_t output_count,
    mlx_stream stream) {
  return add_node(results, inputs, input_count, outputs, output_count, [&] {
    return std::make_shared<CudaNode>(mlx_stream_get_(stream), *launch);
  });
}
