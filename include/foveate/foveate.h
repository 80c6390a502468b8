/* Foveate's C API: describe a problem, plan it, run the plan.
 *
 * Every function is thread-safe. Each struct starts with its own size and is filled by its _init
 * function, so a program keeps working when later releases append fields.
 */
#ifndef FOVEATE_FOVEATE_H
#define FOVEATE_FOVEATE_H

#include <stddef.h>
#include <stdint.h>

#define FOVEATE_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* Enumerations are stored as int32_t, so that an unknown value is an error and not undefined. */

typedef int32_t foveate_status;
enum {
  FOVEATE_OK = 0,
  FOVEATE_INVALID_ARGUMENT = 1,   /* a shape, stride, value or pointer is wrong */
  FOVEATE_INVALID_DTYPE = 2,      /* a tensor has the wrong element type */
  FOVEATE_INVALID_INDEX_DATA = 3, /* offsets or lengths held in a tensor are wrong */
  FOVEATE_UNSUPPORTED = 4,        /* a valid problem that no back end serves on this device */
  FOVEATE_UNSUPPORTED_LAYOUT = 5, /* would be served with other strides or alignment */
  FOVEATE_UNAVAILABLE = 6,        /* the driver, the compiler or the device is missing */
  FOVEATE_DEVICE_ERROR = 7,       /* the driver or the compiler reported a failure */
  FOVEATE_OUT_OF_MEMORY = 8,
  FOVEATE_INTERNAL_ERROR = 9
};

typedef int32_t foveate_dtype;
enum {
  FOVEATE_FLOAT32 = 1,
  FOVEATE_FLOAT16 = 2,
  FOVEATE_BFLOAT16 = 3,
  FOVEATE_INT32 = 4,
  FOVEATE_FLOAT8_E4M3 = 5,
  FOVEATE_BOOL = 6, /* one byte; anything but 0 is true */
  FOVEATE_INT64 = 7,
  FOVEATE_INT8 = 8,
  FOVEATE_FLOAT8_E4M3_FNUZ = 9 /* AMD MI300's: at most 240, with 0x80 for NaN and no -0 */
};

typedef int32_t foveate_device_type;
enum { FOVEATE_DEVICE_CPU = 0, FOVEATE_DEVICE_CUDA = 1 };

typedef int32_t foveate_direction;
/* The tangent pass is the derivative in forward mode. It takes backward's tensors, but reads dq,
 * dk, dv and any dbias and dsinks, and writes dout and any dlse. */
enum { FOVEATE_FORWARD = 0, FOVEATE_BACKWARD = 1, FOVEATE_TANGENT = 2 };

typedef int32_t foveate_backend;
enum {
  FOVEATE_BACKEND_AUTO = 0,
  FOVEATE_BACKEND_CPU = 1,
  FOVEATE_BACKEND_HOPPER = 2,
  FOVEATE_BACKEND_PORTABLE = 3
};

/* How tiles are handed to a GPU's thread blocks. The three forced schedules give the same bits.
 * The automatic one may also pick other kernels and splits, which round differently. */
typedef int32_t foveate_schedule;
enum {
  FOVEATE_SCHEDULE_AUTO = 0,
  FOVEATE_SCHEDULE_SINGLE_TILE = 1,
  FOVEATE_SCHEDULE_STATIC_PERSISTENT = 2,
  FOVEATE_SCHEDULE_DYNAMIC_PERSISTENT = 3
};

enum {
  FOVEATE_MAX_RANK = 4,
  FOVEATE_MAX_MERGE_PARTS = 256,
  FOVEATE_WORKSPACE_ALIGNMENT = 256,
  FOVEATE_MASK_SUMMARY_ALIGNMENT = 16
};

enum {
  FOVEATE_MAX_GRAPH_BYTES = 16384,
  FOVEATE_MAX_GRAPH_NODES = 256,
  FOVEATE_MAX_GRAPH_TENSORS = 10,
  FOVEATE_MAX_GRAPH_WORDS = 112, /* 1 for an int or a real, 2 for a long and 3 for a divisor */
  FOVEATE_MAX_GRAPH_LEARNED_LOADS = 8
};

typedef struct foveate_tensor {
  size_t struct_size;
  void* data; /* on the problem's device; may be NULL while planning, or with no elements */
  foveate_dtype dtype;
  int32_t rank;
  int64_t shape[FOVEATE_MAX_RANK];
  int64_t strides[FOVEATE_MAX_RANK]; /* in elements */
} foveate_tensor;

/* FlexAttention: an expression graph that changes each score, hides it, or both. A plan depends on
 * the graph's text, the sizes of the blocks and the lists' first two sizes, and with
 * `deterministic` on the gradients' sizes. All else may differ from run to run, and no kernel
 * depends on more than the text. Each count is one more than the highest slot that the graph names.
 */
typedef struct foveate_flex {
  size_t struct_size;
  const char* graph; /* such as "query; key; le(1, 0); keep(2)" */

  int64_t tensor_count;
  const foveate_tensor* const* tensors;
  /* Backward: for each tensor that the graph learns, its gradient, in contiguous fp32. */
  const foveate_tensor* const* gradients;
  int64_t integer_count;
  const int64_t* integers; /* on the host, as are the reals */
  int64_t real_count;
  const double* reals;

  /* With `keep` in the graph: each row of blocks lists the blocks in which that applies, and those
   * that are kept whole. Any other is hidden. Counts are int32 (batch or 1, heads or 1, rows), and
   * indices have one more axis, of any size. */
  int64_t block_size_q; /* default 128 */
  int64_t block_size_k;
  const foveate_tensor* block_counts;
  const foveate_tensor* block_indices;
  const foveate_tensor* full_block_counts; /* optional */
  const foveate_tensor* full_block_indices;
} foveate_flex;

/* One pass of softmax(scale * q k^T) v. A NULL tensor is absent.
 *
 *             dense                                packed (cu_seqlens_q and cu_seqlens_k given)
 *   q, dq     (batch, len_q, heads, dim)           (tokens_q, heads, dim)
 *   k, dk     (batch, len_k, kv_heads, dim)        (tokens_k, kv_heads, dim)
 *   v, dv     (batch, len_k, kv_heads, dim_v)      (tokens_k, kv_heads, dim_v)
 *   out, dout (batch, len_q, heads, dim_v)         (tokens_q, heads, dim_v)
 *   lse, dlse (batch, heads, len_q), fp32          (heads, tokens_q), fp32
 */
typedef struct foveate_problem {
  size_t struct_size;
  foveate_direction direction;     /* default: forward */
  foveate_device_type device_type; /* default: the CPU */
  int32_t device_index;
  int32_t threads; /* CPU threads; default 0: OpenMP's own count */

  const foveate_tensor* q;
  const foveate_tensor* k;
  const foveate_tensor* v;
  const foveate_tensor* out; /* written by forward, read by backward */
  const foveate_tensor* lse; /* likewise; optional in forward. Natural log */

  const foveate_tensor* dout; /* not in forward, like the next four */
  const foveate_tensor* dlse; /* optional */
  const foveate_tensor* dq;
  const foveate_tensor* dk;
  const foveate_tensor* dv;

  const foveate_tensor* cu_seqlens_q; /* int32 (batch + 1): the row at which each sequence starts */
  const foveate_tensor* cu_seqlens_k;
  const foveate_tensor* seqlens_q; /* int32 (batch), optional: rows in use; the rest are padding */
  const foveate_tensor* seqlens_k;

  double scale;          /* default NaN: dim^-0.5 */
  int64_t window_left;   /* inclusive; default -1: unbounded */
  int64_t window_right;  /* likewise */
  int64_t chunk;         /* a query sees only keys in its own chunk; default 0: no chunks */
  int32_t causal;        /* causal, window and chunk align the last query with the last key */
  int32_t deterministic; /* backward repeats bit for bit */

  foveate_backend backend;   /* default: the fastest that serves the problem */
  foveate_schedule schedule; /* default: chosen from the problem */

  /* Split-KV, in forward. */
  int32_t splits;          /* parts into which to cut a sequence's keys; default 0: automatic */
  int32_t batch_invariant; /* a sequence's bits don't depend on the rest of the batch */

  /* A KV cache, in forward. With cache_seqlens, k and v are (rows, capacity, kv_heads, dim), or
   * (pages, page_size, kv_heads, dim) with a page table, and q is dense or packed by cu_seqlens_q.
   * They may be FP8. Without v, the values are the first dim_v columns of k. */
  const foveate_tensor* cache_seqlens; /* int32 (batch): slots in use, or -1 to skip one */
  const foveate_tensor* cache_rows;    /* int32 (batch): the row of the cache, or of the table */
  const foveate_tensor* leftpad;       /* int32 (batch): unused slots before the first key */
  const foveate_tensor* page_table;    /* int32 (rows, pages a row) */
  const foveate_tensor* k_scale;       /* fp32 (batch or 1, kv_heads or 1): an FP8 key's factor */
  const foveate_tensor* v_scale;

  /* Written to the cache from slot cache_seqlens, and attended to. In out's dtype, and dense
   * (batch, len_new, kv_heads, dim), or (tokens_new, kv_heads, dim) with cu_seqlens_new. */
  const foveate_tensor* k_new;
  const foveate_tensor* v_new;
  const foveate_tensor* cu_seqlens_new;
  const foveate_tensor* rotary_cos; /* (positions, rotated dims / 2), q's dtype or fp32 */
  const foveate_tensor* rotary_sin;
  const foveate_tensor* rotary_positions; /* int32 (batch): the first; default cache_seqlens */
  int32_t rotary_interleaved;             /* pairs are (2t, 2t + 1), not (t, t + rotated / 2) */

  /* The order is scale, softcap, ALiBi and bias, mask, softmax, dropout. mask and bias are
   * (batch or 1, heads or kv_heads or 1, len_q or 1, len_k or 1), and are indexed by position
   * within the sequence. */
  double softcap;                     /* x becomes softcap * tanh(x / softcap); default 0: none */
  const foveate_tensor* alibi_slopes; /* fp32 (batch or 1, heads) */
  const foveate_tensor* bias;         /* q's dtype or fp32; the lowest finite value hides a key */
  const foveate_tensor* mask;         /* bool; true keeps */
  const void* mask_summary;           /* optional: what foveate_mask_summarize made of mask */
  const foveate_tensor* sinks;        /* fp32 (heads): one more logit in each row's sum */
  double dropout;                     /* the rate, in [0, 1); rounded to a multiple of 2^-16 */
  const int64_t* dropout_state;       /* on the device: seed, then offset */

  const foveate_tensor* dbias;  /* backward, optional: shaped like bias */
  const foveate_tensor* dsinks; /* likewise */
  /* Forward, optional, needs lse: (batch, heads, len_q, len_k) in q's dtype. The softmax's
   * weights, with the sign bit set where dropout dropped one. */
  const foveate_tensor* weights;

  /* A dynamic mask: of the keys that it could see, each query keeps the `keep` with the highest
   * key_scores, the later of equal ones, and adds those scores to its logits after the softcap.
   * It goes with causal, scale, softcap and lengths, and with no other rule and no cache. */
  int64_t keep;                     /* at least 1 with key_scores; default 0 */
  const foveate_tensor* key_scores; /* fp32 (batch, kv_heads, len_k), or (kv_heads, tokens_k) */
  const foveate_tensor* key_mask;   /* optional: bool (batch or 1, len_k); false leaves a key out */
  const foveate_tensor* dkey_scores; /* backward, optional: shaped like key_scores */

  /* FP8 inputs, in forward: q, k and v are all FP8, and stand for their products with q_scale,
   * k_scale and v_scale. out is bfloat16. They go with scale, causal, window, chunk, softcap,
   * alibi_slopes, sinks and lengths, and with no other rule. Only with a cache do they take forced
   * splits and tail_mask; k_new and v_new are then bfloat16, and nothing can be rotated. */
  const foveate_tensor* q_scale; /* optional: shaped like k_scale */

  /* What rounding takes from out and lse. Forward writes them and backward reads them. Give both to
   * both passes, on one device. Results that are merged from several calls have no state. */
  const foveate_tensor* out_residual;  /* int8, shaped like out, if that has 16 bits */
  const foveate_tensor* softmax_state; /* fp32, shaped like lse with a last axis of 2; needs lse */

  /* With a cache, optional: bool (batch or 1, len_q, len_q), a mask over each sequence's last len_q
   * keys, such as a tree of guessed tokens. When packed, any len_q that holds the longest. */
  const foveate_tensor* tail_mask;

  /* With a cache and packed q, a hint: the most queries in one sequence. A wrong one costs only
   * time. Default 0: unknown. */
  int64_t max_seqlen_q;

  /* With a cache: the run takes the division of its work from step_schedule, which
   * foveate_plan_fill_step_schedule wrote. All the layers of a step can share one. */
  int32_t scheduled;
  void* step_schedule; /* on the device, aligned like a workspace; a run only reads it */
  size_t step_schedule_size;

  /* With a cache, optional: the queries' last columns, shaped like q but for their number. q then
   * has only the first ones, on a GPU a multiple of 8, and dim is the sum. Not with rotary_cos. */
  const foveate_tensor* q_rope;

  /* With a cache that holds only some of each sequence's keys, as under context parallelism. Its
   * key j stands at position j * key_stride + key_offset, and query i at total - len_q + i, which
   * is what `causal` then compares. It takes no window, chunk, ALiBi, mask, bias or append. */
  const foveate_tensor* total_seqlens; /* int32 (batch): the keys in all the caches together */
  int64_t key_stride;                  /* default 0, which means 1 */
  int64_t key_offset;

  /* Forward, optional, not with a cache or a dynamic mask: shaped like lse. Each row's largest
   * logit of a visible key, after every rule, or -inf if there is none. */
  const foveate_tensor* max_scores;

  /* Optional. It goes with scale, causal, window, chunk, sinks, dropout, splits and max_scores, on
   * dense tensors without lengths, and with no other rule. It has no tangent pass. */
  const foveate_flex* flex;
} foveate_problem;

/* Joins the results of attention over disjoint sets of keys into the result over all of them.
 * Every out is dense or packed as in foveate_problem, with one shape, and every LSE is fp32. The
 * parts share a dtype, which the result need not have. A row of a part whose LSE is infinite counts
 * for nothing, whatever its out holds. */
typedef struct foveate_merge_problem {
  size_t struct_size;
  foveate_direction direction;     /* default: forward */
  foveate_device_type device_type; /* default: the CPU */
  int32_t device_index;
  int32_t threads;

  int64_t parts; /* the length of each array; from 1 to FOVEATE_MAX_MERGE_PARTS */
  const foveate_tensor* const* outs;
  const foveate_tensor* const* lses;

  const foveate_tensor* out; /* forward only */
  const foveate_tensor* lse; /* forward only, optional */

  const foveate_tensor* dout;         /* backward only, as are the rest */
  const foveate_tensor* dlse;         /* optional */
  const foveate_tensor* const* douts; /* written, in the parts' dtype */
  const foveate_tensor* const* dlses; /* written */

  /* Forward only, optional: see foveate_problem. Each has the shape and strides of its out. */
  const foveate_tensor* const* out_residuals;
  const foveate_tensor* out_residual; /* written */
} foveate_merge_problem;

typedef struct foveate_plan foveate_plan;

/* The library's version, as "major.minor.patch". */
FOVEATE_API const char* foveate_version(void);

/* Why this thread's latest failed call failed. Valid until its next failure. */
FOVEATE_API const char* foveate_last_error(void);

/* Describes a contiguous tensor; change `strides` afterwards for any other layout.
 * `struct_size` is sizeof(foveate_tensor). */
FOVEATE_API foveate_status foveate_tensor_init(foveate_tensor* tensor, size_t struct_size,
                                               void* data, foveate_dtype dtype, int32_t rank,
                                               const int64_t* shape);

/* Fills in the defaults. `struct_size` is sizeof(foveate_problem). */
FOVEATE_API foveate_status foveate_problem_init(foveate_problem* problem, size_t struct_size);

/* Validates a problem, chooses a back end, and compiles or loads its kernels. Data pointers are
 * not used, except that a plan knows whether mask_summary is NULL, and on a GPU whether a cache
 * starts off a 16-byte line. Plans are cached, so asking again for the same problem is cheap. */
FOVEATE_API foveate_status foveate_plan_create(const foveate_problem* problem, foveate_plan** plan);

/* Compiles or loads every kernel of the problem's variant, as a manifest means it. Planning a
 * problem that differs only in its sizes then waits for no compiler. Data pointers are used as in
 * foveate_plan_create. */
FOVEATE_API foveate_status foveate_warm_up(const foveate_problem* problem);

/* Accepts NULL. Work that the plan has queued or captured stays valid. */
FOVEATE_API void foveate_plan_destroy(foveate_plan* plan);

/* Bytes of scratch memory that a run needs, on the problem's device. Often 0. */
FOVEATE_API size_t foveate_plan_workspace_size(const foveate_plan* plan);

/* The most parts into which a run may cut a sequence's keys; 1 if it cuts none. */
FOVEATE_API int32_t foveate_plan_splits(const foveate_plan* plan);

/* One line for people: the back end, kernels and schedule. Lives as long as the plan. */
FOVEATE_API const char* foveate_plan_summary(const foveate_plan* plan);

/* Runs `problem`, which must equal the planned one in all but its data pointers.
 *
 * The workspace may hold anything, is aligned to FOVEATE_WORKSPACE_ALIGNMENT bytes, and belongs to
 * this run until it ends. `stream` is a CUstream or cudaStream_t, and NULL on the CPU. On a GPU
 * the call only queues work, and can be captured in a CUDA graph. */
FOVEATE_API foveate_status foveate_plan_run(const foveate_plan* plan,
                                            const foveate_problem* problem, void* workspace,
                                            size_t workspace_size, void* stream);

/* Bytes that step_schedule needs. They depend on the number of sequences and on the layer, but not
 * on the number of tokens or the cache's capacity. 0 if the problem isn't `scheduled`, or its back
 * end needs no schedule. */
FOVEATE_API size_t foveate_plan_step_schedule_size(const foveate_plan* plan);

/* Writes the step_schedule of `problem`, which is `scheduled`, and is as in foveate_plan_run. Only
 * its int32 tensors are read, so the others' data may be NULL. On a GPU the call only queues work,
 * and can be captured in a CUDA graph. */
FOVEATE_API foveate_status foveate_plan_fill_step_schedule(const foveate_plan* plan,
                                                           const foveate_problem* problem,
                                                           void* stream);

/* Bytes that the summary of a mask takes. The mask has rank 4; its data is not used. */
FOVEATE_API foveate_status foveate_mask_summary_size(const foveate_tensor* mask, size_t* size);

/* Writes the summary that a problem with this mask would otherwise make in each run. `summary` is
 * on the mask's device, aligned to FOVEATE_MASK_SUMMARY_ALIGNMENT bytes. The device, `threads` and
 * `stream` are as in a problem and its run. */
FOVEATE_API foveate_status foveate_mask_summarize(const foveate_tensor* mask,
                                                  foveate_device_type device_type,
                                                  int32_t device_index, int32_t threads,
                                                  void* summary, size_t summary_size, void* stream);

/* Fills in the defaults. `struct_size` is sizeof(foveate_merge_problem). */
FOVEATE_API foveate_status foveate_merge_problem_init(foveate_merge_problem* problem,
                                                      size_t struct_size);

/* Needs no plan and no workspace. `stream` is as in foveate_plan_run. */
FOVEATE_API foveate_status foveate_merge(const foveate_merge_problem* problem, void* stream);

/* Fills in the defaults. `struct_size` is sizeof(foveate_flex). */
FOVEATE_API foveate_status foveate_flex_init(foveate_flex* flex, size_t struct_size);

/* Evaluates the graph's `keep` everywhere, and writes for each block 0 if it hides all the scores,
 * 2 if it keeps them all, and otherwise 1. A block that overhangs the lengths never gets 2.
 * `states` is contiguous int8 (batch, heads, rows, columns). The lists are not used. The device,
 * `threads` and `stream` are as in a problem and its run. */
FOVEATE_API foveate_status foveate_classify_blocks(const foveate_flex* flex, int64_t len_q,
                                                   int64_t len_k, const foveate_tensor* states,
                                                   foveate_device_type device_type,
                                                   int32_t device_index, int32_t threads,
                                                   void* stream);

/* Empties the plan cache. Plans that the caller holds stay valid. */
FOVEATE_API void foveate_plan_cache_clear(void);

/* Adds a folder in which to look for NVRTC, should the system's search path not have it. */
FOVEATE_API foveate_status foveate_add_library_folder(const char* folder);

/* A JSON report of the devices, back ends, compiler and kernel cache, with the cause of anything
 * that is missing. Loads the driver. `*json` is valid until this thread's next call of it. */
FOVEATE_API foveate_status foveate_system_report(const char** json);

/* For benchmarks: one sample, taking some milliseconds, of the CPU's peak arithmetic rate with the
 * instructions that serve `dtype`, and of its bandwidth in reading the `bytes` at `memory`.
 * `threads` is as in a problem. */
FOVEATE_API foveate_status foveate_measure_cpu(foveate_dtype dtype, int32_t threads,
                                               const void* memory, size_t bytes,
                                               double* flop_per_second, double* bytes_per_second);

#ifdef __cplusplus
}
#endif

#endif
