// Registers the CPU kernels. tensors.h lists what the shared bindings need of a device.
#include "../tensors.h"
#include "shift/kernels.h"
#include "wta/kernels.h"

namespace lit_shift {

namespace device = cpu;
constexpr bool kOnHost = true;

struct Call {
  explicit Call(const Tensor&) {}
};

// The dispatcher comes here only if every tensor is on the CPU.
void check_place(const Tensor&, const char*) {}

template <class Body>
void by_type(const Tensor&, Body body) {
  body(float{});
}

}  // namespace lit_shift

#include "../shift_bindings.h"
#include "../wta_bindings.h"
#include "network/bindings.h"
#include "wta/screen_bindings.h"

STABLE_TORCH_LIBRARY_IMPL(lit_shift_kernels, CPU, m) {
  lit_shift::bind_shift(m);
  lit_shift::bind_wta(m);
  m.impl("screened_topk", TORCH_BOX(&lit_shift::screened_topk));
  m.impl("network", TORCH_BOX(&lit_shift::cpu::network));
}
