// The memory of our kernels' outputs.
//
// MLX reuses a buffer only once the device has run the work that used it, so whole steps of
// activations would be alive at once. All our work is on one stream, in order, so the next kernel
// can have a buffer as soon as its array is dropped.
#pragma once

#include <bit>
#include <map>

#include "cuda_layouts.h"
#include "mlx/ops.h"
#include "mlx/primitives.h"

namespace slab {

class Buffers {
 public:
  // Gives `output` memory on the device.
  void allocate(mx::array& output, mx::Stream stream) {
    if (output.nbytes() > LARGEST_BYTES) return allocate_from_mlx(output, stream), hold_new(output);
    const mx::array buffer = take(std::bit_ceil(std::max(output.nbytes(), SMALLEST_BYTES)), stream);
    output.set_data(buffer.buffer(), GiveBack{idle_, buffer});
  }

  // Keeps memory that is MLX's from being reused before the work queued so far has run.
  void hold(const mx::array& array) {
    const auto& data = array.data_shared_ptr();
    if (data && !data->d.target<GiveBack>()) held_.push_back(data);
  }

  // The same for an array that has just been made, which counts towards `holds_too_much`.
  void hold_new(const mx::array& array) {
    const size_t count = held_.size();
    hold(array);
    if (held_.size() > count) held_bytes_ += array.nbytes();
  }

  bool holds_too_much() const { return held_bytes_ > MOST_HELD_BYTES; }

  // An array that now holds all of that memory.
  mx::array hand_over() {
    held_bytes_ = 0;
    return mx::array(mx::allocator::Buffer(nullptr), {}, mx::uint8, [held = std::exchange(held_, {})](auto) {});
  }

  // Returns idle buffers to MLX, largest first, until no more than `bytes` are left.
  void trim(size_t bytes) {
    const std::lock_guard lock(idle_->mutex);
    for (auto it = idle_->by_size.rbegin(); it != idle_->by_size.rend(); ++it) {
      for (auto& buffers = it->second; idle_->bytes > bytes && !buffers.empty(); buffers.pop_back()) {
        idle_->bytes -= it->first;
        hold_new(buffers.back());
      }
    }
  }

 private:
  // MLX keeps the smallest arrays in the host's memory, where each read would cross the bus.
  static constexpr size_t SMALLEST_BYTES = 256, LARGEST_BYTES = 256 << 20;
  static constexpr size_t MOST_IDLE_BYTES = 1 << 30, MOST_HELD_BYTES = 64 << 20;

  // MLX's own thread may drop an array.
  struct Idle {
    std::mutex mutex;
    std::map<size_t, std::vector<mx::array>> by_size;
    size_t bytes = 0;
  };

  struct GiveBack {
    std::shared_ptr<Idle> idle;
    mx::array buffer;

    void operator()(mx::allocator::Buffer) const {
      const std::lock_guard lock(idle->mutex);
      idle->by_size[buffer.size()].push_back(buffer);
      idle->bytes += buffer.size();
    }
  };

  // The buffer that was used last is the likeliest to be in the device's cache.
  mx::array take(size_t bytes, mx::Stream stream) {
    {
      const std::lock_guard lock(idle_->mutex);
      if (auto& buffers = idle_->by_size[bytes]; !buffers.empty()) {
        const mx::array buffer = buffers.back();
        buffers.pop_back();
        idle_->bytes -= bytes;
        return buffer;
      }
    }
    trim(MOST_IDLE_BYTES);
    mx::array buffer({int(bytes)}, mx::uint8, nullptr, {});
    allocate_from_mlx(buffer, stream);
    return buffer;
  }

  // Joining no arrays allocates the result on the device and launches nothing.
  static void allocate_from_mlx(mx::array& output, mx::Stream stream) {
    const mx::array part({1}, mx::uint8, nullptr, {});
    std::vector<mx::array> outputs{output};
    mx::concatenate({part, part}, 0, stream).primitive_ptr()->eval_gpu({}, outputs);
  }

  std::shared_ptr<Idle> idle_ = std::make_shared<Idle>();
  std::vector<std::shared_ptr<mx::array::Data>> held_;
  size_t held_bytes_ = 0;
};

} // namespace slab
