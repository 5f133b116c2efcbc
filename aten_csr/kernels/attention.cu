#include "aten_csr/kernels/attention_tiles.cuh"

namespace aten_csr::kernels {

void attention(const Attention& p, AttentionPass pass, const Csr& a, const AttentionLaunch& config,
               void* workspace, const Queue& queue) {
  const auto with_score = [&](auto tag) {
    using Score = typename decltype(tag)::Type;
    const auto launch = pass == AttentionPass::Forward ? launch_attention<ForwardPass, Score>
                        : pass == AttentionPass::Rows  ? launch_attention<RowsPass, Score>
                                                       : launch_attention<ColumnsPass, Score>;
    launch(p, a, config, workspace, queue);
  };
  const auto with_slice = [&](auto slice) {
    using Value = decltype(slice);
    if (p.score == Score::Dot) return with_score(Tag<DotScore<Value>>{});
    if (p.score == Score::Gat) return with_score(Tag<GatScore<Value>>{});
    with_score(Tag<GatV2Score<Value>>{});
  };
  if (p.dtype == Dtype::BFloat16) return with_slice(Slice<__nv_bfloat16, 1>{});
  if (p.dtype == Dtype::Half) return with_slice(Slice<__half, 1>{});
  config.packs == 1 ? with_slice(Slice<float, 1>{}) : with_slice(Slice<float, 2>{});
}

}  // namespace aten_csr::kernels
