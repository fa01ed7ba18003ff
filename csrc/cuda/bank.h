// First-in-first-out queues, one for each class, whose fixed-point sum is kept current.
// hsic_kernels/core/fixed_point.py describes its format.
//
// Replacing the row in slot i takes out its terms with the other slots j of its class, and puts the
// new row's in. A warp takes one row and 32 slots j, and measures each pair in float64 with its
// lanes along the columns. The terms are integers, so atomic additions give the same bits in any
// order. The rows are written once that is done.
#pragma once

#include "../shared/digits.h"
#include "gram.h"

namespace hsic::gpu {

// The new rows of one class that stay take `count` slots from `first` on, wrapped around. They
// start at `start` in the order by label, and this row is number `rank` of them, or negative if
// left out.
struct Arrival {
  Index label, first, count, start, rank;
};

struct Arrivals {
  const void* rows;
  const std::int64_t* labels;
  Index count;
  std::int64_t* cursor;
  int* finite;
  Arrival* places;
  Index* order;
};

// A warp looks whether one new row is finite.
struct Screen {
  static constexpr int kResident = 4;
  struct Shared {};

  Bank bank;
  Arrivals arrivals;

  HSIC_DEVICE void operator()(Index task, Shared&) const {
    const Index row = task * kWarps + thread() / kWarp;
    if (row >= arrivals.count) return;
    bool not_finite = false;
    with_type(bank.type, arrivals.rows, [&](const auto* rows) {
      for (Index k = thread() % kWarp; k < bank.d; k += kWarp)
        not_finite |= widen(rows[row * bank.d + k]) * 0 != 0;
    });
    const bool finite = !__ballot_sync(~0u, not_finite);
    if (thread() % kWarp == 0) arrivals.finite[row] = finite;
  }
};

// A thread finds one new row's place, by counting the rows that sort before it.
struct Place {
  static constexpr int kResident = 4;
  struct Shared {};

  Bank bank;
  Arrivals arrivals;

  HSIC_DEVICE void operator()(Index task, Shared&) const {
    const Index row = task * kThreads + thread(), n = bank.n;
    if (row >= arrivals.count) return;
    const Index label = arrivals.labels[row];
    Index lower = 0, earlier = 0, equal = 0;
    bool valid = arrivals.finite[row];
#pragma unroll 4
    for (Index other = 0; other < arrivals.count; ++other) {
      const Index found = arrivals.labels[other];
      const bool finite = arrivals.finite[other];
      valid &= found >= 0 && found < bank.classes;
      lower += finite && found < label;
      equal += finite && found == label;
      earlier += finite && found == label && other < row;
    }
    Arrival place{0, 0, 0, 0, -1};
    if (valid) {
      const Index count = at_most(equal, n), lost = equal - count;
      place = {label, (arrivals.cursor[label] % n + n + lost) % n, count, lower + lost,
               earlier - lost};
      arrivals.order[lower + earlier] = row;
    }
    arrivals.places[row] = place;
  }
};

// With arrivals, there are two jobs for each: the old row's terms and the new row's. Without, there
// is one for each row of the queue. One kernel does all, so that a term leaves with the very bits
// that it came with.
struct AddTerms {
  static constexpr int kResident = 4;
  struct Shared {};

  Bank bank;
  Arrivals arrivals;

  HSIC_INLINE Index across() const { return divide_up(bank.n, kThreads); }

  HSIC_DEVICE void operator()(Index task, Shared&) const {
    const Index n = bank.n, job = task / across(), j = task % across() * kThreads + thread();
    Arrival run{job / n, 0, n, 0, job % n};
    if (arrivals.rows) run = arrivals.places[job / 2];
    if (run.rank < 0) return;
    const bool arriving = arrivals.rows && job % 2;
    const Index i = (run.first + run.rank) % n, rank = (j + n - run.first) % n;
    // A pair of two replaced slots belongs to the later one.
    const bool replaced = rank < run.count, counts = j < n && (!replaced || j < i);
    // Rows of the queue count from 0, and new ones down from -1.
    const Index own = arriving ? ~(job / 2) : run.label * n + i;
    const Index other =
        arriving && replaced && counts ? ~arrivals.order[run.start + rank] : run.label * n + j;

    double distance = 0;
    with_type(bank.type, bank.queue, [&](const auto* queue) {
      const auto row = [&](Index at) {
        return at < 0 ? static_cast<decltype(queue)>(arrivals.rows) + ~at * bank.d
                      : queue + at * bank.d;
      };
      for (unsigned lanes = __ballot_sync(~0u, counts); lanes; lanes &= lanes - 1) {
        const int lane = __ffs(lanes) - 1;
        const auto *a = row(own), *b = row(__shfl_sync(~0u, other, lane));
        double sum = 0;
#pragma unroll 4
        for (Index k = thread() % kWarp; k < bank.d; k += kWarp) {
          const double gap = double(widen(a[k])) - widen(b[k]);
          sum = fma(gap, gap, sum);
        }
        sum = warp_sum(sum);
        if (lane == thread() % kWarp) distance = sum;
      }
    });
    if (counts) add_term(i, j, distance, arrivals.rows && !arriving ? -1 : 1);
  }

 private:
  HSIC_DEVICE void add_term(Index i, Index j, double distance, int sign) const {
    double g = distance / 2;
    const double s = at_most(distance * bank.inverse * bank.inverse, kFarthest<double>);
    with_function<SingleLane>(bank.kernel, [&](auto function) {
      g = distance * 0 - function.template at<double>(s, kMostScales).value;
    });
    const double ceiling = ceiling_of(bank);
    g *= power_of_two(-bank.lowest);
    const auto [place, high, low] = Digits::of(g < ceiling ? at_least(g, 0.0) : ceiling, bank);
    auto* const digits = reinterpret_cast<unsigned long long*>(sum_entry(bank, i, j)) + place;
    atomicAdd(digits, static_cast<unsigned long long>(sign * high));
    atomicAdd(digits - 1, static_cast<unsigned long long>(sign * low));
  }
};

// A block writes one new row.
struct Commit {
  static constexpr int kResident = 4;
  struct Shared {};

  Bank bank;
  Arrivals arrivals;

  HSIC_DEVICE void operator()(Index row, Shared&) const {
    const Arrival run = arrivals.places[row];
    if (run.rank < 0) return;
    const Index slot = (run.first + run.rank) % bank.n;
    with_type(bank.type, arrivals.rows, [&](const auto* rows) {
      using Stored = std::decay_t<decltype(*rows)>;
      Stored* const to = static_cast<Stored*>(bank.queue) + (run.label * bank.n + slot) * bank.d;
      for (Index k = thread(); k < bank.d; k += kThreads) to[k] = rows[row * bank.d + k];
    });
    if (thread() == 0 && run.rank == run.count - 1)
      arrivals.cursor[run.label] = (slot + 1) % bank.n;
  }
};

// A thread reads one entry of the mean over classes, before it is centred.
struct Read {
  static constexpr int kResident = 4;
  struct Shared {};

  Bank bank;
  Index size;
  double* matrix;

  HSIC_DEVICE void operator()(Index task, Shared&) const {
    const Index at = task * kThreads + thread(), i = at / size, j = at % size;
    if (i < size) matrix[at] = read_sum(bank, i, j) * (-power_of_two(bank.lowest) / bank.classes);
  }
};

inline void bank_rebuild(const Bank& bank, const Launcher& launcher) {
  launcher.clear(bank.gram_sum, bank.n * bank.n * bank.digits);
  const AddTerms job{bank, {}};
  launcher.launch(job, bank.classes * bank.n * job.across());
}

inline void bank_enqueue(const Bank& bank, Arrivals arrivals, Launcher launcher) {
  const Index count = arrivals.count;
  arrivals.finite = launcher.take<int>(count);
  arrivals.places = launcher.take<Arrival>(count);
  arrivals.order = launcher.take<Index>(count);
  launcher.launch(Screen{bank, arrivals}, divide_up(count, kWarps));
  launcher.launch(Place{bank, arrivals}, divide_up(count, kThreads));
  const AddTerms job{bank, arrivals};
  if (bank.gram_sum) launcher.launch(job, 2 * count * job.across());
  launcher.launch(Commit{bank, arrivals}, count);
}

inline void bank_mean(const Bank& bank, Index size, double* matrix, const Launcher& launcher) {
  launcher.launch(Read{bank, size, matrix}, divide_up(size * size, kThreads));
  centre_matrices<double>({matrix, true}, 1, size, Estimator::of(size), launcher);
}

}  // namespace hsic::gpu
