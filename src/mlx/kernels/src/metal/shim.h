// Just enough of Metal for a C++ compiler to take our kernels' source as it is.
//
// Each lane is a coroutine that stops at every barrier and SIMD function until all 32 have arrived.
// Arrays check their bounds, and a bfloat16_t takes no float without a cast, as in Metal.

#include <stdint.h>

#include <coroutine>

using uint = unsigned;

template <class To, class From>
To as_type(From from) {
  return __builtin_bit_cast(To, from);
}

struct bfloat16_t {
  explicit bfloat16_t(float value) {
    const uint32_t wide = as_type<uint32_t>(value);
    bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const { return as_type<float>(uint32_t(bits) << 16); }
  uint16_t bits;
};

namespace metal {
inline float abs(float x) { return __builtin_fabsf(x); }
inline float max(float a, float b) { return __builtin_fmaxf(a, b); }
inline float min(float a, float b) { return __builtin_fminf(a, b); }
inline uint max(uint a, uint b) { return a > b ? a : b; }
namespace precise {
inline float exp(float x) { return __builtin_expf(x); }
inline float rsqrt(float x) { return 1 / __builtin_sqrtf(x); }
inline float tanh(float x) { return __builtin_tanhf(x); }
} // namespace precise
} // namespace metal

namespace shim {

inline const char* fault;

struct Array {
  void* data;
  int64_t size;
  const int* shape;
};

template <class T>
struct Checked {
  T& operator[](int64_t index) const {
    if (index < 0 || index >= array.size) {
      fault = "an index is out of bounds";
      index = 0;
    }
    return static_cast<T*>(array.data)[index];
  }
  Array array;
};

struct Position {
  uint x, y, z;
};

struct Lane {
  struct promise_type {
    Lane get_return_object() { return {std::coroutine_handle<promise_type>::from_promise(*this)}; }
    std::suspend_always initial_suspend() { return {}; }
    std::suspend_always final_suspend() noexcept { return {}; }
    void return_void() {}
    void unhandled_exception() {}
  };
  std::coroutine_handle<> handle;
};

// What the lanes bring to a meeting is gathered in `next`, and read from `last` when they go on.
struct Meeting {
  float sum;
  uint most;
  int line;
};
inline Meeting next, last;

template <class T>
struct Wait : std::suspend_always {
  T await_resume() { return *result; }
  T* result;
};

template <class T>
Wait<T> meet(int line, T* result) {
  if (next.line && next.line != line) fault = "lanes wait at different places";
  next.line = line;
  return {{}, result};
}

inline Wait<float> sum(int line, float value) {
  next.sum += value;
  return meet(line, &last.sum);
}

inline Wait<uint> most(int line, uint value) {
  next.most = metal::max(next.most, value);
  return meet(line, &last.most);
}

// Every other unit runs its lanes backwards, because a missing barrier shows in only one order.
inline const char* run(Lane (*kernel)(const Array*, Position), const Array* arrays, uint across, uint down) {
  fault = nullptr;
  for (uint unit = 0; unit < across * down && !fault; unit++) {
    Lane lanes[32];
    for (uint i = 0; i < 32; i++) lanes[i] = kernel(arrays, {unit % 2 ? 31 - i : i, unit % across, unit / across});
    for (int waiting = 32; waiting == 32;) {
      waiting = 0;
      for (Lane lane : lanes) {
        lane.handle.resume();
        waiting += !lane.handle.done();
      }
      if (waiting % 32) fault = "some lanes have left while others wait";
      last = next;
      next = {};
    }
    for (Lane lane : lanes) lane.handle.destroy();
  }
  return fault;
}

} // namespace shim

#define log1p __builtin_log1pf
#define threadgroup static
#define threadgroup_barrier(flags) co_await shim::sum(__LINE__, 0)
#define simd_sum(value) (co_await shim::sum(__LINE__, value))
#define simd_max(value) (co_await shim::most(__LINE__, value))
