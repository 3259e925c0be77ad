// The input of generate-bindings. It spells the half types alike on every processor.

#include <stdint.h>

#define MLX_HALF_H
#define HAS_FLOAT16
#define HAS_BFLOAT16
typedef uint16_t float16_t;
typedef uint16_t bfloat16_t;

#include "mlx/c/mlx.h"
#include "mlx/c/transforms_impl.h"

#include "bridge.h"
