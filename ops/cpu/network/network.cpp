// While there is a sample for every worker, each takes whole samples and meets no other. The last
// few samples, and a batch of one, are each shared by all, with one meeting for each step.
#include "network.h"

#include "../micro/micro.h"
#include "../runtime.h"
#include "team.h"
#include "tiles.h"

namespace lit_shift::cpu {
namespace {

constexpr Index kRowsPerTask = 32;

Index phases(const Program& program) { return program.steps.size() + 2; }

struct Call {
  const Program& program;
  const Layout& layout;
  Ending ending;
  const float* images;
  float *samples, *scratch, *out;

  void run(Index n, Index slot, Index worker, Team team) const {
    const Memory memory{images + n * program.image_channels * layout.image.pixels(),
                        samples + slot * layout.sample, scratch + worker * layout.worker};
    Grid grid = layout.image;
    for (const Step& step : program.steps) {
      grid.stride = step.stride;
      const Tiles tiles(program, layout, step, grid, memory, team.workers());
      team.phase(tiles.tasks(), [&](Index task) { tiles.run(task); });
      grid = {grid.out_height(), grid.out_width(), 1};
    }
    finish(n, memory.sample, team);
  }

  void finish(Index n, float* sample, Team& team) const {
    const NetworkMicro& words = program.micro;
    const Place place = program.result;
    const Index pixels = layout.result.pixels(), pitch = pitch_of(pixels);
    const Index channels = place.rows * words.channels_per_word, each = ending.averages ? 1 : pixels;
    float* features = ending.weight ? sample + layout.features : out + n * channels * each;
    team.phase(ceil_div(place.rows, kRowsPerTask), [&](Index task) {
      const Index first = task * kRowsPerTask;
      const Rows rows{sample + layout.regions[place.region] + (place.row + first) * pitch, pitch,
                      std::min(kRowsPerTask, place.rows - first)};
      float* to = features + first * words.channels_per_word * each;
      (ending.averages ? words.mean : words.planes)(rows, pixels, to);
    });
    if (!ending.weight) return;
    team.phase(ceil_div(ending.classes, kRowsPerTask), [&](Index task) {
      const Index first = task * kRowsPerTask, count = std::min(kRowsPerTask, ending.classes - first);
      const float* rows[kRowsPerTask];
      for (Index i = 0; i < count; ++i) rows[i] = ending.weight + (first + i) * channels;
      float* logits = out + n * ending.classes + first;
      micro().wta.dots(features, features, rows, count, channels, logits);
      for (Index i = 0; i < count && ending.bias; ++i) logits[i] += ending.bias[first + i];
    });
  }
};

Index slots(Index batch, Index workers) { return batch < workers ? 1 : workers; }

}  // namespace

Index network_room(const Program& program, const Layout& layout, Index batch, Index workers) {
  return Team::words(phases(program), workers) + workers * layout.worker +
         slots(batch, workers) * layout.sample;
}

void run_network(const Program& program, const Layout& layout, Ending ending, const float* images,
                 Index batch, Index workers, float* buffer, float* out) {
  float* scratch = buffer + Team::words(phases(program), workers);
  const Call call{program, layout, ending, images, scratch + workers * layout.worker, scratch, out};
  // A std::function holds a reference without allocating.
  const auto on_all = [&](auto body) {
    parallel(workers, [&body](Index, Index first, Index last) {
      for (Index worker = first; worker < last; ++worker) body(worker);
    });
  };
  const Index alone = batch / workers * workers;
  std::atomic<Index> next{0};
  if (alone) {
    on_all([&](Index worker) {
      for (Index n; (n = next++) < alone;) call.run(n, worker, worker, Team());
    });
  }
  for (Index n = alone; n < batch; ++n) {
    const Team team(buffer, phases(program), workers);
    on_all([&](Index worker) { call.run(n, 0, worker, team.member(worker)); });
  }
}

}  // namespace lit_shift::cpu
