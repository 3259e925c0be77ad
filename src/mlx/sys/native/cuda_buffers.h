// The memory of our kernels' outputs.
//
// MLX reuses a buffer only once the device has run the work that used it, so whole steps of
// activations would be alive at once. All our work is on one stream, in order, so the next kernel
// can have a buffer as soon as its array is dropped.
#pragma once

#include <bit>
#include <unordered_set>

#include "cuda_layouts.h"
#include "mlx/ops.h"
#include "mlx/primitives.h"

namespace slab {

class Buffers {
 public:
  ~Buffers() {
    const std::lock_guard lock(idle_.mutex);
    for (auto& buffers : idle_.by_size) buffers.clear();
  }

  // Gives `output` memory on the device.
  void allocate(mx::array& output, mx::Stream stream) {
    if (output.nbytes() > LARGEST_BYTES) return allocate_from_mlx(output, stream), hold_new(output);
    mx::array* buffer = take(std::bit_ceil(std::max(output.nbytes(), SMALLEST_BYTES)), stream).release();
    output.set_data(buffer->buffer(), GiveBack{&idle_, buffer});
  }

  // Keeps memory that is MLX's from being reused before the work queued so far has run. Returns
  // whether it was not held already.
  bool hold(const mx::array& array) {
    const Data& data = array.data_shared_ptr();
    has_new_work_ = true;
    return data && !held_.contains(data) && !data->d.target<GiveBack>() && held_.insert(data).second;
  }

  // The same for an array that has just been made, which counts towards `holds_too_much`.
  void hold_new(const mx::array& array) {
    if (hold(array)) held_bytes_ += array.nbytes();
  }

  bool holds_too_much() const { return held_bytes_ > MOST_HELD_BYTES; }

  // An array that now holds what nothing else does. Weights thus stay here from step to step, and
  // no other core touches their counts.
  mx::array hand_over() {
    const auto dropped = std::make_shared<std::vector<Data>>();
    for (auto it = held_.begin(); has_new_work_ && it != held_.end();) {
      if (it->use_count() == 1) dropped->push_back(*it), it = held_.erase(it);
      else ++it;
    }
    held_bytes_ = 0, has_new_work_ = false;
    return mx::array(mx::allocator::Buffer(nullptr), {}, mx::uint8, [dropped](auto) {});
  }

  // Lets go of everything that is held. The stream must be idle.
  void release() { held_.clear(), held_bytes_ = 0; }

  // Returns idle buffers to MLX, largest first, until no more than `bytes` are left.
  void trim(size_t bytes) {
    const std::lock_guard lock(idle_.mutex);
    for (size_t size = LARGEST_BYTES; size >= SMALLEST_BYTES; size /= 2) {
      for (auto& buffers = idle_.of(size); idle_.bytes > bytes && !buffers.empty(); buffers.pop_back()) {
        idle_.bytes -= size;
        hold_new(*buffers.back());
      }
    }
  }

 private:
  using Data = std::shared_ptr<mx::array::Data>;

  // MLX keeps the smallest arrays in the host's memory, where each read would cross the bus.
  static constexpr size_t SMALLEST_BYTES = 256, LARGEST_BYTES = 256 << 20;
  static constexpr size_t MOST_IDLE_BYTES = 1 << 30, MOST_HELD_BYTES = 64 << 20;

  // MLX's own thread may drop an array.
  struct Idle {
    std::mutex mutex;
    std::vector<std::unique_ptr<mx::array>> by_size[std::bit_width(LARGEST_BYTES)];
    size_t bytes = 0;

    std::vector<std::unique_ptr<mx::array>>& of(size_t size) { return by_size[std::countr_zero(size)]; }
  };

  // MLX copies a deleter several times. One of two plain pointers is copied without allocating.
  struct GiveBack {
    Idle* idle;
    mx::array* buffer;

    void operator()(mx::allocator::Buffer) const {
      const std::lock_guard lock(idle->mutex);
      idle->of(buffer->size()).emplace_back(buffer);
      idle->bytes += buffer->size();
    }
  };

  // The buffer that was used last is the likeliest to be in the device's cache.
  std::unique_ptr<mx::array> take(size_t bytes, mx::Stream stream) {
    {
      const std::lock_guard lock(idle_.mutex);
      if (auto& buffers = idle_.of(bytes); !buffers.empty()) {
        auto buffer = std::move(buffers.back());
        buffers.pop_back();
        idle_.bytes -= bytes;
        return buffer;
      }
    }
    trim(MOST_IDLE_BYTES);
    auto buffer = std::make_unique<mx::array>(mx::Shape{int(bytes)}, mx::uint8, nullptr, std::vector<mx::array>{});
    allocate_from_mlx(*buffer, stream);
    return buffer;
  }

  // Joining no arrays allocates the result on the device and launches nothing.
  static void allocate_from_mlx(mx::array& output, mx::Stream stream) {
    const mx::array part({1}, mx::uint8, nullptr, {});
    std::vector<mx::array> outputs{output};
    mx::concatenate({part, part}, 0, stream).primitive_ptr()->eval_gpu({}, outputs);
  }

  // It is emptied but never freed, because an array may outlive this thread.
  Idle& idle_ = *new Idle;
  std::unordered_set<Data> held_;
  size_t held_bytes_ = 0;
  bool has_new_work_ = false;
};

} // namespace slab
