//! Scaled dot-product attention.

use crate::graph::{DType, shape};
use crate::tensor::Tensor;

/// Causal attention takes its queries in up to this many bands, each with only the keys that it sees.
/// More would skip little more, and each band has gradients of its own to add up.
const MOST_BANDS: usize = 4;
/// A band is worth its launches if it has this many queries, and this many scores.
const LEAST_BAND_QUERIES: usize = 64;
const LEAST_BAND_SCORES: usize = 1 << 17;
/// The bands' results and gradients take about seven times an input's memory, so with more elements
/// than this in one, the memory is worth more than the time.
const MOST_BANDED_ELEMENTS: usize = 1 << 21;

/// The options of [`Tensor::attention`].
///
/// ```
/// use tightrope::{Attention, Device, Tensor};
///
/// // Two sequences, four heads, three tokens. The second sequence ends in padding.
/// let device = Device::cpu();
/// let x = Tensor::randn(&device, [2, 4, 3, 8]);
/// let is_token = Tensor::from_vec(&device, vec![true, true, true, true, true, false], [2, 1, 1, 3]);
/// assert_eq!(x.attention(&x, &x, Attention::new().mask(&is_token)).shape(), x.shape());
/// ```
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

    /// A mask that broadcasts to `[.., heads, queries, keys]`. Floats are added to the scores,
    /// and booleans keep those where they are true.
    ///
    /// # Panics
    /// If it holds integers, which could mean either. For a tokenizer's ones and zeros, give
    /// `mask.ne(0)`.
    #[track_caller]
    pub fn mask(mut self, mask: &Tensor) -> Self {
        assert!(
            mask.dtype() == DType::Bool || mask.dtype().is_float(),
            "attention: a mask must be booleans to keep or floats to add, not {}{:?}; `ne(0)` makes booleans",
            mask.dtype(),
            mask.shape()
        );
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
    /// time, and the backward pass computes them again. For inputs of up to 8 MiB each, most of
    /// those that a causal mask hides are never computed.
    #[track_caller]
    pub fn attention(&self, keys: &Self, values: &Self, options: Attention) -> Self {
        let Some([q, k, v]) = common_shapes(self.shape(), keys.shape(), values.shape()) else {
            let [q, k, v] = [self, keys, values].map(Self::shape);
            panic!("attention: queries {q:?}, keys {k:?} and values {v:?} do not fit together");
        };
        let (queries, keys, values) =
            (self.heads("queries", &q), keys.heads("keys", &k), values.heads("values", &v));

        let scores = shape::with_axis(&q, q.len() - 1, keys.size(-2));
        if let Some(mask) = &options.mask {
            let fits = shape::broadcast(mask.shape(), &scores).is_some_and(|shape| shape == scores);
            assert!(fits, "attention: mask {:?} does not fit scores {scores:?}", mask.shape());
        }

        let (length, count) =
            (self.size(-2), scores.iter().fold(1, |n: usize, &m| n.saturating_mul(m)));
        let bands = MOST_BANDS.min(length / LEAST_BAND_QUERIES).min(count / LEAST_BAND_SCORES);
        let is_small = [&queries, &keys, &values].iter().all(|x| x.numel() <= MOST_BANDED_ELEMENTS);
        if !options.causal || bands < 2 || !is_small {
            return queries.attend(&keys, &values, 0, &options);
        }
        let (height, mut parts) = (length.div_ceil(bands), Vec::new());
        for first in (0..length).step_by(height) {
            let rows = height.min(length - first);
            let seen = keys.size(-2).min(first + rows);
            let mut options = options.clone();
            if let Some(mask) = &mut options.mask {
                for (axis, start, len) in [(-2, first, rows), (-1, 0, seen)] {
                    if mask.rank() as isize + axis >= 0 && mask.size(axis) > 1 {
                        *mask = mask.narrow(axis, start, len);
                    }
                }
            }
            let (keys, values) = (keys.narrow(-2, 0, seen), values.narrow(-2, 0, seen));
            parts.push(queries.narrow(-2, first, rows).attend(&keys, &values, first, &options));
        }
        Self::cat(&parts, -2)
    }

    /// Attention for queries of which the first is number `first`, once the shapes agree.
    #[track_caller]
    fn attend(&self, keys: &Self, values: &Self, first: usize, options: &Attention) -> Self {
        // A group's heads become more rows of one product, so that keys and values are not repeated.
        let (q, k, rank, width) = (self.shape(), keys.shape(), self.rank(), self.size(-1));
        let group = if rank > 2 { q[rank - 3] / k[rank - 3].max(1) } else { 1 };
        let stacked = |columns: usize| [&k[..rank - 2], &[group * q[rank - 2], columns]].concat();
        let apart = |columns: usize| shape::with_axis(q, rank - 1, columns);

        let scores = self.reshape(stacked(width)).product(&keys.t()).transient();
        let scale = options.scale.unwrap_or((width.max(1) as f64).powf(-0.5));
        let mut scores = scores.reshape(apart(keys.size(-2))) * scale;
        let hidden = scores.literal(f64::NEG_INFINITY);
        if let Some(mask) = &options.mask {
            scores = if mask.dtype() == DType::Bool {
                mask.where_cond(scores, &hidden)
            } else {
                scores + mask
            };
        }
        if options.causal {
            scores = scores.diagonals("attention").le(first as i32).where_cond(scores, &hidden);
        }
        let mut weights = scores.normalised_exponentials(vec![rank - 1], true).transient();
        if options.dropout != 0.0 {
            weights = weights.dropout(options.dropout).transient();
        }
        weights
            .reshape(stacked(keys.size(-2)))
            .product(values)
            .autocast_result()
            .reshape(apart(values.size(-1)))
    }

    #[track_caller]
    fn heads(&self, role: &str, shape: &[usize]) -> Self {
        self.expect_float("attention", role);
        self.autocast_factor().broadcast_to(shape)
    }
}

/// The three shapes with their leading axes broadcast, but for the heads of grouped queries.
fn common_shapes(q: &[usize], k: &[usize], v: &[usize]) -> Option<[Vec<usize>; 3]> {
    let [(q_batch, q), (k_batch, k), (v_batch, v)] =
        [q.split_last_chunk::<2>()?, k.split_last_chunk()?, v.split_last_chunk()?];
    let mut k_batch =
        shape::broadcast(k_batch, v_batch).filter(|_| q[1] == k[1] && k[0] == v[0])?;
    let grouped_heads = (q_batch.last().zip(k_batch.last_mut()))
        .filter(|(q_heads, k_heads)| **q_heads > 0 && q_heads.is_multiple_of(**k_heads))
        .map(|(_, k_heads)| std::mem::replace(k_heads, 1));
    let q_batch = shape::broadcast(q_batch, &k_batch)?;
    let k_batch =
        grouped_heads.map_or(q_batch.clone(), |n| shape::with_axis(&q_batch, q_batch.len() - 1, n));
    Some([[&q_batch[..], q].concat(), [&k_batch[..], k].concat(), [&k_batch[..], v].concat()])
}
