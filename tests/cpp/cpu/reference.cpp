#include "cpu/reference.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "rules/dropout.hpp"

namespace foveate::cpu::test {
namespace {

bool visible(const rules::Band& band, Lengths lengths, i64 query, i64 key) {
  const i64 position = query + lengths.k - lengths.q;
  if (key < position - band.left || key > position + band.right) return false;
  return band.chunk == 0 || (position >= 0 && position / band.chunk == key / band.chunk);
}

// One sequence of one tensor.
struct Block {
  std::vector<double> values;
  i64 heads;
  i64 width;

  double* row(i64 position, i64 head) { return &values[(position * heads + head) * width]; }
  Block zeros() const { return {std::vector<double>(values.size()), heads, width}; }
  void append_to(std::vector<double>& all) const {
    all.insert(all.end(), values.begin(), values.end());
  }
};

double dot(const double* a, const double* b, i64 width) {
  return std::inner_product(a, a + width, b, 0.0);
}

void add_scaled(double* to, double factor, const double* from, i64 width) {
  for (i64 i = 0; i < width; ++i) to[i] += factor * from[i];
}

class OneSequence {
 public:
  OneSequence(const Case& given, int sequence)
      : given_(&given),
        sequence_(sequence),
        spec_(given.spec()),
        lengths_(spec_.sequences[sequence]),
        q_{given.values(Operand::kQ, sequence), spec_.heads, spec_.head_dim},
        k_{given.values(Operand::kK, sequence), spec_.kv_heads, spec_.head_dim},
        v_{given.values(Operand::kV, sequence), spec_.kv_heads, spec_.value_dim},
        out_{given.values(Operand::kOut, sequence), spec_.heads, spec_.value_dim},
        dout_{given.values(Operand::kDout, sequence), spec_.heads, spec_.value_dim},
        lse_{given.values(Operand::kLse, sequence), spec_.heads, 1},
        dlse_{given.values(Operand::kDlse, sequence), spec_.heads, 1} {}

  void forward(Expected& expected) {
    Block out = out_.zeros();
    Block lse = lse_.zeros();
    for (int i = 0; i < lengths_.q; ++i) {
      for (int head = 0; head < spec_.heads; ++head) {
        const std::vector<double> row = logits(i, head);
        const double sink = entry(Operand::kSinks, 0, head, 0, -kInfinity);
        const double top = row.empty() ? sink : std::max(sink, std::ranges::max(row));
        *lse.row(i, head) = -kInfinity;
        if (top == -kInfinity) continue;
        double sum = std::exp(sink - top);
        for (const double logit : row) sum += std::exp(logit - top);
        *lse.row(i, head) = top + std::log(sum);
        for (int j = 0; j < lengths_.k; ++j) {
          if (row[j] == -kInfinity) continue;
          const double weight = std::exp(row[j] - top) / sum;
          const double factor = dropout_factor(i, head, j);
          add_scaled(out.row(i, head), weight * factor, v_.row(j, kv(head)), v_.width);
          if (double* place = result(Operand::kWeights, expected.weights, i, head, j)) {
            *place = factor == 0 ? -weight : weight;
          }
        }
      }
    }
    out.append_to(expected.out);
    lse.append_to(expected.lse);
  }

  void backward(Expected& expected) {
    Block dq = q_.zeros();
    Block dk = k_.zeros();
    Block dv = v_.zeros();
    for (int i = 0; i < lengths_.q; ++i) {
      for (int head = 0; head < spec_.heads; ++head) {
        if (std::isinf(*lse_.row(i, head))) continue;
        const std::vector<double> row = logits(i, head);
        const double* dout = dout_.row(i, head);
        const double delta = dot(dout, out_.row(i, head), v_.width) - *dlse_.row(i, head);
        if (double* place = result(Operand::kDsinks, expected.dsinks, 0, head, 0)) {
          *place -= std::exp(entry(Operand::kSinks, 0, head, 0, 0) - *lse_.row(i, head)) * delta;
        }
        for (int j = 0; j < lengths_.k; ++j) {
          if (row[j] == -kInfinity) continue;
          const double weight = std::exp(row[j] - *lse_.row(i, head));
          const double factor = dropout_factor(i, head, j);
          const double dlogit =
              weight * (factor * dot(dout, v_.row(j, kv(head)), v_.width) - delta);
          const double ddot = dlogit * capped(i, head, j).slope * spec_.scale;
          if (double* place = result(Operand::kDbias, expected.dbias, i, head, j)) {
            *place += dlogit;
            *result(Operand::kDbias, expected.dbias_magnitudes, i, head, j) += std::abs(dlogit);
          }
          add_scaled(dv.row(j, kv(head)), weight * factor, dout, v_.width);
          add_scaled(dk.row(j, kv(head)), ddot, q_.row(i, head), k_.width);
          add_scaled(dq.row(i, head), ddot, k_.row(j, kv(head)), k_.width);
        }
      }
    }
    dq.append_to(expected.dq);
    dk.append_to(expected.dk);
    dv.append_to(expected.dv);
  }

 private:
  int kv(int head) const { return head / (spec_.heads / spec_.kv_heads); }

  double entry(Operand operand, int query, int head, int key, double otherwise) const {
    const Grid& grid = given_->grid(operand);
    if (!grid.given()) return otherwise;
    return grid.get(grid.shared({sequence_, query, head, key}, spec_.heads));
  }

  // Null if the case lacks the operand.
  double* result(Operand operand, std::vector<double>& all, int query, int head, int key) const {
    const Grid& grid = given_->grid(operand);
    if (!grid.given()) return nullptr;
    return &all[grid.offset_of(grid.shared({sequence_, query, head, key}, spec_.heads))];
  }

  double dropout_factor(int query, int head, int key) const {
    const rules::Dropout dropout{given_->problem().dropped_steps, kDropoutState.data()};
    if (!dropout.active()) return 1;
    const auto drawn = rules::Dropout::draw(dropout.stream(sequence_, head), query, key);
    return dropout.keeps(drawn, query, key) ? 1 / (1 - dropout.dropped_steps * 0x1p-16) : 0;
  }

  struct Capped {
    double value;
    double slope;
  };

  Capped capped(int query, int head, int key) {
    const double scaled = spec_.scale * dot(q_.row(query, head), k_.row(key, kv(head)), k_.width);
    const double cap = given_->problem().scores.softcap;
    if (cap == 0) return {scaled, 1};
    return {cap * std::tanh(scaled / cap), std::pow(std::cosh(scaled / cap), -2)};
  }

  std::vector<double> logits(int query, int head) {
    const double lowest_bias = -Format(given_->grid(Operand::kBias).layout().dtype).largest();
    std::vector<double> row(lengths_.k, -kInfinity);
    for (int key = 0; key < lengths_.k; ++key) {
      if (!visible(spec_.band, lengths_, query, key)) continue;
      if (entry(Operand::kMask, query, head, key, 1) == 0) continue;
      const double bias = entry(Operand::kBias, query, head, key, 0);
      if (bias <= lowest_bias) continue;
      const int distance = std::abs(query + lengths_.k - lengths_.q - key);
      row[key] = capped(query, head, key).value + bias -
                 entry(Operand::kAlibiSlopes, 0, head, 0, 0) * distance;
    }
    return row;
  }

  const Case* given_;
  int sequence_;
  Spec spec_;
  Lengths lengths_;
  Block q_, k_, v_, out_, dout_, lse_, dlse_;
};

}  // namespace

Expected reference_forward(const Case& given) {
  Expected expected;
  expected.weights.resize(given.grid(Operand::kWeights).bytes().size());
  for (int i = 0; i < std::ssize(given.spec().sequences); ++i) {
    OneSequence(given, i).forward(expected);
  }
  return expected;
}

Expected reference_backward(const Case& given) {
  Expected expected;
  expected.dbias.resize(given.grid(Operand::kDbias).bytes().size());
  expected.dbias_magnitudes = expected.dbias;
  expected.dsinks.resize(given.grid(Operand::kDsinks).bytes().size());
  for (int i = 0; i < std::ssize(given.spec().sequences); ++i) {
    OneSequence(given, i).backward(expected);
  }
  return expected;
}

}  // namespace foveate::cpu::test
