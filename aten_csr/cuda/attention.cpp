#include "aten_csr/kernels/attention.h"

#include "aten_csr/backend/attention.h"
#include "aten_csr/cuda/launch.h"

namespace aten_csr::cuda {
namespace {

using kernels::AttentionPass;

// A [heads, nodes, depth] tensor, as the kernels take it: in whole packs, unless it holds GAT's scalars.
class Nodes {
 public:
  Nodes() = default;

  // A result with the heads and dtype of `like`, and the depth before padding.
  Nodes(const Launch& launch, const at::Tensor& like, int64_t nodes, bool is_scalar, at::ScalarType dtype)
      : depth_(like.size(2)),
        tensor_(launch.empty({nodes, like.size(0), padded_depth(like, is_scalar)}, dtype).transpose(0, 1)) {}

  // An input, which is copied if its layout does not suit. That costs little beside gathering it.
  Nodes(const Launch& launch, const at::Tensor& x, bool is_scalar) : depth_(x.size(2)), tensor_(x) {
    const kernels::NodeArray given = array();
    const uintptr_t bits = reinterpret_cast<uintptr_t>(given.data) | given.head_bytes | given.node_bytes;
    const bool is_padded = padded_depth(x, is_scalar) != depth_;
    if (bytes_along(1) <= UINT32_MAX &&
        (is_scalar || (!is_padded && x.stride(2) == 1 && bits % kernels::kPackBytes == 0))) {
      return;
    }
    *this = Nodes(launch, x, x.size(1), is_scalar, x.scalar_type());
    if (is_padded) tensor_.zero_();
    tensor_.narrow(2, 0, depth_).copy_(x);
  }

  kernels::NodeArray array() const {
    if (!tensor_.defined()) return {};
    return {static_cast<char*>(const_cast<void*>(tensor_.const_data_ptr())), bytes_along(0),
            static_cast<uint32_t>(bytes_along(1)), static_cast<int>(tensor_.size(2))};
  }

  at::Tensor unpadded() const {
    if (depth_ == tensor_.size(2)) return tensor_;
    return tensor_.narrow(2, 0, depth_).transpose(0, 1).clone(at::MemoryFormat::Contiguous).transpose(0, 1);
  }

 private:
  static int64_t padded_depth(const at::Tensor& x, bool is_scalar) {
    return is_scalar ? 1 : kernels::round_up(x.size(2), kernels::kPackBytes / x.element_size());
  }
  int64_t bytes_along(int dim) const {
    return tensor_.size(dim) > 1 ? tensor_.stride(dim) * tensor_.element_size() : 0;
  }

  int64_t depth_ = 0;
  at::Tensor tensor_;
};

kernels::Strided entries_of(const at::Tensor& x) {
  if (!x.defined()) return {};
  return {const_cast<void*>(x.const_data_ptr()), x.stride(0), x.stride(1)};
}

// The inputs of all passes.
struct Job {
  const Launch launch;
  const bool is_gat;
  const Nodes q, k, v, weight;
  kernels::Attention p;

  explicit Job(const Attention& call)
      : launch(call.v),
        is_gat(call.score == Score::Gat),
        q(launch, call.q, is_gat),
        k(launch, call.k, is_gat),
        v(launch, call.v, false),
        weight(call.weight.defined() ? Nodes(launch, call.weight, false) : Nodes()) {
    p.dtype = dtype_of(call.v);
    p.score = is_gat                     ? kernels::Score::Gat
              : call.score == Score::Dot ? kernels::Score::Dot
                                         : kernels::Score::GatV2;
    p.heads = call.v.size(0);
    p.q = q.array(), p.k = k.array(), p.v = v.array(), p.weight = weight.array();
    p.bias = entries_of(call.bias);
    p.factor = call.factor;
    if (!call.seed.defined()) return;
    p.seed = call.seed.const_data_ptr<int64_t>();
    p.drop_below = std::min<int64_t>(call.dropout_p * 0x1p32, UINT32_MAX);
    p.keep_scale = call.dropout_p < 1 ? 1 / (1 - call.dropout_p) : 0;
  }

  Nodes result(const at::Tensor& like, int64_t nodes, bool is_scalar = false) const {
    return {launch, like, nodes, is_scalar, like.scalar_type()};
  }

  void run(AttentionPass pass, const Sparse& a) const {
    if (a.rows == 0 || p.heads == 0) return check_indices(a);
    const kernels::Csr csr = csr_of(a);
    const kernels::AttentionLaunch config = kernels::configure_attention(p, csr, launch.queue());
    const c10::DataPtr workspace = launch.workspace(kernels::attention_workspace_bytes(p, pass, config));
    kernels::attention(p, pass, csr, config, workspace.get(), launch.queue());
    launch.check();
  }
};

}  // namespace

at::Tensor attention(const Attention& call) {
  Job job(call);
  const Nodes out = job.result(call.v, call.a.rows);
  job.p.out = out.array();
  if (call.row_nodes.defined())
    job.p.row_nodes = static_cast<const uint32_t*>(call.row_nodes.const_data_ptr());
  job.p.last_node = call.a.rows - 1;
  job.run(AttentionPass::Forward, call.a);
  return out.unpadded();
}

std::array<at::Tensor, 5> attention_backward(const Attention& call, const Sparse& transpose,
                                             const at::Tensor& order, const at::Tensor& grad,
                                             bool wants_bias) {
  Job job(call);
  kernels::Attention& p = job.p;
  const int64_t rows = call.a.rows, cols = call.a.cols;
  const Nodes out(job.launch, grad, false),
      of_q = job.result(call.q, rows, job.is_gat), of_k = job.result(call.k, cols, job.is_gat),
      of_v = job.result(call.v, cols),
      terms = call.weight.defined() ? Nodes(job.launch, call.k, cols, false, at::kFloat) : Nodes();
  const at::Tensor of_bias =
      wants_bias ? job.launch.empty({call.a.nnz, p.heads}, grad.scalar_type()).t() : at::Tensor();
  const int heads_log2 = kernels::configure_attention(p, csr_of(transpose), job.launch.queue()).heads_log2();
  const c10::DataPtr summaries =
      job.launch.workspace(rows * kernels::round_up(p.heads, 1 << heads_log2) * sizeof(kernels::RowSummary));
  p.out = out.array(), p.q_grad = of_q.array(), p.k_grad = of_k.array(), p.v_grad = of_v.array();
  p.weight_grad = terms.array(), p.bias_grad = entries_of(of_bias);
  p.summaries = {static_cast<kernels::RowSummary*>(summaries.get()), rows, heads_log2};
  job.run(AttentionPass::Rows, call.a);
  p.order = index_array(order);
  job.run(AttentionPass::Columns, transpose);
  const at::Tensor of_weight =
      call.weight.defined() ? terms.unpadded().sum(1).to(grad.scalar_type()) : at::Tensor();
  return {of_q.unpadded(), of_k.unpadded(), of_v.unpadded(), of_weight, of_bias};
}

}  // namespace aten_csr::cuda
