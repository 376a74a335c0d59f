#pragma once

// As in cuda_runtime_api.h.

struct CUtensorMap {};
