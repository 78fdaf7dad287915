// Runs a program's steps, and then the head: the mean over the pixels, and the classifier's dot products.
//
// While there is a sample for every worker, each takes whole samples and waits for no other. The last few
// samples, and a batch of one, are each shared by all, with one barrier for each step.
#include "network.h"

#include <limits>

#include "team.h"
#include "step_tasks.h"

namespace lit_shift::cpu {
namespace {

constexpr Index kRowsPerTask = 32;

Index phases(const Program& program) { return program.steps.size() + program.taps.size() + 3; }

struct NetworkCall {
  const Program& program;
  const Layout& layout;
  HeadArgs head;
  const float* images;
  float *samples, *scratch, *out;

  void run(Index n, Index slot, Index worker, Team team) const {
    const WorkerMemory memory{images + n * program.image_channels * layout.image.pixels(),
                              samples + slot * layout.sample, scratch + worker * layout.worker};
    Grids grids(layout.image);
    for (const Step& step : program.steps) {
      const StepTasks step_tasks(program, layout, step, grids.advance(step), memory, team.workers());
      team.phase(step_tasks.tasks(), [&](Index task) { step_tasks.run(task); });
      for (const Tap& tap : program.taps) {
        if (tap.step == &step - program.steps.data())
          read_out(memory.sample, tap.map, tap.pixels, false, tap.out + n * tap.map.channels * tap.pixels, team);
      }
    }
    apply_head(n, memory.sample, team);
    if (program.micro.is_int8()) team.phase(1, [&](Index) { pass_on_nan(n, memory.image); });
  }

  // A byte cannot hold NaN, and the result would look sound.
  void pass_on_nan(Index n, const float* image) const {
    if (!program.micro.has_nan(image, program.image_channels * layout.image.pixels())) return;
    const Index size = head.classes * (head.averages ? 1 : layout.result.pixels());
    std::fill_n(out + n * size, size, std::numeric_limits<float>::quiet_NaN());
  }

  // Writes a map in float32: as NCHW, or each channel's mean.
  void read_out(const float* sample, ChannelRange result, Index pixels, bool averages, float* features,
                Team& team) const {
    const NetworkKernels& kernels = program.micro;
    const Index channels = result.channels, each = averages ? 1 : pixels, pitch = pitch_of(pixels);
    const Index per_task = kRowsPerTask * kernels.channels_per_word;
    team.phase(ceil_div(channels, per_task), [&](Index task) {
      const Index first = task * per_task, count = std::min(per_task, channels - first);
      const float* map = sample + layout.regions[result.region] + (result.row + task * kRowsPerTask) * pitch;
      (averages ? kernels.mean : kernels.to_nchw)(map, count, pixels, features + first * each);
      for (Index c = first; c < first + count && kernels.is_int8(); ++c) {
        const float scale = program.packed_weights[kResultScales + c];
        const auto* bytes = reinterpret_cast<const unsigned char*>(program.packed_weights.data());
        const float zero = result.zero_points < 0 ? 0 : bytes[result.zero_points * sizeof(float) + c];
        for (Index i = 0; i < each; ++i) features[c * each + i] = (features[c * each + i] - zero) * scale;
      }
    });
  }

  void apply_head(Index n, float* sample, Team& team) const {
    const Index channels = program.result.channels, pixels = layout.result.pixels();
    float* features = head.weight ? sample + layout.features : out + n * channels * (head.averages ? 1 : pixels);
    read_out(sample, program.result, pixels, head.averages, features, team);
    if (!head.weight) return;
    team.phase(ceil_div(head.classes, kRowsPerTask), [&](Index task) {
      const Index first = task * kRowsPerTask, count = std::min(kRowsPerTask, head.classes - first);
      const float* rows[kRowsPerTask];
      for (Index i = 0; i < count; ++i) rows[i] = head.weight + (first + i) * channels;
      float* logits = out + n * head.classes + first;
      program.micro.dots(features, features, rows, count, channels, logits);
      for (Index i = 0; i < count && head.bias; ++i) logits[i] += head.bias[first + i];
    });
  }
};

Index slots(Index batch, Index workers) { return batch < workers ? 1 : workers; }

}  // namespace

Index network_workspace_size(const Program& program, const Layout& layout, Index batch, Index workers) {
  return Team::words(phases(program), workers) + workers * layout.worker +
         slots(batch, workers) * layout.sample;
}

void run_network(const Program& program, const Layout& layout, HeadArgs head, const float* images,
                 Index batch, Index workers, const RunWorkers& run_workers, float* workspace, float* out) {
  float* scratch = workspace + Team::words(phases(program), workers);
  const NetworkCall call{program, layout, head, images, scratch + workers * layout.worker, scratch, out};
  // A std::function holds a reference without allocating.
  const auto on_all = [&](auto body) { run_workers(workers, std::cref(body)); };
  const Index alone = batch / workers * workers;
  std::atomic<Index> next{0};
  if (alone) {
    on_all([&](Index worker) {
      for (Index n; (n = next++) < alone;) call.run(n, worker, worker, Team());
    });
  }
  for (Index n = alone; n < batch; ++n) {
    const Team team(workspace, phases(program), workers);
    on_all([&](Index worker) { call.run(n, 0, worker, team.member(worker)); });
  }
}

}  // namespace lit_shift::cpu
