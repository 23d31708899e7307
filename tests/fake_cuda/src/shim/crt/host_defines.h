// NVIDIA's runtime wheel ships driver_types.h without this header, which it includes.
#pragma once
#define __device_builtin__
#define __host__
#define __device__
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__(n) __align__(n)
#define CUDARTAPI
