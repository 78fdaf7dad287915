// Checks tensors and hands them to a device's kernels for the hashed head.
// lit_shift/native/schemas.py declares these ops, and tensors.h says what must be defined first.
#pragma once

namespace lit_shift {
namespace {

template <class T>
struct Matrix {
  Index rows, columns;
  T* data;

  Matrix(const Tensor& tensor, const char* name) {
    check_rank(tensor, name, 2);
    rows = tensor.size(0), columns = tensor.size(1);
    STD_TORCH_CHECK(columns > 0, name, " has no columns");
    data = checked<T>(tensor, name, {rows, columns});
  }

  void check_below(Index limit, const char* name) const {
    Index signs = 0;  // a loop without an exit is vectorised
    for (Index i = 0; kOnHost && i < rows * columns; ++i)
      signs |= data[i] | Index(std::uint64_t(limit - 1) - data[i]);
    for (Index i = 0; signs < 0 && i < rows * columns; ++i)
      STD_TORCH_CHECK(0 <= data[i] && data[i] < limit, name, " ", data[i], " is not in [0, ", limit,
                      ")");
  }
};

HashWindows windows_of(const Tensor& coordinates, Index width, Index longest) {
  const Matrix<std::int32_t> places(coordinates, "coordinates");
  STD_TORCH_CHECK(0 < places.rows && places.rows <= 1 << 16 && places.columns <= longest,
                  "coordinates must be up to 2^16 windows of up to ", longest, " places");
  places.check_below(width, "coordinate");
  return {width, places.rows, places.columns, places.data};
}

template <class Code>
Code* codes_of(const Tensor& codes, const CodeLayout& layout) {
  return checked<Code>(codes, "codes", {layout.blocks(), layout.codes_per_row, 16, 4});
}

HashTables tables_of(const Tensor& starts, const Tensor& members) {
  const Matrix<std::int32_t> edges(starts, "starts"), classes(members, "members");
  STD_TORCH_CHECK(edges.rows == classes.rows && 1 < edges.columns && edges.columns <= 32769,
                  "starts must be [hashes, buckets + 1], with up to 32768 buckets");
  STD_TORCH_CHECK(classes.columns <= 1 << 30, "too many classes");
  return {edges.rows, edges.columns - 1, classes.columns, edges.data, classes.data};
}

Selection selection_of(Index classes, const OptionalTensor& forced, Index tie_multiplier, Index tie_offset,
                       Index tie_step, const Tensor& active) {
  const Matrix<Index> out(active, "active");
  STD_TORCH_CHECK(out.columns <= classes && classes <= 1 << 30, "cannot choose ", out.columns,
                  " of ", classes, " classes");
  for (const Index value : {tie_multiplier, tie_offset, tie_step})
    STD_TORCH_CHECK(0 <= value && value < classes, "tie_multiplier, tie_offset and tie_step must be in [0, ",
                    classes, "), got ", value);
  const Index forced_count = forced ? Matrix<Index>(*forced, "forced").columns : 0;
  return {.batch = out.rows, .classes = classes, .num_active = out.columns, .forced_count = forced_count,
          .forced = checked<Index>(forced, "forced", {out.rows, forced_count}),
          .tie_multiplier = tie_multiplier, .tie_offset = tie_offset, .tie_step = tie_step, .active = out.data};
}

ActivePairs pairs_of(const Tensor& active, Index classes, Index width, const OptionalTensor& by_class = {}) {
  const Matrix<Index> chosen(active, "active");
  chosen.check_below(classes, "class");
  return {chosen.rows, chosen.columns, classes, width, chosen.data,
          checked<Index>(by_class, "by_class", {active.numel()})};
}

float* per_pair(const ActivePairs& s, const Tensor& tensor, const char* name) {
  return checked<float>(tensor, name, {s.batch, s.num_active});
}

float* per_sample(const ActivePairs& s, const Tensor& tensor, const char* name) {
  return checked<float>(tensor, name, {s.batch, s.width});
}

// Calls body(matrix) on the tensor's device, with the matrix of the tensor's type.
template <class Body>
void with_matrix(const Tensor& tensor, const char* name, Body body) {
  const OpScope scope(tensor);
  dispatch_dtype(tensor, [&](auto zero) { body(Matrix<decltype(zero)>(tensor, name)); });
}

void wta_hash(Tensor rows, OptionalTensor centre, Tensor coordinates, OptionalTensor dirty,
              Index sections_per_code, Index radix, bool abstain, Tensor codes, OptionalTensor rms) {
  STD_TORCH_CHECK(0 < sections_per_code && sections_per_code <= 15 && 0 < radix && radix <= 128,
                  "sections_per_code must be in [1, 15] and radix in [1, 128]");
  with_matrix(rows, "rows", [&](const auto& in) {
    const HashWindows windows = windows_of(coordinates, in.columns, radix);
    const CodeLayout layout{in.rows, ceil_div(windows.sections, sections_per_code), sections_per_code, radix};
    const auto run = [&](auto* out) {
      device::hash(windows, layout, in.data, checked<float>(centre, "centre", {in.columns}),
                   checked<bool>(dirty, "dirty", {in.rows}), abstain, out,
                   checked<float>(rms, "rms", {in.rows}));
    };
    if (codes.scalar_type() == ScalarType::Byte) run(codes_of<std::uint8_t>(codes, layout));
    else run(codes_of<std::int16_t>(codes, layout));
  });
}

void wta_tables(Tensor codes, Tensor starts, Tensor members) {
  const OpScope scope(codes);
  const HashTables tables = tables_of(starts, members);
  const CodeLayout layout{tables.classes, tables.hashes, 0, 0};
  device::fill_tables(layout, codes_of<std::int16_t>(codes, layout), tables);
}

void wta_lookup(Tensor x, Tensor coordinates, Tensor codes, Tensor gain, Tensor prior, OptionalTensor forced,
                Index tie_multiplier, Index tie_offset, Index tie_step, Tensor active, Index num_sampled,
                Index noise_cap, OptionalTensor seed, OptionalTensor probabilities) {
  const OpScope scope(x);
  const Index classes = gain.numel();
  const Selection selection = selection_of(classes, forced, tie_multiplier, tie_offset, tie_step, active);
  STD_TORCH_CHECK(num_sampled == 0 || (0 < num_sampled && num_sampled + selection.forced_count <= selection.num_active),
                  "cannot draw ", num_sampled, " of ", selection.num_active, " classes, with ",
                  selection.forced_count, " forced");
  STD_TORCH_CHECK(
      num_sampled == 0 || (seed && probabilities && 0 <= noise_cap && noise_cap <= 31 * Sampling::kLog2Unit),
      "sampling needs a seed, probabilities, and a noise_cap of 0 to 31 * 2^16");
  const Sampling sampling{num_sampled, std::int32_t(noise_cap), checked<Index>(seed, "seed", {}),
                          checked<float>(probabilities, "probabilities", {selection.batch, selection.num_active})};
  const HashWindows windows = windows_of(coordinates, Matrix<float>(x, "x").columns, 16);
  const CodeLayout layout{classes, ceil_div(windows.sections, 2), 2, 16};
  const ScoreTerms terms{checked<float>(gain, "gain", {classes}), checked<float>(prior, "prior", {classes})};
  device::select_by_lookup(windows, layout, checked<float>(x, "x", {selection.batch, windows.width}),
                           codes_of<std::uint8_t>(codes, layout), terms, selection, sampling);
}

void wta_votes(Tensor keys, Tensor starts, Tensor members, OptionalTensor forced,
               Index tie_multiplier, Index tie_offset, Index tie_step, Tensor active) {
  const OpScope scope(keys);
  const HashTables tables = tables_of(starts, members);
  const Selection selection = selection_of(tables.classes, forced, tie_multiplier, tie_offset, tie_step, active);
  const CodeLayout layout{selection.batch, tables.hashes, 0, 0};
  device::select_by_votes(layout, codes_of<std::int16_t>(keys, layout), tables, selection);
}

void sparse_linear(Tensor x, Tensor weight, OptionalTensor bias, Tensor active, Tensor out) {
  with_matrix(weight, "weight", [&]<class T>(const Matrix<T>& w) {
    const ActivePairs s = pairs_of(active, w.rows, w.columns);
    device::sparse_linear(s, per_sample(s, x, "x"), w.data, checked<T>(bias, "bias", {s.classes}),
                          per_pair(s, out, "out"));
  });
}

void sparse_input_grad(Tensor grad, Tensor weight, Tensor active, Tensor dx) {
  with_matrix(weight, "weight", [&](const auto& w) {
    const ActivePairs s = pairs_of(active, w.rows, w.columns);
    device::sparse_input_grad(s, per_pair(s, grad, "grad"), w.data, per_sample(s, dx, "dx"));
  });
}

void sparse_weight_grad(Tensor grad, Tensor x, Tensor active, OptionalTensor by_class, Tensor dw) {
  with_matrix(dw, "dw", [&](const auto& w) {
    const ActivePairs s = pairs_of(active, w.rows, w.columns, by_class);
    device::sparse_weight_grad(s, per_pair(s, grad, "grad"), per_sample(s, x, "x"), w.data);
  });
}

void sparse_weight_norms(Tensor grad, Tensor x, Tensor active, OptionalTensor by_class,
                         Tensor norms) {
  const OpScope scope(x);
  const ActivePairs s = pairs_of(active, norms.numel(), Matrix<float>(x, "x").columns, by_class);
  device::sparse_weight_norms(s, per_pair(s, grad, "grad"), per_sample(s, x, "x"),
                              checked<float>(norms, "norms", {s.classes}));
}

void sparse_sgd(Tensor grad, Tensor x, Tensor active, OptionalTensor by_class, double lr,
                double momentum, double weight_decay, bool nesterov, Tensor weight,
                OptionalTensor momentum_buffer, Tensor step, Tensor last_steps, Tensor dirty) {
  with_matrix(weight, "weight", [&]<class T>(const Matrix<T>& w) {
    const ActivePairs s = pairs_of(active, w.rows, w.columns, by_class);
    const SgdOptions options{float(lr), float(momentum), float(weight_decay), nesterov,
                             checked<float>(step, "step", {}), checked<float>(last_steps, "last_steps", {s.classes})};
    device::sparse_sgd(s, per_pair(s, grad, "grad"), per_sample(s, x, "x"), options, w.data,
                       checked<T>(momentum_buffer, "momentum_buffer", {s.classes, s.width}),
                       checked<bool>(dirty, "dirty", {s.classes}));
  });
}

void sparse_adamw(Tensor grad, Tensor x, Tensor active, OptionalTensor by_class, double lr,
                  double beta1, double beta2, double eps, double weight_decay, Tensor weight,
                  Tensor exp_avg, Tensor exp_avg_sq, Tensor step, Tensor last_steps, Tensor dirty) {
  with_matrix(weight, "weight", [&]<class T>(const Matrix<T>& w) {
    const ActivePairs s = pairs_of(active, w.rows, w.columns, by_class);
    const AdamWOptions options{lr, beta1, beta2, eps, weight_decay, checked<float>(step, "step", {}),
                               checked<float>(last_steps, "last_steps", {s.classes})};
    device::sparse_adamw(s, per_pair(s, grad, "grad"), per_sample(s, x, "x"), options, w.data,
                         checked<T>(exp_avg, "exp_avg", {s.classes, s.width}),
                         checked<T>(exp_avg_sq, "exp_avg_sq", {s.classes, s.width}),
                         checked<bool>(dirty, "dirty", {s.classes}));
  });
}

void bind_wta(torch::stable::detail::StableLibrary& m) {
  m.impl("wta_hash", TORCH_BOX(&wta_hash));
  m.impl("wta_tables", TORCH_BOX(&wta_tables));
  m.impl("wta_lookup", TORCH_BOX(&wta_lookup));
  m.impl("wta_votes", TORCH_BOX(&wta_votes));
  m.impl("sparse_linear", TORCH_BOX(&sparse_linear));
  m.impl("sparse_input_grad", TORCH_BOX(&sparse_input_grad));
  m.impl("sparse_weight_grad", TORCH_BOX(&sparse_weight_grad));
  m.impl("sparse_weight_norms", TORCH_BOX(&sparse_weight_norms));
  m.impl("sparse_sgd", TORCH_BOX(&sparse_sgd));
  m.impl("sparse_adamw", TORCH_BOX(&sparse_adamw));
}

}  // namespace
}  // namespace lit_shift
