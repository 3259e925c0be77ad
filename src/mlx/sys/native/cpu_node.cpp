#include "bridge.h"
#include "mlx/scheduler.h"
#include "node.h"

namespace {

// MLX allocates outputs up to a hundred operations ahead of the stream. Waiting for the stream
// after this many bytes keeps a long prefill's activations small and in the processor's cache.
constexpr size_t RUN_AHEAD_BYTES = 8 << 20;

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

    std::vector<slab_buffer> buffers;
    buffers.reserve(inputs.size() + outputs.size());
    for (const mx::array& input : inputs) {
      if (!input.flags().row_contiguous) {
        throw std::invalid_argument("a CPU kernel was given a strided array");
      }
      buffers.push_back({const_cast<char*>(input.data<char>()), input.nbytes()});
    }
    std::vector<std::shared_ptr<mx::array::Data>> written;
    for (mx::array& output : outputs) {
      mx::allocator::Buffer buffer = mx::allocator::malloc(output.nbytes());
      if (!buffer.ptr()) {
        throw std::runtime_error("could not allocate " + std::to_string(output.nbytes()) + " bytes");
      }
      output.set_data(buffer);
      buffers.push_back({output.data<char>(), output.nbytes()});
      written.push_back(output.data_shared_ptr());
      ahead += output.nbytes();
    }

    // MLX keeps the inputs alive until the task has run; `written` does so for the outputs.
    mx::scheduler::enqueue(
        stream(),
        [run = run_, state = state_, buffers = std::move(buffers), written = std::move(written)] {
          if (!run(state.get(), buffers.data(), buffers.size())) {
            throw std::runtime_error("a CPU kernel panicked");
          }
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
  return add_node(results, inputs, input_count, outputs, output_count, [&] {
    std::shared_ptr<void> state(function.state, function.drop);
    return std::make_shared<CpuNode>(mlx_stream_get_(stream), function.run, std::move(state));
  });
}
