//! Scaled dot-product attention.

use super::Tensor;
use crate::graph::{DType, shape};

/// The options of [`Tensor::attention`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Attention {
    causal: bool,
    mask: Option<Tensor>,
    scale: Option<f64>,
    dropout: f64,
}

impl Attention {
    /// Every query sees every key.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether query `i` sees only keys `0..=i`.
    pub fn causal(mut self, causal: bool) -> Self {
        self.causal = causal;
        self
    }

    /// A mask that broadcasts to `[.., queries, keys]`. Floats are added to the scores, and
    /// booleans keep those where they are true.
    pub fn mask(mut self, mask: &Tensor) -> Self {
        self.mask = Some(mask.clone());
        self
    }

    /// The factor on the scores. The default is one over the square root of a query's width.
    pub fn scale(mut self, scale: f64) -> Self {
        self.scale = Some(scale);
        self
    }

    /// The probability of dropping each attention weight.
    pub fn dropout(mut self, p: f64) -> Self {
        self.dropout = p;
        self
    }
}

impl Tensor {
    /// `softmax(q kᵀ scale + mask) v`, with this tensor as the queries `[.., heads, length, width]`.
    ///
    /// If keys and values have fewer heads, each serves a group of neighbouring query heads. A query
    /// that may see no key gives zeros, and gets a zero gradient.
    ///
    /// Memory is linear in the length at any budget, both ways: the scores exist a few rows at a
    /// time, and the backward pass computes them again.
    #[track_caller]
    pub fn attention(&self, keys: &Self, values: &Self, options: Attention) -> Self {
        let (q, k, v) = (self.shape(), keys.shape(), values.shape());
        let fits = match (q, k, v) {
            (
                [q_batch @ .., _, width],
                [k_batch @ .., count, k_width],
                [v_batch @ .., v_count, _],
            ) => {
                let grouped = |(q, k): (&usize, &usize)| *k > 0 && q.is_multiple_of(*k);
                let heads = q_batch.last().zip(k_batch.last());
                (width, count, k_batch) == (k_width, v_count, v_batch)
                    && q_batch.len() == k_batch.len()
                    && (q_batch == k_batch || heads.is_some_and(grouped))
                    && q_batch.iter().zip(k_batch).rev().skip(1).all(|(q, k)| q == k)
            }
            _ => false,
        };
        assert!(fits, "attention: queries {q:?}, keys {k:?} and values {v:?} do not fit together");

        // A group's heads become more rows of one product, so that keys and values are not repeated.
        let (rank, width) = (q.len(), self.size(-1));
        let group = if rank > 2 { q[rank - 3] / k[rank - 3].max(1) } else { 1 };
        let stacked = |columns: usize| [&k[..rank - 2], &[group * q[rank - 2], columns]].concat();
        let apart = |columns: usize| shape::with_axis(q, rank - 1, columns);

        let scores = self.reshape(stacked(width)).product(&keys.t()).transient();
        let scale = options.scale.unwrap_or((width.max(1) as f64).powf(-0.5));
        let mut scores = scores.reshape(apart(keys.size(-2))) * scale;
        let hidden = scores.literal(f64::NEG_INFINITY);
        if let Some(mask) = &options.mask {
            let fits =
                shape::broadcast(mask.shape(), scores.shape()).is_some_and(|s| s == scores.shape());
            assert!(
                fits,
                "attention: mask {:?} does not fit scores {:?}",
                mask.shape(),
                scores.shape()
            );
            scores = if mask.dtype() == DType::Bool {
                mask.where_cond(scores, &hidden)
            } else {
                scores + mask
            };
        }
        if options.causal {
            let diagonals = scores.diagonals("attention");
            scores = diagonals.le(diagonals.zeros_like()).where_cond(scores, &hidden);
        }
        let mut weights = scores.normalised_exponentials(vec![rank - 1], true).transient();
        if options.dropout != 0.0 {
            weights = weights.dropout(options.dropout).transient();
        }
        weights.reshape(stacked(keys.size(-2))).product(values).reshape(apart(values.size(-1)))
    }
}
