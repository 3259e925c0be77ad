#include "bridge.h"
#include "mlx/scheduler.h"
#include "node.h"

namespace {

// MLX allocates outputs up to a hundred operations ahead of the stream. Waiting for the stream
// after this many bytes keeps a long prefill's activations small and in the processor's cache.
constexpr size_t RUN_AHEAD_BYTES = 8 << 20;

// Allocates the outputs, and lists them after the inputs.
std::vector<slab_buffer> buffers_of(
    const std::vector<mx::array>& inputs,
    std::vector<mx::array>& outputs) {
  std::vector<slab_buffer> buffers;
  buffers.reserve(inputs.size() + outputs.size());
  for (const mx::array& input : inputs) {
    if (!input.flags().row_contiguous) {
      throw std::invalid_argument("a CPU kernel was given a strided array");
    }
    buffers.push_back({const_cast<char*>(input.data<char>()), input.nbytes()});
  }
  for (mx::array& output : outputs) {
    mx::allocator::Buffer buffer = mx::allocator::malloc(output.nbytes());
    if (!buffer.ptr()) {
      throw std::runtime_error("could not allocate " + std::to_string(output.nbytes()) + " bytes");
    }
    output.set_data(buffer);
    buffers.push_back({output.data<char>(), output.nbytes()});
  }
  return buffers;
}

void call(decltype(slab_function::run) run, void* state, const std::vector<slab_buffer>& buffers) {
  if (!run(state, buffers.data(), buffers.size())) {
    throw std::runtime_error("a CPU kernel panicked");
  }
}

// Scheduling a node costs about 7 us, and a step has hundreds. So one whose inputs are ready runs
// at once, on this thread. Otherwise this returns false.
bool run_if_ready(
    mlx_array* results,
    slab_function function,
    const mlx_array* inputs,
    size_t input_count,
    const slab_output* outputs,
    size_t output_count) {
  std::vector<mx::array> ready, made;
  ready.reserve(input_count);
  for (size_t i = 0; i < input_count; i++) {
    if (!ready.emplace_back(mlx_array_get_(inputs[i])).is_available()) {
      return false;
    }
  }
  for (size_t i = 0; i < output_count; i++) {
    mx::Shape shape(outputs[i].shape, outputs[i].shape + outputs[i].rank);
    made.emplace_back(shape, mlx_dtype_to_cpp(outputs[i].dtype), nullptr, std::vector<mx::array>{});
  }
  call(function.run, function.state, buffers_of(ready, made));
  for (mx::array& output : made) {
    output.set_status(mx::array::Status::available);
    *results++ = mlx_array_new_(std::move(output));
  }
  return true;
}

class CpuNode : public mx::Primitive {
 public:
  CpuNode(mx::Stream stream, decltype(slab_function::run) run, std::shared_ptr<void> state)
      : Primitive(stream), run_(run), state_(std::move(state)) {}

  void eval_cpu(const std::vector<mx::array>& inputs, std::vector<mx::array>& outputs) override {
    static thread_local size_t ahead = 0;
    if (ahead > RUN_AHEAD_BYTES) {
      mx::synchronize(stream());
      ahead = 0;
    }

    std::vector<slab_buffer> buffers = buffers_of(inputs, outputs);
    std::vector<std::shared_ptr<mx::array::Data>> written;
    for (mx::array& output : outputs) {
      written.push_back(output.data_shared_ptr());
      ahead += output.nbytes();
    }

    // MLX keeps the inputs alive until the task has run; `written` does so for the outputs.
    mx::scheduler::enqueue(
        stream(),
        [run = run_, state = state_, buffers = std::move(buffers), written = std::move(written)] {
          call(run, state.get(), buffers);
        });
  }

  void eval_gpu(const std::vector<mx::array>&, std::vector<mx::array>&) override {
    throw std::invalid_argument("a CPU kernel was put on a GPU stream");
  }

  const char* name() const override { return "CpuNode"; }

 private:
  decltype(slab_function::run) run_;
  std::shared_ptr<void> state_;
};

} // namespace

extern "C" int slab_cpu_node(
    mlx_array* results,
    slab_function function,
    const mlx_array* inputs,
    size_t input_count,
    const slab_output* outputs,
    size_t output_count,
    mlx_stream stream) {
  std::shared_ptr<void> state(function.state, function.drop);
  return reporting_errors([&] {
    if (run_if_ready(results, function, inputs, input_count, outputs, output_count)) return;
    std::vector<mx::array> arrays;
    for (size_t i = 0; i < input_count; i++) arrays.push_back(mlx_array_get_(inputs[i]));
    std::vector<mx::Shape> shapes;
    std::vector<mx::Dtype> dtypes;
    for (size_t i = 0; i < output_count; i++) {
      shapes.emplace_back(outputs[i].shape, outputs[i].shape + outputs[i].rank);
      dtypes.push_back(mlx_dtype_to_cpp(outputs[i].dtype));
    }
    const auto node = std::make_shared<CpuNode>(mlx_stream_get_(stream), function.run, std::move(state));
    for (mx::array& made : mx::array::make_arrays(std::move(shapes), dtypes, node, arrays)) {
      *results++ = mlx_array_new_(std::move(made));
    }
  });
}
