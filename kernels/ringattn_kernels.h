// The C ABI of every native backend. ringattn_nn/backends/abi.py mirrors it field by field.
//
// A kernel attends a set of queries to one block of keys. It knows no rank, layout or causal flag: each query sees one
// interval of the block, or what a tile mask says. It allocates no memory that grows with the input, keeps no state
// between calls, may be called from several threads at once, and lets no C++ exception out.
#pragma once

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define RA_EXPORT __attribute__((visibility("default")))

enum { RA_ABI_VERSION = 4 };
enum { RA_MAX_TOKENS = 1 << 28, RA_MAX_BATCH = 65535, RA_MAX_HEADS = 4096 };
enum { RA_KEY_CHUNK = 128 };
enum { RA_MASK_TILE = 128, RA_MASK_WORDS = RA_MASK_TILE / 32, RA_FULL_TILE = -1 };

typedef enum { RA_FLOAT32, RA_BFLOAT16, RA_FLOAT16 } ra_dtype;
typedef enum { RA_OK, RA_BAD_ARGUMENT, RA_OUT_OF_MEMORY, RA_FAILED } ra_status;

// [batch, tokens, heads, head_dim]. Strides count elements and may be 0; head_dim has stride 1.
typedef struct {
  void* data;
  int64_t batch_stride, token_stride, head_stride;
  int64_t dtype;
} ra_tensor;

// Row i sees the columns [lo[i], hi[i]). Both bounds never decrease, and 0 <= lo <= hi <= columns.
// With no tables it is a band: lo[i] = clamp(i + lo_shift, 0, columns), and the same for hi.
typedef struct {
  const int32_t *lo, *hi;
  int64_t batch_stride;  // 0 when all batch rows share one table
  int64_t lo_shift, hi_shift;
  int64_t typical_size;  // of the tables' intervals that are not empty, or 0 if unknown. It only chooses tile sizes
} ra_intervals;

// Any mask, in tiles of RA_MASK_TILE rows and columns. Row tile t of batch row b has the entries from starts[b, t] to
// starts[b, t + 1], by rising column tile; it may have none. Bits beyond the last row or column are 0, so a tile that
// reaches there is never full. With a tile mask, the intervals are the band in which every row sees every column.
typedef struct {
  const int32_t* starts;    // [batch, row tiles + 1]; null if there is no tile mask
  const int32_t* tiles;     // [entries]: the column tile
  const int32_t* patterns;  // [entries]: RA_FULL_TILE, or an index into bits
  const uint32_t* bits;     // [patterns, RA_MASK_TILE, RA_MASK_WORDS]: column c is bit c % 32 of a row's word c / 32
  int64_t batch_stride;     // of starts; 0 when all batch rows share one mask
} ra_tile_mask;

// A good way through a tile mask. Only "hopper" reads it, and needs it with every mask; see backends/tile_schedule.py.
typedef struct {
  const int32_t* lists;  // [batch, row tiles, 4], in the order of work: a row tile, its entries' range, and its lead
  const int32_t *tiles, *patterns;  // the mask's, in any order within each row tile
  const int32_t* turns;             // [entries], if deterministic: how many earlier lists have the entry's column tile
  int64_t entry_count, pattern_count;
} ra_tile_schedule;

// score = softcap * tanh(scale * q.k / softcap) - slope * |query position - key position|
typedef struct {
  double scale;                    // any finite value
  double softcap;                  // 0 for none
  double dropout;                  // in [0, 1); drops weights after the softmax, so lse does not see it
  const float* slopes;             // [batch, heads], or null
  const float* sinks;              // [heads], or null: the lse that a forward pass starts from
  const int64_t* seed;             // one value in the tensors' memory; set when dropout > 0
  const int32_t* query_positions;  // [queries], global, may be negative; set with slopes or dropout
  const int32_t* key_positions;    // [batch, keys], likewise
  int64_t slopes_batch_stride, key_positions_batch_stride;  // 0 when all batch rows share one
} ra_scores;

// What all entry points share. No size is 0.
typedef struct {
  int64_t batch, queries, keys, heads, kv_heads, head_dim;
  int64_t value_dim;  // the head size of v, the output and their gradients. Most backends need it to equal head_dim
  int64_t group, first_head;  // local head h uses KV head (first_head + h) / group - first_head / group
  ra_tensor q, k, v;
  ra_intervals keys_of_query;
  ra_scores scores;
  void* scratch;             // ra_*_scratch_bytes() of uninitialised memory, aligned to 64 bytes, for this call alone
  void* stream;              // the CUstream or sycl::queue* to run on; null on the CPU
  int64_t device;            // the GPU's index. On the CPU, 1 allows AMX, which Linux must have granted
  int64_t threads;           // the most CPU threads to use
  int64_t beside_transfers;  // messages travel meanwhile, and on a GPU their kernels need room
} ra_block;

// Merges a block into the online softmax. A query that has seen no key has output 0, and lse -inf or its sink.
typedef struct {
  ra_block block;
  ra_tensor previous;  // fp32 output so far. Null data starts a pass: then lse is written without being read
  ra_tensor out;       // fp32 (may be `previous` itself) or the dtype of q; holds every query's output afterwards
  float* lse;          // [batch, heads, queries], natural logarithm, updated in place
  ra_tile_mask key_tiles;
  ra_tile_schedule schedule;  // of key_tiles
} ra_forward_args;

// A backward pass is ra_backward_start, ra_backward once per block, then ra_backward_finish. The first and the last
// read neither the keys nor the intervals. A masked pair adds exactly 0, even where its products overflow.
typedef struct {
  ra_block block;
  ra_intervals queries_of_key;  // the transpose of keys_of_query
  const int32_t* key_order;     // null, or [batch, chunks of RA_KEY_CHUNK keys]: a good order to work on them
  ra_tensor out, dout;          // the dtype of q
  const float* lse;             // [batch, heads, queries], over all blocks
  const float* dlse;            // the same shape, or null
  float* delta;                 // the same shape: ra_backward_start writes rowsum(out * dout) - dlse
  void* query_state;            // ra_query_state_bytes(), aligned to 64: the backend's fp32 dq, in its own order
  ra_tensor dk, dv;             // contiguous, fp32 or the dtype of q: ra_backward writes all of them, for this block
  int64_t accumulate;           // it adds to dk and dv instead, which must then be fp32
  ra_tensor dq;                 // contiguous, the dtype of q: ra_backward_finish writes it
  int64_t deterministic;        // the same bits on every run
  ra_tile_mask key_tiles, query_tiles;  // the second is the transpose of the first
  ra_tile_schedule schedule;            // of query_tiles
} ra_backward_args;

// Rows of one or two tensors, and a message that has such rows side by side. Row b * tokens + t is token t of batch row
// b. Indices are clamped, so a corrupt one cannot lead outside a tensor.
typedef struct {
  int64_t batch, tokens, heads, first_dim, second_dim;  // second_dim is 0 if there is one tensor
  int64_t count, message_rows;
  ra_tensor first, second;
  ra_tensor message;    // [1, message_rows, heads, first_dim + second_dim]
  const int32_t* rows;  // [count]. ra_gather_rows copies rows[i] to row i of the message
  const int32_t *starts,
      *order;  // ra_add_rows adds the message's rows order[starts[i] : starts[i + 1]] to rows[i], in fp32
  void* stream;
  int64_t device;
} ra_rows_args;

RA_EXPORT int32_t ra_abi_version(void);
// Why the calling thread's last call did not return RA_OK.
RA_EXPORT const char* ra_last_error(void);

RA_EXPORT int64_t ra_forward_scratch_bytes(const ra_forward_args* args);
RA_EXPORT ra_status ra_forward(const ra_forward_args* args);

RA_EXPORT int64_t ra_query_state_bytes(const ra_backward_args* args);
RA_EXPORT int64_t ra_backward_scratch_bytes(const ra_backward_args* args);  // for ra_backward; the others get none
RA_EXPORT ra_status ra_backward_start(const ra_backward_args* args);
RA_EXPORT ra_status ra_backward(const ra_backward_args* args);
RA_EXPORT ra_status ra_backward_finish(const ra_backward_args* args);

// Only "hopper" has these.
RA_EXPORT ra_status ra_gather_rows(const ra_rows_args* args);
RA_EXPORT ra_status ra_add_rows(const ra_rows_args* args);

#ifdef __cplusplus
}
#endif
