// Registers the CPU kernels. tensors.h lists what the shared bindings need of a device.
#include "../tensors.h"
#include "shift/kernels.h"
#include "wta/kernels.h"

namespace lit_shift {

namespace device = cpu;
constexpr bool kOnHost = true;

struct OpScope {
  explicit OpScope(const Tensor&) {}
};

// The dispatcher comes here only if every tensor is on the CPU.
void check_device(const Tensor&, const char*) {}

template <class Body>
void dispatch_dtype(const Tensor&, Body body) {
  body(float{});
}

}  // namespace lit_shift

#include "../shift_bindings.h"
#include "../wta_bindings.h"
#include "../search_bindings.h"
#include "image/bindings.h"
#include "network/bindings.h"

STABLE_TORCH_LIBRARY_IMPL(lit_shift_kernels, CPU, m) {
  lit_shift::bind_shift(m);
  lit_shift::bind_wta(m);
  lit_shift::bind_search(m);
  m.impl("cpu_network", TORCH_BOX(&lit_shift::cpu::cpu_network));
  m.impl("resize_image", TORCH_BOX(&lit_shift::cpu::resize_image));
}

// These take no tensor, so no device chooses them.
STABLE_TORCH_LIBRARY_IMPL(lit_shift_kernels, CompositeExplicitAutograd, m) {
  using namespace lit_shift::cpu;
  m.impl("encode_cpu_conv", TORCH_BOX(&encode_cpu_conv));
  m.impl("encode_cpu_run", TORCH_BOX(&encode_cpu_run));
  m.impl("encode_cpu_group", TORCH_BOX(&encode_cpu_group));
  m.impl("encode_cpu_step", TORCH_BOX(&encode_cpu_step));
}
