// Functions that mlx-rs calls but that exist only on Apple or Arm platforms.

#include <chrono>

#include "mlx/c/error.h"
#include "mlx/c/private/array.h"

#ifndef __APPLE__
extern "C" uint64_t mach_approximate_time() {
  return std::chrono::steady_clock::now().time_since_epoch().count();
}
#endif

#ifndef HAS_FLOAT16
namespace {

template <class Read>
int reporting_errors(Read read) {
  try {
    read();
    return 0;
  } catch (const std::exception& error) {
    mlx_error("%s", error.what());
    return 1;
  }
}

template <class Half>
const Half* data_of(mlx_array array) {
  const Half* data = nullptr;
  reporting_errors([&] { data = mlx_array_get_(array).data<Half>(); });
  return data;
}

template <class Half>
int item_of(Half* item, mlx_array array) {
  return reporting_errors([&] { *item = mlx_array_get_(array).item<Half>(); });
}

} // namespace

using mlx::core::bfloat16_t;
using mlx::core::float16_t;

extern "C" {
const float16_t* mlx_array_data_float16(mlx_array array) { return data_of<float16_t>(array); }
const bfloat16_t* mlx_array_data_bfloat16(mlx_array array) { return data_of<bfloat16_t>(array); }
int mlx_array_item_float16(float16_t* item, mlx_array array) { return item_of(item, array); }
int mlx_array_item_bfloat16(bfloat16_t* item, mlx_array array) { return item_of(item, array); }
}
#endif
