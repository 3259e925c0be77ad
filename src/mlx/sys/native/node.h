// What all kinds of node share.
#pragma once

#include "bridge.h"
#include "mlx/c/error.h"
#include "mlx/c/private/array.h"
#include "mlx/c/private/enums.h"
#include "mlx/c/private/stream.h"
#include "mlx/primitives.h"

namespace mx = mlx::core;

// Runs `work`, and reports an exception as MLX's C API does. Non-zero on an error.
template <class Work>
int reporting_errors(Work work) {
  try {
    work();
    return 0;
  } catch (const std::exception& error) {
    mlx_error("%s", error.what());
    return 1;
  }
}
