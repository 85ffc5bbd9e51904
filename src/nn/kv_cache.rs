//! The keys and values of the tokens that a decoder has seen.

use crate::{Attention, Param, Result, Role, Step, Tensor};

/// Lets causal attention take a sequence a few tokens at a time.
///
/// A forward pass calls [`attend`](Self::attend) for each layer, and [`commit`](Self::commit) runs
/// it. The cache has its full capacity from the start, so every later token reuses one plan. It
/// counts against the budget, and can be offloaded.
///
/// ```
/// use tightrope::{Device, Tensor, nn::KvCache};
///
/// let device = Device::cpu();
/// let mut cache = KvCache::new(16);
/// for length in [5, 1, 1] {
///     let x = Tensor::randn(&device, [1, 2, length, 8]);
///     let y = cache.attend(0, &x, &x, &x);
///     assert_eq!(cache.commit(&y)?.shape(), x.shape());
/// }
/// assert_eq!(cache.position(), 7);
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Debug)]
pub struct KvCache {
    capacity: usize,
    position: usize,
    layers: Vec<Layer>,
    /// How many tokens the pass that awaits its commit adds.
    arriving: usize,
}

#[derive(Debug)]
struct Layer {
    stored: [Param; 2],
    next: Option<[Tensor; 2]>,
}

impl KvCache {
    /// An empty cache for sequences of up to `capacity` tokens.
    pub fn new(capacity: usize) -> Self {
        Self { capacity, position: 0, layers: Vec::new(), arriving: 0 }
    }

    /// How many tokens it holds, which is the position of the next.
    pub fn position(&self) -> usize {
        self.position
    }

    /// Causal attention of new tokens to the cached ones and to themselves. All three tensors are
    /// `[.., heads, new tokens, width]`, as for [`Tensor::attention`].
    ///
    /// # Panics
    /// If the tokens do not fit in the capacity, or the first pass skips a layer.
    #[track_caller]
    pub fn attend(
        &mut self,
        layer: usize,
        queries: &Tensor,
        keys: &Tensor,
        values: &Tensor,
    ) -> Tensor {
        let (device, length) = (keys.device(), keys.size(-2));
        let Self { capacity, position, .. } = *self;
        let fits = length > 0 && position + length <= capacity;
        assert!(fits, "KvCache: {length} tokens cannot follow {position} in a cache of {capacity}");
        assert!(layer <= self.layers.len(), "KvCache: layer {layer} comes out of order");
        if layer == self.layers.len() {
            let stored = [self.empty(keys, layer, "keys"), self.empty(values, layer, "values")];
            self.layers.push(Layer { stored, next: None });
        }

        // Where each slot of the cache lies among the new tokens.
        let offsets = Tensor::arange(device, 0..capacity as i32) - position as i32;
        let source = offsets.clamp(0, length as i32 - 1);
        let is_new = offsets.eq(&source).unsqueeze(1);
        let Layer { stored, next } = &mut self.layers[layer];
        let [keys, values] = [(keys, &stored[0]), (values, &stored[1])].map(|(new, old)| {
            is_new.where_cond(new.index_select(-2, &source), old).cast(old.tensor().dtype())
        });
        let visible = offsets.le(Tensor::arange(device, 0..length as i32).unsqueeze(1));
        let mixed = queries.attention(&keys, &values, Attention::new().mask(&visible));
        (*next, self.arriving) = (Some([keys, values]), length);
        mixed
    }

    /// Computes `output`, and stores the new keys and values in the same plan.
    ///
    /// # Errors
    /// Those of [`Step::run`]. A refused pass leaves the cache as it was.
    #[track_caller]
    pub fn commit(&mut self, output: &Tensor) -> Result<Tensor> {
        let arriving = std::mem::take(&mut self.arriving);
        let mut step = Step::new(output.device()).output(output);
        for Layer { stored, next } in &mut self.layers {
            for (param, value) in stored.iter().zip(next.take().into_iter().flatten()) {
                step = step.update(param, value);
            }
        }
        let output = step.run()?.remove(0);
        self.position += arriving;
        Ok(output)
    }

    #[track_caller]
    fn empty(&self, like: &Tensor, layer: usize, name: &str) -> Param {
        let mut shape = like.shape().to_vec();
        shape[like.rank() - 2] = self.capacity;
        let zeros = Tensor::zeros(like.device(), shape).cast(like.dtype());
        let param = Param::with_role(zeros, Role::Activation);
        param.name_once(&format!("cache.{layer}.{name}"));
        param
    }
}
