// The one product: out[i][j] = sum over k of term(a(k, i), b(k, j)), for a tile of i and j.
//
// It gives inner products and distances in the forward pass, and W X in the backward pass. A thread
// holds 2 x 2 squares of vectors in registers, which is 8 x 8 numbers in float32. So 64 threads
// cover the tile, and each half of the block takes half of the k. Steps of 16 k pass through two
// stages in shared memory, and the loads of one step are in flight while the one before is used.
#pragma once

#include "tiles.h"

namespace hsic::gpu {

constexpr int kStep = 16;
// Sums are moved out of the registers after this many k. Short sums round less than a long one.
constexpr int kRun = 512;

template <class T>
struct SharedTiles {
  Tile<T> tiles[2];
  Vec<T> stages[2][2][kStep][kChunks];

  // Between products, the stages are free for other uses.
  template <class Other>
  HSIC_DEVICE Other& spare() {
    static_assert(sizeof(Other) <= sizeof stages);
    return *reinterpret_cast<Other*>(stages);
  }
};

// A thread's share of a step of a or b: chunks `chunk` and `chunk` + 8 of line `k`.
template <class T>
struct Share {
  Vec<T> vectors[2];

  static HSIC_DEVICE int k() { return thread() / 8; }
  static HSIC_DEVICE int chunk() { return thread() % 8; }
};

// Both kinds of lines hand out one step after another: `load` starts the reads, and `finish` waits
// for them and moves on.

// Lines of 16 vectors, `stride` vectors apart, and padded to whole steps.
template <class T>
class PackedLines {
 public:
  HSIC_DEVICE PackedLines(const Vec<T>* lines, Index stride)
      : next_(lines + Share<T>::k() * stride + Share<T>::chunk()), jump_(kStep * stride) {}

  HSIC_DEVICE void load(Share<T>& share) const { share = {{next_[0], next_[8]}}; }
  HSIC_DEVICE void finish(Share<T>&) { next_ += jump_; }

 private:
  const Vec<T>* next_;
  Index jump_;
};

// `depth` lines of `width` numbers straight from an input, with zeros around them. A line is a
// column of the input if Down, and a row otherwise. Each number goes through map(number, k,
// vector, lane), where the last two say where it lies in the thread's share.
template <class T, bool Down, class Map>
class InputLines {
 public:
  HSIC_DEVICE InputLines(const Input& input, Index start, Index depth, int width, Map map)
      : input_(input), k_(Share<T>::k()), depth_(depth), map_(map) {
    const int first = Share<T>::chunk() * kLanes<T>;
    next_ = start + k_ * across() + first * along(), width_ = width - first;
  }

  HSIC_DEVICE void load(Share<T>& share) const {
    const int count = k_ < depth_ ? width_ : 0;
    with_type(input_.type, input_.data, [&](const auto* data) {
      HSIC_UNROLL
      for (int v = 0; v < 2; ++v) {
        HSIC_UNROLL
        for (int lane = 0; lane < kLanes<T>; ++lane) {
          const int i = 8 * v * kLanes<T> + lane;
          share.vectors[v][lane] = i < count ? exactly<T>(data[next_ + i * along()]) : 0;
        }
      }
    });
  }

  HSIC_DEVICE void finish(Share<T>& share) {
    HSIC_UNROLL
    for (int v = 0; v < 2; ++v) {
      HSIC_UNROLL
      for (int lane = 0; lane < kLanes<T>; ++lane)
        share.vectors[v][lane] = map_(share.vectors[v][lane], k_, v, lane);
    }
    k_ += kStep, next_ += kStep * across();
  }

 private:
  HSIC_DEVICE Index along() const { return Down ? input_.row_stride : input_.col_stride; }
  HSIC_DEVICE Index across() const { return Down ? input_.col_stride : input_.row_stride; }

  const Input& input_;
  Index k_, depth_, next_;
  int width_;
  Map map_;
};

struct Columns {
  Index begin, end;

  HSIC_DEVICE Index size() const { return end - begin; }
};

// Some columns of a strip of one member, in float64.
template <class Map>
HSIC_DEVICE auto strip_lines(const Input& input, Index member, int strip, Columns columns,
                             Map map) {
  const Index top = Index(strip) * kSide<double>;
  return InputLines<double, true, Map>(input, input.at(member, top, columns.begin), columns.size(),
                                       int(at_most<Index>(input.n - top, kSide<double>)), map);
}

// Where a thread's square lies in the tile. Neighbouring lanes alternate between rows and columns,
// which lets shared memory broadcast each vector that they read.
struct ThreadPosition {
  int half, row_chunks[2], col_chunk;  // The second chunk of columns is 8 further.

  HSIC_DEVICE ThreadPosition() {
    const int t = thread(), row = (t >> 1 & 1) + (t >> 2 & 2) + (t >> 3 & 4);
    half = t / 64, col_chunk = (t & 1) + (t >> 1 & 2) + (t >> 2 & 4);
    // The two halves of the block take their two chunks of rows in opposite orders.
    row_chunks[0] = row + 8 * half, row_chunks[1] = row + 8 * (1 - half);
  }

  // Calls body(i, j, vector) for the vectors of the tile that go with one chunk of rows. They hold
  // entries (i, j) onward of the square.
  template <class T, class F>
  HSIC_DEVICE void each_vector(Tile<T>& tile, int which, F body) const {
    HSIC_UNROLL
    for (int i = 0; i < kLanes<T>; ++i) {
      HSIC_UNROLL
      for (int v = 0; v < 2; ++v)
        body(which * kLanes<T> + i, v * kLanes<T>,
             tile.vector(row_chunks[which] * kLanes<T> + i, col_chunk + 8 * v));
    }
  }
};

template <class T>
struct Square {
  static constexpr int kSize = 2 * kLanes<T>;

  T entries[kSize][kSize];
};

template <class T, class Lines>
HSIC_DEVICE void stage(Lines& lines, Share<T>& share, Vec<T>* to) {
  lines.finish(share);
  to[0] = share.vectors[0], to[8] = share.vectors[1];
}

struct Times {
  template <class T>
  HSIC_DEVICE T operator()(T a, T b, int, int) const {
    return a * b;
  }
};

template <class T, class Term>
HSIC_DEVICE void add_step(const Vec<T> (*stage)[kStep][kChunks], const ThreadPosition& position,
                          Term term, Square<T>& sums) {
  // Other terms are longer, and unrolling them would cost registers for no gain.
  [[maybe_unused]] constexpr int kUnrolled = kSingle<T> && !std::is_same_v<Term, Times> ? 1 : 8;
#pragma unroll kUnrolled
  for (int step = 0; step < kStep / 2; ++step) {
    const int k = position.half * (kStep / 2) + step;
    const Vec<T> a[2] = {stage[0][k][position.row_chunks[0]], stage[0][k][position.row_chunks[1]]};
    const Vec<T> b[2] = {stage[1][k][position.col_chunk], stage[1][k][position.col_chunk + 8]};
    HSIC_UNROLL
    for (int i = 0; i < Square<T>::kSize; ++i) {
      HSIC_UNROLL
      for (int j = 0; j < Square<T>::kSize; ++j)
        sums.entries[i][j] +=
            term(a[i / kLanes<T>][i % kLanes<T>], b[j / kLanes<T>][j % kLanes<T>], i, j);
    }
  }
}

// Adds to `out`, or overwrites it if `fresh`. `term` also gets the place in the thread's square.
// It has a barrier before it first writes `out`, and one at its end.
template <class T, class A, class B, class Term>
HSIC_DEVICE void multiply(A a, B b, Index depth, Term term, bool fresh, SharedTiles<T>& space,
                          Tile<T>& out, int run = kRun) {
  HSIC_COUNT_TERMS(T, !(std::is_same_v<Term, Times>), depth * OwnEntry<T>::kCount);
  for (Index start = 0; start < depth; start += run, fresh = false) {
    const int steps = int(divide_up(at_most<Index>(depth - start, run), kStep));
    const ThreadPosition position;
    const int k = Share<T>::k(), chunk = Share<T>::chunk();
    Square<T> sums{};
    Share<T> left{}, right{};
#pragma unroll 1
    for (int step = 0;; ++step) {
      if (step < steps) a.load(left), b.load(right);
      if (step > 0) add_step(space.stages[~step & 1], position, term, sums);
      if (step == steps) break;
      stage(a, left, &space.stages[step & 1][0][k][chunk]);
      stage(b, right, &space.stages[step & 1][1][k][chunk]);
      __syncthreads();
    }
    // The halves of the block add to opposite halves of the tile, and then change over.
    HSIC_UNROLL
    for (int which = 0; which < 2; ++which) {
      position.each_vector(out, which, [&](int i, int j, Vec<T>& to) {
        Vec<T> v = fresh && which == 0 ? Vec<T>{} : to;
        HSIC_UNROLL
        for (int lane = 0; lane < kLanes<T>; ++lane) v[lane] += sums.entries[i][j + lane];
        to = v;
      });
      __syncthreads();
    }
  }
}

}  // namespace hsic::gpu
