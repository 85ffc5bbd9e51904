//! What the language models share.

use std::ops::Range;

use tightrope::nn::{Dropout, KvCache};
use tightrope::{Attention, Tensor, scope};

/// Gives `forward` and `loss` to a model that has `hidden` and `logits`. `$context` is the field of
/// its config that limits a sequence's length.
macro_rules! forward_and_loss {
    ($model:ty, $context:ident) => {
        impl $model {
            /// Maps tokens `[batch, length]` to the logits of each next token,
            /// `[batch, length, vocab_size]`.
            ///
            /// # Panics
            #[doc = concat!("If the length is more than `", stringify!($context), "`.")]
            #[track_caller]
            pub fn forward(&self, tokens: &Tensor) -> Tensor {
                let positions = decoder::positions(tokens, None, self.config.$context);
                self.logits(&self.hidden(tokens, positions, None))
            }

            /// The mean cross-entropy of predicting `targets` from `tokens`, both `[batch, length]`.
            #[track_caller]
            pub fn loss(&self, tokens: &Tensor, targets: &Tensor) -> Tensor {
                decoder::cross_entropy(&self.forward(tokens), targets)
            }
        }
    };
}

pub(super) use forward_and_loss;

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

#[track_caller]
pub fn cross_entropy(logits: &Tensor, targets: &Tensor) -> Tensor {
    let (shape, tokens) = (targets.shape(), &logits.shape()[..2]);
    assert!(shape.starts_with(tokens), "loss: targets {shape:?} do not match tokens {tokens:?}");
    scope("loss", || logits.flatten(0, 1).cross_entropy(&targets.flatten(0, 1)))
}
