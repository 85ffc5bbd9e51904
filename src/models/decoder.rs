//! What the language models share.

use std::ops::Range;

use crate::nn::{Dropout, KvCache};
use crate::{Attention, Tensor, scope};

/// The positions of `tokens`, which follow those in the cache.
#[track_caller]
pub fn positions(tokens: &Tensor, cache: Option<&KvCache>, context: usize) -> Range<usize> {
    assert!(tokens.rank() == 2, "tokens must be [batch, length], not {:?}", tokens.shape());
    let start = cache.map_or(0, KvCache::position);
    let end = start + tokens.size(1);
    assert!(end <= context, "{end} tokens are more than the model's context of {context}");
    start..end
}

/// What a layer's attention sees beside the new tokens: a cache, and its own place in that.
pub type Past<'a> = Option<(&'a mut KvCache, usize)>;

/// Causal attention of `[batch, length, heads, width]`, giving `[batch, length, heads × width]`.
pub fn attend(projected: [Tensor; 3], dropout: &Dropout, past: Past) -> Tensor {
    let [q, k, v] = projected.map(|part| part.transpose(1, 2));
    let mixed = match past {
        Some((cache, layer)) => cache.attend(layer, &q, &k, &v),
        None => q.attention(&k, &v, Attention::new().causal(true).dropout(dropout.probability())),
    };
    mixed.transpose(1, 2).flatten(2, 3)
}

pub fn cross_entropy(logits: &Tensor, targets: &Tensor) -> Tensor {
    scope("loss", || logits.flatten(0, 1).cross_entropy(&targets.flatten(0, 1)))
}
