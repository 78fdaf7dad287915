// What nearly every source includes. It is parsed once for all of them.
#include <algorithm>
#include <vector>

#include "cuda_bf16.h"
#include "cuda_fp16.h"
#include "cuda_runtime.h"
