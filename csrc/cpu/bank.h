// First-in-first-out queues, one for each class, whose fixed-point sum is kept current.
//
// Replacing the row in slot i takes out its terms with the other slots j of its class, and puts the
// new row's in. One pass over the class serves both. A thread owns a strip of slots j in all
// classes, and so its own columns of the fixed-point sum. The rows are written once all strips are
// done.
#pragma once

#include "differences.h"
#include "gram_sum.h"

namespace hsic {

template <class Stored>
class Queues {
 public:
  Queues(const Bank& bank, int threads)
      : bank_(bank), queue_(static_cast<Stored*>(bank.queue)), gram_sum_(bank), threads_(threads) {}

  void rebuild() const {
    gram_sum_.clear();
    // The strips are of unequal work, so there are many.
    each_strip(bank_.classes * bank_.n / 2, 4, [&](Span strip, const Widener<Stored>& widener) {
      for (Index label = 0; label < bank_.classes; ++label) add_class(label, strip, widener);
    });
  }

  void enqueue(const void* data, const std::int64_t* labels, Index count,
               std::int64_t* cursor) const {
    const Stored* const rows = static_cast<const Stored*>(data);
    std::vector<Arrival> arrivals;
    for (Index r = 0; r < count; ++r) {
      if (labels[r] < 0 || labels[r] >= bank_.classes) return;
      if (is_finite(rows + r * bank_.d)) arrivals.push_back({labels[r], rows + r * bank_.d});
    }
    std::sort(arrivals.begin(), arrivals.end());
    const std::vector<Run> runs = runs_of(arrivals, cursor);
    if (bank_.gram_sum)
      each_strip(arrivals.size(), 1, [&](Span strip, const Widener<Stored>& widener) {
        for (std::size_t r = 0; r < runs.size(); ++r)
          replace_terms(runs[r], runs[std::min(r + 1, runs.size() - 1)].label, strip, widener);
      });
    for (const Run& run : runs) {
      for (Index k = 0; k < run.count; ++k)
        std::copy_n(run.arrivals[k].second, bank_.d, row(run.label, (run.first + k) % bank_.n));
      cursor[run.label] = (run.first + run.count) % bank_.n;
    }
  }

 private:
  using T = Widened<Stored>;
  using Arrival = std::pair<Index, const Stored*>;  // They sort by label, then by place.

  // The new rows of one class that stay. They take `count` slots from `first` on, wrapped around.
  struct Run {
    Index label, first, count;
    const Arrival* arrivals;
  };

  // Where the widener holds the old rows, the new rows, and the pair that is being replaced.
  static constexpr Index kOld = 0, kNew = kWideLanes, kOwn = 2 * kWideLanes, kPlaces = kOwn + 2;

  Stored* row(Index label, Index slot) const {
    return queue_ + (label * bank_.n + std::min(slot, bank_.n - 1)) * bank_.d;
  }

  bool is_finite(const Stored* row) const {
    int endless = 0;
    for (Index k = 0, d = bank_.d; k < d; ++k) endless |= widen(row[k]) * 0 != 0;
    return !endless;
  }

  std::vector<Run> runs_of(const std::vector<Arrival>& arrivals, const std::int64_t* cursor) const {
    std::vector<Run> runs;
    for (std::size_t begin = 0, end = 0; begin < arrivals.size(); begin = end) {
      const Index label = arrivals[begin].first, n = bank_.n;
      while (end < arrivals.size() && arrivals[end].first == label) ++end;
      const Index count = std::min<Index>(end - begin, n), lost = end - begin - count;
      runs.push_back({label, (cursor[label] % n + n + lost) % n, count, &arrivals[end - count]});
    }
    return runs;
  }

  template <class F>
  void each_strip(Index rows, Index strips_a_thread, F body) const {
    const ThreadPool thread_pool{double(rows) * bank_.n * (bank_.d + 64) < 2e5 ? 1 : threads_};
    const Index width =
        round_up(divide_up(bank_.n, strips_a_thread * thread_pool.threads), kWideLanes);
    // Allocated first, so that a failure cannot leave the fixed-point sum half changed.
    std::vector<Widener<Stored>> widener;
    for (Index j = 0; j < bank_.n; j += width) widener.emplace_back(kPlaces, bank_.d);
    thread_pool.for_each(widener.size(), [&](Index s) {
      body(Span{s * width, std::min(width, bank_.n - s * width)}, widener[s]);
    });
  }

  // A bit for each of a vector's slots from j on that lies before `end`.
  static unsigned lanes_before(Index j, Index end) {
    return (1u << std::clamp<Index>(end - j, 0, kWideLanes)) - 1;
  }

  Others<T> others(Index label, Index j, const Widener<Stored>& widener) const {
    Others<T> rows;
    for (int lane = 0; lane < kWideLanes; ++lane)
      rows[lane] = widener(row(label, j + lane), kOld + lane);
    return rows;
  }

  // Adds the pairs of a strip's slots with all later slots.
  void add_class(Index label, Span strip, const Widener<Stored>& widener) const {
    for (Index j = strip.begin; j < strip.end(); j += kWideLanes) {
      stop_if_interrupted();
      const Others<T> rows = others(label, j, widener);
      for (Index i = j + 1; i < bank_.n; i += 2) {
        const auto found =
            differences(widener(row(label, i), kOwn), widener(row(label, i + 1), kOwn + 1), rows,
                        bank_.d, row(label, i + 2), 1);
        for (Index k = 0; k < 2 && i + k < bank_.n; ++k)
          gram_sum_.add_terms(i + k, j, found[k], lanes_before(j, i + k), 1);
      }
    }
  }

  void replace_terms(const Run& run, Index next_label, Span strip,
                     const Widener<Stored>& widener) const {
    const Index n = bank_.n;
    for (Index j = strip.begin; j < strip.end(); j += kWideLanes) {
      stop_if_interrupted();
      const Others<T> old_rows = others(run.label, j, widener);
      const Stored* const ahead = j + kWideLanes < strip.end() ? row(run.label, j + kWideLanes)
                                                               : row(next_label, strip.begin);
      Others<T> new_rows = old_rows;
      unsigned replaced = 0;
      for (int lane = 0; lane < kWideLanes && j + lane < n; ++lane) {
        const Index k = j + lane - run.first + (j + lane < run.first ? n : 0);
        if (k >= run.count) continue;
        replaced |= 1u << lane;
        new_rows[lane] = widener(run.arrivals[k].second, kNew + lane);
      }
      for (Index k = 0, i = run.first; k < run.count; ++k, i = i + 1 < n ? i + 1 : 0) {
        // A pair of two replaced slots belongs to the later one.
        const unsigned lanes = lanes_before(j, n) & (~replaced | lanes_before(j, i));
        if (!lanes) continue;
        gram_sum_.prefetch(i, j, kWideLanes);
        const T* const old_row = widener(row(run.label, i), kOwn);
        const T* const new_row = widener(run.arrivals[k].second, kOwn + 1);
        auto found = differences(old_row, new_row, old_rows, bank_.d, ahead, sizeof(Stored));
        if (lanes & replaced)
          found[1] = differences(old_row, new_row, new_rows, bank_.d, ahead, 0)[1];
        gram_sum_.add_terms(i, j, found[0], lanes, -1);
        gram_sum_.add_terms(i, j, found[1], lanes, 1);
      }
    }
  }

  const Bank bank_;
  Stored* const queue_;
  const GramSum gram_sum_;
  const int threads_;
};

template <class F>
void with_queues(const Bank& bank, int threads, F body) {
  with_type(bank.type, [&](auto zero) { body(Queues<decltype(zero)>(bank, threads)); });
}

}  // namespace hsic
