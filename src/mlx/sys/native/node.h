// What the two kinds of node share.
#pragma once

#include "bridge.h"
#include "mlx/c/error.h"
#include "mlx/c/private/array.h"
#include "mlx/c/private/enums.h"
#include "mlx/c/private/stream.h"
#include "mlx/primitives.h"

namespace mx = mlx::core;

// Fills `results` with the lazy outputs of the primitive that `make` returns. Non-zero on an error.
template <class Make>
int add_node(
    mlx_array* results,
    const mlx_array* inputs,
    size_t input_count,
    const slab_output* outputs,
    size_t output_count,
    Make make) {
  try {
    std::shared_ptr<mx::Primitive> node = make();
    std::vector<mx::array> arrays;
    arrays.reserve(input_count);
    for (size_t i = 0; i < input_count; i++) {
      arrays.push_back(mlx_array_get_(inputs[i]));
    }
    std::vector<mx::Shape> shapes;
    std::vector<mx::Dtype> dtypes;
    shapes.reserve(output_count);
    dtypes.reserve(output_count);
    for (size_t i = 0; i < output_count; i++) {
      shapes.emplace_back(outputs[i].shape, outputs[i].shape + outputs[i].rank);
      dtypes.push_back(mlx_dtype_to_cpp(outputs[i].dtype));
    }
    for (mx::array& made : mx::array::make_arrays(std::move(shapes), dtypes, node, arrays)) {
      *results++ = mlx_array_new_(std::move(made));
    }
    return 0;
  } catch (const std::exception& error) {
    mlx_error("%s", error.what());
    return 1;
  }
}
