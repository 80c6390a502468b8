// Products, softmax and rounding at the precision of the inputs. Both headers offer the same names.
#pragma once

#ifdef FOVEATE_FLOAT32
#include "kernels/portable/arithmetic_32.cuh"
#else
#include "kernels/portable/arithmetic_16.cuh"
#endif
