#pragma once

// The names that the headers behind the cuda backend's layouts mention. Nothing here is ever used.

using cudaStream_t = struct CUstream_st*;

enum cudaError { cudaSuccess };  // NOLINT(performance-enum-size)
using cudaError_t = cudaError;

const char* cudaGetErrorString(cudaError_t status);  // NOLINT(readability-identifier-naming)
