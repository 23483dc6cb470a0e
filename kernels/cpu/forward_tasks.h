// How a forward call is cut into tasks, and how the parts of split keys come together again.
#pragma once

#include "problem.h"

namespace ra::cpu {

// The softmax that a call starts from, and where it leaves the new one.
struct SoftmaxState {
  Tensor previous, out;
  float* lse;
  const float* sinks;

  RA_INLINE float first_lse(const Shape& shape, Token query) const {
    return previous.present() ? lse[shape.row_of(query)] : sinks ? sinks[query.head] : -kInfinity;
  }
};

// Consecutive rows of one KV head. Rows count (query, head of the group), so that a group reads its keys once.
struct QueryTile {
  int batch, kv_head, split, rows;
  Range heads, keys;
  int first_query, skipped_heads;

  RA_INLINE Token query(int row) const {
    const int offset = skipped_heads + row;
    return {batch, first_query + offset / heads.size(), heads.begin + offset % heads.size()};
  }

  RA_INLINE Range queries() const { return {first_query, query(rows - 1).index + 1}; }
};

struct ForwardTasks : Problem {
  Visibility keys_of_query;
  SoftmaxState state;
  int tile_rows, splits;
  int64_t tiles;  // per batch row and KV head

  ForwardTasks(const ra_forward_args& args, Blocks blocks)
      : Problem(args.block),
        keys_of_query{{args.block.keys_of_query, queries, keys}, TileMask(args.key_tiles)},
        state{{args.previous, head_dim}, {args.out, head_dim}, args.lse, args.block.scores.sinks} {
    const int64_t threads = args.block.threads;
    // Each tile packs its keys anew, so where they far outnumber the rows it is cheaper to split them.
    const bool keep_tiles_whole = keys / (threads * kTasksPerThread) >= most<int64_t>(group_rows(), kMinKeysPerSplit);
    tile_rows =
        tile_size(group_rows(), blocks.query_tile_floats, blocks.most_tile_queries, keep_tiles_whole ? 1 : threads);
    tiles = ceil_div<int64_t>(group_rows(), tile_rows);
    const int64_t wanted_splits = threads > 1 ? threads * kTasksPerThread / (key_rows() * tiles) : 1;
    splits = int(most<int64_t>(1, least<int64_t>(wanted_splits, keys / kMinKeysPerSplit)));
  }

  int64_t tasks() const { return key_rows() * tiles * splits; }

  // The last queries come first: under a causal mask they take longest.
  RA_INLINE QueryTile tile(int64_t task) const {
    const int64_t key_row = task / splits / tiles, first_row = (tiles - 1 - task / splits % tiles) * tile_rows;
    QueryTile tile{};
    tile.batch = int(key_row / kv_heads), tile.kv_head = int(key_row % kv_heads), tile.split = int(task % splits);
    tile.heads = groups.heads_of(tile.kv_head);
    tile.rows = int(clamp<int64_t>(int64_t(queries) * tile.heads.size() - first_row, 0, tile_rows));
    if (tile.rows == 0) return tile;
    tile.first_query = int(first_row / tile.heads.size()), tile.skipped_heads = int(first_row % tile.heads.size());
    const Range visible = keys_of_query.extent(tile.batch, tile.queries());
    const int share = round_up(ceil_div(visible.size(), splits), keys_of_query.tiles.present() ? kMaskTile : 1);
    const int begin = visible.begin + tile.split * share;
    tile.keys = intersect(visible, {begin, begin + share});
    return tile;
  }

  // The tile's next block of up to `size` keys, from `key` on. It is empty after the last.
  RA_INLINE Range block_from(const QueryTile& tile, int key, int size) const {
    const int first = keys_of_query.skip_ahead(tile.batch, tile.queries(), key);
    return {first, least(first + size, tile.keys.end)};
  }

  // Each split has `batch` rows of its own in the state.
  RA_INLINE void finish_row(const QueryTile& tile, int row, const float* sum, float normaliser, float lse) const {
    Token query = tile.query(row);
    query.batch += tile.split * batch;
    state.out.write(query, sum, normaliser);
    state.lse[row_of(query)] = lse;
  }

  int64_t part_floats() const { return splits > 1 ? splits * rows() * (head_dim + 1) : 0; }

  // A state that starts from nothing, with room for every split.
  SoftmaxState parts(float* memory) const {
    const int64_t token_stride = int64_t(heads) * head_dim;
    const ra_tensor out{memory + splits * rows(), queries * token_stride, token_stride, head_dim, RA_FLOAT32};
    return {{ra_tensor{}, head_dim}, {out, head_dim}, memory, nullptr};
  }
};

// Merges the splits in a fixed order.
struct MergeSplits : Shape {
  SoftmaxState whole, parts;
  int splits;

  RA_INLINE void operator()(int64_t task, int) const {
    for_each_row(task, [&](Token query) RA_INLINE_LAMBDA {
      Storage<2, kRowStride> storage;
      const Rows sum = storage.view(), part = sum.from(1);
      OnlineSoftmax softmax{splat(whole.first_lse(*this, query)), splat(1.f)};
      clear_rows(sum, {0, 1}, head_dim);
      if (whole.previous.present()) whole.previous.read(query, sum.data);
      for (int split = 0; split < splits; ++split) {
        const Token in_split{split * batch + query.batch, query.index, query.head};
        const Floats lse = splat(parts.lse[row_of(in_split)]);
        const Floats factor = softmax.raise_to(lse), weight = exp(lse - softmax.shift());
        softmax.total += weight;
        parts.out.read(in_split, part.data);
        for (int column = 0; column < padded(head_dim) / kLanes; ++column)
          sum.vector(0, column) = sum.vector(0, column) * factor + part.vector(0, column) * weight;
      }
      whole.out.write(query, sum.data, softmax.normaliser()[0]);
      whole.lse[row_of(query)] = softmax.lse(0);
    });
  }
};

}  // namespace ra::cpu
