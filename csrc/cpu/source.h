// Decides, block by block, which tiles of one input of HSIC are computed once and stored.
//
// Tiles are stored if the backward pass is to have them, if the input is the same for the whole
// batch, or if it stands for a mean of Gram matrices. All others are computed where they are used.
#pragma once

#include <optional>

#include "weighted_sum.h"

namespace hsic {

inline Grid grid_of(const Pass& pass) { return {pass.n(), pass.resources.block, pass.tiles}; }

inline ThreadPool thread_pool_for(const Pass& pass) {
  const auto& [x, y] = pass.inputs;
  return ThreadPool::for_job(pass.resources.threads, std::max(x.count, y.count), x.n, x.d + y.d);
}

// Whether all members have the same Gram matrix, as in a batch of stride 0.
inline bool all_alike(const Input& input) {
  for (Index member = 1; member < input.count; ++member)
    if (input.batch_stride != 0 || input.bandwidth(member) != input.bandwidth(0)) return false;
  return true;
}

template <class T>
class Source {
 public:
  Source(const Pass& pass, int side, bool backward)
      : input_(pass.inputs[side]),
        grid_(grid_of(pass)),
        thread_pool_(thread_pool_for(pass)),
        filled_(backward || pass.kept[side].to_s),
        averaged_(pass.averaged(side)),
        repeated_((input_.count > 1 || pass.outputs() > 1) && all_alike(input_) && !input_.given()),
        kept_pairs_(averaged_ ? nullptr : static_cast<T*>(pass.kept[side].tiles)),
        kept_mean_(averaged_ ? static_cast<T*>(pass.kept[side].tiles) : nullptr),
        to_s_(kept_pairs_ ? pass.kept[side].to_s : nullptr),
        pairs_(repeated_ && !kept_pairs_ ? grid_.block_tiles() * kTileSize : 0),
        mean_(averaged_ && !kept_mean_ ? grid_.block_tiles() * kTileSize : 0) {
    if (pass.kept[side].tiles && !filled_)
      ask_for_huge_pages(pass.kept[side].tiles,
                         (averaged_ ? 1 : input_.count) * grid_.tiles() * kTileSize * sizeof(T));
    if (repeated_ && !(filled_ && kept_pairs_)) reader_.emplace(input_, grid_);
    if (averaged_ && !(filled_ && kept_mean_)) weighted_sum_.emplace(input_, grid_, thread_pool_);
  }

  // Where to find one block's tiles of the input's own members, which it computes if they repeat.
  Stored<T> members(const Block& block) {
    T* const to = kept_pairs_ ? kept_pairs_ + block.first_tile * kTileSize : pairs_.data();
    if (!repeated_) {
      if (!kept_pairs_) return {};
      const auto content = filled_ ? Stored<T>::pairs : Stored<T>::room_for_pairs;
      return {content, to, grid_.tiles() * kTileSize, to_s_};
    }
    if (reader_ && computed_ != block.first_tile) {
      computed_ = block.first_tile;
      reader_->seek(0, block, {Stored<T>::room_for_pairs, to}, thread_pool_);
      thread_pool_.for_each(block.tiles(),
                            [&](Index t) { reader_->pairs(block.tile(t), nullptr); });
      // A hook on saved tensors may hand the backward pass a copy, whose members are apart.
      for (Index member = 1; kept_pairs_ && member < input_.count; ++member)
        std::copy_n(to, block.tiles() * kTileSize, to + member * grid_.tiles() * kTileSize);
    }
    return {Stored<T>::pairs, to, 0, to_s_};
  }

  // The same for the matrix that each output of HSIC uses, which may be a mean over the members.
  Stored<T> matrices(const Block& block) {
    if (!averaged_) return members(block);
    T* const to = kept_mean_ ? kept_mean_ + block.first_tile * kTileSize : mean_.data();
    if (weighted_sum_) weighted_sum_->compute(block, members(block), nullptr, to);
    return {Stored<T>::values, to};
  }

 private:
  Input input_;
  Grid grid_;
  ThreadPool thread_pool_;
  bool filled_, averaged_, repeated_;
  T *kept_pairs_, *kept_mean_;
  const double* to_s_;
  Buffer<T> pairs_, mean_;
  std::optional<Reader<T>> reader_;
  std::optional<WeightedSum<T>> weighted_sum_;
  Index computed_ = -1;
};

}  // namespace hsic
