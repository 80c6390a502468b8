#include "cpu/reference.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

namespace foveate::cpu::test {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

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
      : spec_(given.spec()),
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
        const double top = row.empty() ? -kInfinity : *std::ranges::max_element(row);
        *lse.row(i, head) = -kInfinity;
        if (top == -kInfinity) continue;
        double sum = 0;
        for (const double logit : row) sum += std::exp(logit - top);
        *lse.row(i, head) = top + std::log(sum);
        for (int j = 0; j < lengths_.k; ++j) {
          add_scaled(out.row(i, head), std::exp(row[j] - top) / sum, v_.row(j, kv(head)), v_.width);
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
        for (int j = 0; j < lengths_.k; ++j) {
          const double weight = std::exp(row[j] - *lse_.row(i, head));
          const double ddot =
              weight * (dot(dout, v_.row(j, kv(head)), v_.width) - delta) * spec_.scale;
          add_scaled(dv.row(j, kv(head)), weight, dout, v_.width);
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

  std::vector<double> logits(int query, int head) {
    std::vector<double> row(lengths_.k, -kInfinity);
    for (int key = 0; key < lengths_.k; ++key) {
      if (!visible(spec_.band, lengths_, query, key)) continue;
      row[key] = spec_.scale * dot(q_.row(query, head), k_.row(key, kv(head)), k_.width);
    }
    return row;
  }

  Spec spec_;
  Lengths lengths_;
  Block q_, k_, v_, out_, dout_, lse_, dlse_;
};

}  // namespace

Expected reference_forward(const Case& given) {
  Expected expected;
  for (int i = 0; i < std::ssize(given.spec().sequences); ++i) {
    OneSequence(given, i).forward(expected);
  }
  return expected;
}

Expected reference_backward(const Case& given) {
  Expected expected;
  for (int i = 0; i < std::ssize(given.spec().sequences); ++i) {
    OneSequence(given, i).backward(expected);
  }
  return expected;
}

}  // namespace foveate::cpu::test
