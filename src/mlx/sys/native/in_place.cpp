// MLX scatters in place only if nothing else holds the array, and a step in flight always does. So
// its own scatter is shown a second array over the same buffer, which nothing else knows of.

#include "node.h"

namespace {

class InPlace : public mx::Primitive {
 public:
  explicit InPlace(std::shared_ptr<mx::Primitive> scatter)
      : Primitive(scatter->stream()), scatter_(std::move(scatter)) {}

  void eval_cpu(const std::vector<mx::array>& inputs, std::vector<mx::array>& outputs) override {
    scatter_->eval_cpu(with_alias(inputs), outputs);
    keep_owner(inputs[0], outputs[0]);
  }

  void eval_gpu(const std::vector<mx::array>& inputs, std::vector<mx::array>& outputs) override {
    scatter_->eval_gpu(with_alias(inputs), outputs);
    keep_owner(inputs[0], outputs[0]);
  }

  const char* name() const override { return "ScatterInPlace"; }

 private:
  static std::vector<mx::array> with_alias(std::vector<mx::array> inputs) {
    const mx::array& target = inputs[0];
    mx::array alias(target.shape(), target.dtype(), nullptr, {});
    alias.set_data(target.buffer(), target.data_size(), target.strides(), target.flags(), target.offset(),
                   [](mx::allocator::Buffer) {});
    inputs[0] = std::move(alias);
    return inputs;
  }

  // The alias does not own the buffer. MLX still copies a target whose buffer is pages too large,
  // and the copy is then the result.
  static void keep_owner(const mx::array& target, mx::array& result) {
    if (result.buffer().ptr() == target.buffer().ptr()) result.copy_shared_buffer(target);
  }

  std::shared_ptr<mx::Primitive> scatter_;
};

} // namespace

extern "C" int slab_in_place(mlx_array* result, mlx_array scatter) {
  return reporting_errors([&] {
    const mx::array& lazy = mlx_array_get_(scatter);
    if (!lazy.has_primitive()) throw std::invalid_argument("a scatter has already been evaluated");
    const auto primitive = std::make_shared<InPlace>(lazy.primitive_ptr());
    *result = mlx_array_new_(mx::array(lazy.shape(), lazy.dtype(), primitive, lazy.inputs()));
  });
}
