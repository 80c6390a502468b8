/* Foveate's C API for sparse attention: each query attends to its own list of keys, and an indexer
 * chooses the lists. The conventions are those of foveate.h, with one difference: a plan keeps its
 * problem's data pointers, so other tensors take another plan.
 */
#ifndef FOVEATE_SPARSE_H
#define FOVEATE_SPARSE_H

#include "foveate/foveate.h"

#ifdef __cplusplus
extern "C" {
#endif

/* One pass of attention over lists of keys. A field without a comment is as in foveate_problem.
 *
 * `indices` is int32 or int64, (batch, len_q, lists, keep) or (tokens_q, lists, keep). Each list
 * serves heads / lists neighbouring heads, and `lists` divides kv_heads or is a multiple of it.
 * Entry n names keys n * block up to (n + 1) * block of the query's own sequence. A negative entry
 * and a key past the sequence's length are skipped, and a repeated entry counts each time. */
typedef struct foveate_sparse_problem {
  size_t struct_size;
  foveate_direction direction;
  foveate_device_type device_type;
  int32_t device_index;
  int32_t threads;

  const foveate_tensor* q;
  const foveate_tensor* k;
  const foveate_tensor* v; /* optional: without it, the values are the first dim_v columns of k */
  const foveate_tensor* indices;
  const foveate_tensor* sinks;

  const foveate_tensor* out; /* forward only */
  const foveate_tensor* lse; /* forward only, optional */
  /* Forward only, optional: fp32, shaped like indices. Each entry's share of the weights, averaged
   * over its list's heads. */
  const foveate_tensor* mass;

  const foveate_tensor* dout; /* backward takes none of forward's results */
  const foveate_tensor* dlse;
  const foveate_tensor* dq;
  const foveate_tensor* dk;
  const foveate_tensor* dv; /* without v, optional: if it is absent too, dk gets the sum of both */
  const foveate_tensor* dsinks;

  const foveate_tensor* cu_seqlens_q;
  const foveate_tensor* cu_seqlens_k;
  const foveate_tensor* seqlens_q;
  const foveate_tensor* seqlens_k;

  int64_t block; /* default 1 */
  double scale;
  double softcap;
  int32_t causal; /* also skips the listed keys after the query */
  int32_t deterministic;
  foveate_backend backend;

  /* A KV cache, in forward. Nothing is appended. */
  int32_t splits; /* at most this many parts of each list; default 0: automatic */
  const foveate_tensor* cache_seqlens;
  const foveate_tensor* cache_rows;
  const foveate_tensor* leftpad;
  const foveate_tensor* page_table;
  const foveate_tensor* k_scale;
  const foveate_tensor* v_scale;
  /* Each row of k, whose dtype is FOVEATE_FLOAT8_E4M3, holds dim_v such numbers, an fp32 factor for
   * each 128 of them, and the other dim - dim_v columns as bfloat16. There is no v. On a
   * GPU, dim_v is 512. */
  int32_t scaled_rows;
} foveate_sparse_problem;

/* An indexer and its selection. With `weights`, each KV head makes one list, and a key's score is
 * the sum over that head's query heads of weight * max(q . k, 0). Without, each query head makes
 * its own, by q . k. A block's score is the highest among its visible keys.
 *
 * A list has the entries with the highest scores, the earlier of equal ones, in ascending order and
 * then -1. Backward differentiates the scores. */
typedef struct foveate_top_keys_problem {
  size_t struct_size;
  foveate_direction direction;
  foveate_device_type device_type;
  int32_t device_index;
  int32_t threads;

  const foveate_tensor* q;       /* in forward, q and k or k alone may be FP8 */
  const foveate_tensor* k;       /* as in foveate_problem, or a cache in forward */
  const foveate_tensor* weights; /* optional: fp32, shaped like q without its last axis */
  const foveate_tensor*
      key_factors; /* optional, for an FP8 k: fp32, like k without its last axis */

  const foveate_tensor* indices; /* forward only: int32, as in foveate_sparse_problem */
  const foveate_tensor* scores;  /* forward, optional: fp32, like indices; -inf beside a -1 */
  /* int32, like indices: the key that gave each entry its score, which is the entry itself if block
   * is 1. Written by forward, where it is optional. Backward needs it. */
  const foveate_tensor* peaks;

  const foveate_tensor* dscores; /* backward only, as are the next three */
  const foveate_tensor* dq;
  const foveate_tensor* dk;
  const foveate_tensor* dweights; /* with weights */

  const foveate_tensor* cu_seqlens_q;
  const foveate_tensor* cu_seqlens_k;
  const foveate_tensor* seqlens_q;
  const foveate_tensor* seqlens_k;
  const foveate_tensor* cache_seqlens;
  const foveate_tensor* cache_rows;
  const foveate_tensor* page_table;

  /* Each key stands for `ratio` tokens, and a causal query at position p sees the first
   * (p + 1) / ratio keys. The last query is the last token. Without total_seqlens, a sequence has
   * the number of tokens nearest to len_q that makes len_k whole keys. */
  const foveate_tensor* total_seqlens; /* optional: int32 (batch), in tokens */
  int64_t ratio;                       /* default 1 */
  int64_t block;                       /* default 1 */
  int64_t always_first; /* this many of the first visible entries are kept, whatever their scores */
  int64_t always_last;  /* likewise; together at most `keep` */
  int32_t causal;       /* default 1 */
  int32_t deterministic;
  foveate_backend backend;

  /* On a GPU, forward scores as many queries at a time as this many bytes of workspace hold, and at
   * least one. Default 0: 256 MiB. */
  size_t score_bytes;
} foveate_top_keys_problem;

typedef struct foveate_sparse_plan foveate_sparse_plan;

/* These fill in the defaults. `struct_size` is the struct's sizeof. */
FOVEATE_API foveate_status foveate_sparse_problem_init(foveate_sparse_problem* problem,
                                                       size_t struct_size);
FOVEATE_API foveate_status foveate_top_keys_problem_init(foveate_top_keys_problem* problem,
                                                         size_t struct_size);

/* These validate a problem, and compile or load its kernels. The plan keeps the tensors' addresses,
 * and reads none of their data. */
FOVEATE_API foveate_status foveate_sparse_plan_create(const foveate_sparse_problem* problem,
                                                      foveate_sparse_plan** plan);
FOVEATE_API foveate_status foveate_top_keys_plan_create(const foveate_top_keys_problem* problem,
                                                        foveate_sparse_plan** plan);

/* These four are like their namesakes for a foveate_plan. */
FOVEATE_API void foveate_sparse_plan_destroy(foveate_sparse_plan* plan);
FOVEATE_API size_t foveate_sparse_plan_workspace_size(const foveate_sparse_plan* plan);
FOVEATE_API const char* foveate_sparse_plan_summary(const foveate_sparse_plan* plan);
FOVEATE_API foveate_status foveate_sparse_plan_run(const foveate_sparse_plan* plan, void* workspace,
                                                   size_t workspace_size, void* stream);

#ifdef __cplusplus
}
#endif

#endif
