  if (self.is_cuda() && self.dense_dim() == 0 &&
      (self.layout() == kSparseCsr || self.layout() == kSparseCsc)) {
    // add reads the compressed indices as they are, and needs no temporaries.
    const auto options = self.options().layout(kStrided);
    // A result that stays in the cache may as well be written twice.
    constexpr int64_t kCachedBytes = 8 << 20;
    if (self.numel() * self.element_size() <= kCachedBytes) {
      return at::zeros(self.sizes(), options).add_(self);
    }
    return at::zeros({}, options).expand(self.sizes()).add(self);
  }
