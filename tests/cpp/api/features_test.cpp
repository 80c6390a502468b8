// Validation and planning of caches, masks, biases and the other score rules.
#include <cmath>

#include "api/checked_plan.hpp"
#include "api/support.hpp"
#include "problem/validate.hpp"

namespace foveate::support {
namespace {

using enum Operand;
using Shape = std::vector<std::int64_t>;

void cache(Sample& s) { s.set(kCacheSeqlens, {2}); }

void append(Sample& s) {
  cache(s);
  s.set(kKNew, {2, 1, 2, 8});
  s.set(kVNew, {2, 1, 2, 6});
}

void rotary(Sample& s) {
  append(s);
  s.set(kRotaryCos, {5, 4});
  s.set(kRotarySin, {5, 4});
}

void fp8(Sample& s) {
  cache(s);
  s.tensors[kK].dtype = s.tensors[kV].dtype = FOVEATE_FLOAT8_E4M3;
}

void fp8_inputs(Sample& s) {
  for (const Operand input : {kQ, kK, kV}) s.tensors[input].dtype = FOVEATE_FLOAT8_E4M3;
  s.tensors[kOut].dtype = FOVEATE_BFLOAT16;
  s.set(kQScale, {2, 1});
  s.set(kKScale, {1, 2});
}

void paged(Sample& s) {
  cache(s);
  s.set(kK, {7, 3, 2, 8});
  s.set(kV, {7, 3, 2, 6});
  s.set(kPageTable, {2, 4});
}

void latent(Sample& s) {
  cache(s);
  s.problem.v = nullptr;
}

void bias_gradient(Sample& s) {
  s.make_backward();
  s.set(kBias, {1, 4, 3, 5});
  s.set(kDbias, {1, 4, 3, 5});
}

void weights(Sample& s) {
  s.set(kLse, {2, 4, 3});
  s.set(kWeights, {2, 4, 3, 5});
}

void dynamic_mask(Sample& s) {
  s.set(kKeyScores, {2, 2, 5});
  s.problem.keep = 3;
}

void plain(Sample& /*s*/) {}
void packed(Sample& s) { s.make_packed(); }
void backward(Sample& s) { s.make_backward(); }

using Form = void (*)(Sample&);

void expect_refused(Form form, const char* message, const std::function<void(Sample&)>& spoil,
                    foveate_status status = FOVEATE_INVALID_ARGUMENT) {
  Sample sample;
  form(sample);
  EXPECT_NO_THROW(validate(sample.description())) << message;
  spoil(sample);
  EXPECT_TRUE(fails([&] { validate(sample.description()); }, status, message)) << message;
}

TEST(Features, RefuseBadOptions) {
  expect_refused(plain, "softcap is -1", [](Sample& s) { s.problem.softcap = -1; });
  expect_refused(plain, "softcap is nan", [](Sample& s) { s.problem.softcap = NAN; });
  expect_refused(plain, "softcap is 1e-50", [](Sample& s) { s.problem.softcap = 1e-50; });
  expect_refused(plain, "dropout is 1,", [](Sample& s) { s.problem.dropout = 1; });
  expect_refused(plain, "dropout is nan", [](Sample& s) { s.problem.dropout = NAN; });
  expect_refused(cache, "be 0 with cache_seqlens", [](Sample& s) { s.problem.dropout = 0.1; });
  expect_refused(plain, "splits is -1", [](Sample& s) { s.problem.splits = -1; });
  expect_refused(backward, "splits is 2", [](Sample& s) { s.problem.splits = 2; });
  expect_refused(backward, "batch_invariant is", [](Sample& s) { s.problem.batch_invariant = 1; });
  expect_refused(plain, "mask_summary needs it", [](Sample& s) { s.problem.mask_summary = &s; });
}

TEST(Features, RefuseWhatADynamicMaskWouldIgnore) {
  expect_refused(plain, "0 without key_scores", [](Sample& s) { s.problem.keep = 1; });
  expect_refused(dynamic_mask, "keep is 0", [](Sample& s) { s.problem.keep = 0; });
  expect_refused(dynamic_mask, "a window is given", [](Sample& s) { s.problem.window_left = 2; });
  expect_refused(dynamic_mask, "chunk is given", [](Sample& s) { s.problem.chunk = 2; });
  expect_refused(dynamic_mask, "dropout is given", [](Sample& s) { s.problem.dropout = 0.1; });
  expect_refused(dynamic_mask, "splits is given", [](Sample& s) { s.problem.splits = 2; });
}

TEST(Features, RefuseOperandsThatMakeNoSense) {
  struct Case {
    Form form;
    Operand operand;
    Shape shape;  // empty: the operand is taken away
    const char* message;
  };
  for (const Case& given : std::initializer_list<Case>{
           {plain, kCacheRows, {2}, "cache_seqlens is missing, but cache_rows needs it"},
           {plain, kLeftpad, {2}, "leftpad needs it"},
           {paged, kCacheSeqlens, {}, "page_table needs it"},
           {append, kCacheSeqlens, {}, "k_new needs it"},
           {append, kVNew, {}, "v_new is missing"},
           {append, kKNew, {}, "k_new is missing"},
           {append, kV, {}, "v is missing, but v_new needs it"},
           {cache, kCuSeqlensNew, {3}, "cu_seqlens_new needs it"},
           {rotary, kRotarySin, {}, "rotary_sin is missing"},
           {rotary, kRotaryCos, {}, "rotary_cos is missing"},
           {append, kRotaryPositions, {2}, "rotary_positions needs it"},
           {cache, kKScale, {1, 1}, "needs an FP8 cache"},
           {cache, kSeqlensK, {2}, "seqlens_k is given, but it can't be used with cache_seqlens"},
           {cache, kCuSeqlensK, {3}, "cu_seqlens_k is given"},
           {weights, kCacheSeqlens, {2}, "weights is given"},
           {weights, kLse, {}, "lse is missing, but weights needs it"},
           {backward, kCacheSeqlens, {2}, "the backward pass has no use"},
           {backward, kDsinks, {4}, "sinks is missing"},
           {bias_gradient, kBias, {}, "bias is missing"},
           {cache, kK, {3, 5, 2, 8}, "(batch, capacity, kv_heads, dim), but batch must be 2"},
           {cache, kCuSeqlensQ, {3}, "since cu_seqlens_q is given"},
           {paged, kPageTable, {3, 4}, "batch must be 2 to match q"},
           {paged, kK, {7, 0, 2, 8}, "page_size must be at least 1"},
           {paged, kV, {6, 3, 2, 6}, "pages must be 7 to match k"},
           {latent, kOut, {2, 3, 4, 9}, "at most the 8 columns of k"},
           {append, kVNew, {2, 2, 2, 6}, "len_new must be 1 to match k_new"},
           {append, kKNew, {2, 2, 8}, "unless cu_seqlens_new is given"},
           {rotary, kRotarySin, {6, 4}, "positions must be 5 to match rotary_cos"},
           {fp8, kVScale, {2, 4}, "kv_heads must be 2 to match k, or 1"},
           {plain, kAlibiSlopes, {3, 4}, "batch must be 2 to match q, or 1"},
           {plain, kSinks, {2}, "heads must be 4"},
           {plain, kMask, {1, 3, 1, 1}, "heads must be 4 to match q, 2 to match k, or 1"},
           {plain, kMask, {1, 1, 2, 5}, "len_q must be 3 to match q, or 1"},
           {plain, kBias, {1, 1, 3, 6}, "len_k must be 5 to match k, or 1"},
           {packed, kBias, {1, 1, 2'000'000'000, 6}, "len_q must be at most"},
           {bias_gradient, kDbias, {2, 4, 3, 5}, "must be (1, 4, 3, 5) to match bias"},
           {plain, kKeyMask, {2, 5}, "key_scores is missing, but key_mask needs it"},
           {dynamic_mask, kKeyScores, {2, 4, 5}, "kv_heads must be 2 to match k"},
           {dynamic_mask, kSinks, {4}, "sinks is given, but it can't be used with key_scores"},
           {dynamic_mask, kCacheSeqlens, {2}, "cache_seqlens is given"},
           {weights, kWeights, {2, 4, 3, 1}, "len_k must be 5"}}) {
    expect_refused(given.form, given.message, [&](Sample& s) {
      if (given.shape.empty()) {
        s.problem.*spec_of(given.operand).field = nullptr;
      } else {
        s.set(given.operand, given.shape);
      }
    });
  }
  expect_refused(rotary, "rotary_cos has 5 columns", [](Sample& s) {
    s.tensors[kRotaryCos].shape[1] = s.tensors[kRotarySin].shape[1] = 5;
  });
  expect_refused(append, "must not overlap", [](Sample& s) { s.tensors[kV].strides[0] = 0; });
}

TEST(Features, RefuseWhatTheLargestScoresAndTangentsLack) {
  const auto ask = [](Sample& s) { s.set(kMaxScores, {2, 4, 3}); };
  expect_refused(cache, "max_scores is given, but it can't be used with cache_seqlens", ask);
  expect_refused(dynamic_mask, "max_scores is given", ask);
  expect_refused(backward, "the backward pass has no use for it", ask);
  expect_refused(backward, "dq is missing, but the tangent pass needs it", [](Sample& s) {
    s.problem.direction = FOVEATE_TANGENT;
    s.problem.dq = nullptr;
  });
}

TEST(Features, RefuseWhatFp8InputsLack) {
  const auto expect = [](const char* message, Form spoil) {
    expect_refused(fp8_inputs, message, spoil, FOVEATE_UNSUPPORTED);
  };
  expect("FP8 inputs can't be used with the backward pass", backward);
  expect("with rotary_cos", rotary);
  expect("with key_scores", dynamic_mask);
  expect("with weights", weights);
  expect("with splits above 1", [](Sample& s) { s.problem.splits = 2; });
}

TEST(Features, RefuseWrongDtypes) {
  const auto expect = [](Form form, Operand operand, foveate_dtype dtype, const char* message) {
    expect_refused(
        form, message, [=](Sample& s) { s.tensors[operand].dtype = dtype; }, FOVEATE_INVALID_DTYPE);
  };
  expect(plain, kK, FOVEATE_FLOAT8_E4M3, "k has dtype float8_e4m3");
  expect(plain, kQ, FOVEATE_FLOAT8_E4M3, "must be float8_e4m3 to match q");
  expect(fp8_inputs, kV, FOVEATE_BFLOAT16, "must be float8_e4m3 to match k");
  expect(fp8_inputs, kOut, FOVEATE_FLOAT8_E4M3, "must be bfloat16 with FP8 inputs");
  expect(fp8_inputs, kQScale, FOVEATE_BFLOAT16, "q_scale has dtype bfloat16");
  expect(fp8, kV, FOVEATE_FLOAT32, "must be float8_e4m3 to match k");
  expect(cache, kK, FOVEATE_FLOAT16, "to match q, or float8_e4m3");
  expect(cache, kCacheSeqlens, FOVEATE_INT64, "has dtype int64, but it must be int32");
  expect(append, kKNew, FOVEATE_FLOAT8_E4M3, "k_new has dtype");
  expect(rotary, kRotarySin, FOVEATE_FLOAT16, "to match rotary_cos");
  expect(bias_gradient, kBias, FOVEATE_BOOL, "to match q, or float32");
  expect(bias_gradient, kDbias, FOVEATE_FLOAT16, "to match bias");
}

TEST(Features, DescribeAPagedCache) {
  Sample sample;
  paged(sample);
  sample.set(kPageTable, {9, 4});
  sample.set(kCacheRows, {2});
  sample.problem.v = nullptr;
  Buffers buffers;
  const Problem problem = validate(describe(&sample.problem, buffers));
  const rules::Pages pages = pages_of(problem, buffers);
  EXPECT_EQ((Shape{problem.rows_k, problem.value_dim, batch_of(problem, buffers).cache.entries}),
            (Shape{12, 6, 9}));
  EXPECT_EQ((Shape{pages.row_stride, pages.column_stride, pages.size, pages.count}),
            (Shape{4, 1, 3, 7}));
}

TEST(Features, BroadcastAndLimitTheLengths) {
  Sample sample;
  sample.make_packed();
  sample.set(kMask, {2, 1, 1, 7});
  sample.set(kBias, {1, 2, 3, 9});
  sample.set(kAlibiSlopes, {1, 4});
  Buffers buffers;
  const Problem problem = validate(describe(&sample.problem, buffers));
  const auto plane = [&](Operand operand) {
    const rules::BroadcastView p = broadcast_view_of(problem, buffers, operand);
    return Shape{p.batch_stride, p.head_stride, p.query_stride, p.key_stride, p.heads_an_entry};
  };
  EXPECT_EQ(plane(kMask), (Shape{7, 0, 0, 1, 4}));
  EXPECT_EQ(plane(kBias), (Shape{0, 27, 9, 1, 2}));
  EXPECT_EQ(plane(kAlibiSlopes), (Shape{0, 1, 0, 0, 1}));
  EXPECT_FALSE(broadcast_view_of(problem, buffers, kSinks).given());
  const rules::MaskSummary summary = mask_summary_of(problem, nullptr);
  EXPECT_EQ((Shape{summary.batch, summary.heads, summary.queries, summary.keys}),
            (Shape{2, 1, 1, 7}));
  const rules::Batch batch = batch_of(problem, buffers);
  EXPECT_EQ((Shape{batch.q.longest, batch.k.longest}), (Shape{3, 7}));
}

TEST(Features, RoundTheDropoutRate) {
  for (const auto& [rate, steps] : {std::pair(1e-9, 0U), {0.1, 6554U}, {1 - 1e-9, 65535U}}) {
    Sample sample;
    sample.problem.dropout = rate;
    EXPECT_EQ(validate(sample.description()).dropped_steps, steps);
  }
}

std::unique_ptr<Plan> idle_plan(const Problem& /*problem*/, const gpu::DeviceInfo& /*device*/) {
  return std::make_unique<ScriptedPlan>(0, [](const Buffers&) {});
}

void plan_and_run(const Sample& sample, Features features) {
  const Backend backend{"partial", 1, FOVEATE_DEVICE_CPU, always_supports, idle_plan, features};
  const std::array backends{&backend};
  CheckedPlan(sample.description(), backends).run(&sample.problem, nullptr, 0, nullptr);
}

TEST(Features, ReachOnlyBackendsThatDeclareThem) {
  using enum Feature;
  const auto expect = [](Form form, const std::string& names, Features features) {
    Sample sample;
    form(sample);
    EXPECT_TRUE(fails([&] { plan_and_run(sample, {}); }, FOVEATE_UNSUPPORTED,
                      "partial: it doesn't support " + names));
    EXPECT_NO_THROW(plan_and_run(sample, features)) << names;
  };
  expect(rotary, "a KV cache, k_new, rotary embedding", {kCache, kAppend, kRotary});
  expect(paged, "a KV cache, page_table", {kCache, kPaging});
  expect(fp8, "a KV cache, an FP8 cache", {kCache, kFp8});
  expect(fp8_inputs, "FP8 inputs", {kFp8Inputs});
  expect(latent, "a KV cache, a cache without v", {kCache, kValuesInKeys});
  expect(bias_gradient, "bias, dbias", {Feature::kBias, kBiasGradient});
  expect(weights, "weights", {Feature::kWeights});
  expect([](Sample& s) { s.problem.splits = 2; }, "splits", {kSplits});
  expect([](Sample& s) { s.problem.batch_invariant = 1; }, "batch_invariant", {kBatchInvariance});
  expect([](Sample& s) { s.problem.softcap = 2; }, "softcap", {kSoftcap});
  expect([](Sample& s) { s.set(kAlibiSlopes, {1, 4}); }, "alibi_slopes", {kAlibi});
  expect([](Sample& s) { s.set(Operand::kMask, {1, 1, 1, 1}); }, "mask", {kMask});
  expect([](Sample& s) { s.set(Operand::kSinks, {4}); }, "sinks", {kSinks});
}

TEST(Features, HaveTheirPointersCheckedInEachRun) {
  alignas(16) const std::array<std::int64_t, 2> state{};
  Sample sample;
  const auto expect = [&](foveate_status status, const char* message) {
    const Features features{Feature::kMask, Feature::kDropout};
    EXPECT_TRUE(fails([&] { plan_and_run(sample, features); }, status, message));
  };
  sample.problem.dropout = 0.5;
  EXPECT_TRUE(fails([&] { plan_and_run(sample, {}); }, FOVEATE_UNSUPPORTED, "support dropout"));
  expect(FOVEATE_INVALID_ARGUMENT, "dropout_state must not be NULL");
  sample.problem.dropout_state = state.data();
  sample.set(kMask, {1, 1, 1, 1});
  sample.problem.mask_summary = &state[1];
  expect(FOVEATE_INVALID_ARGUMENT, "mask_summary is at address");
}

}  // namespace
}  // namespace foveate::support
