//! Normalisations. Scale and shift them with `*` and `+`, or use the layers in [`nn`](crate::nn).

use crate::graph::{Composite, DType};
use crate::tensor::{Axes, Tensor};

impl Tensor {
    /// Zero mean and unit variance over `axes`.
    #[track_caller]
    pub fn layer_norm(&self, axes: impl Axes, eps: f64) -> Self {
        self.norm_over(&self.axes("layer_norm", axes), true, eps)
    }

    /// Unit root mean square over `axes`.
    #[track_caller]
    pub fn rms_norm(&self, axes: impl Axes, eps: f64) -> Self {
        self.norm_over(&self.axes("rms_norm", axes), false, eps)
    }

    #[track_caller]
    fn norm_over(&self, axes: &[usize], centers: bool, eps: f64) -> Self {
        // The squares of integers would wrap.
        let x = if self.dtype().is_float() { self.clone() } else { self.cast(DType::F32) };
        let centered = if centers { &x - x.mean_keepdim(axes) } else { x.clone() };
        let eps = Self::scalar(self.device(), eps as f32);
        let y = &centered * (centered.square().mean_keepdim(axes) + &eps).rsqrt();
        let [y] =
            Self::composite(Composite::Norm { axes: axes.into(), centers }, &[&x, &eps], [&y]);
        y
    }

    /// Zero mean and unit variance within each group of channels of each sample of `[N, C, ..]`.
    #[track_caller]
    pub fn group_norm(&self, groups: usize, eps: f64) -> Self {
        let divides = self.rank() >= 2 && groups > 0 && self.shape()[1].is_multiple_of(groups);
        assert!(
            divides,
            "group_norm: {:?} has no axis 1 that divides into {groups} groups",
            self.shape()
        );
        let group: usize = self.shape()[1..].iter().product::<usize>() / groups;
        self.reshape([self.shape()[0], groups, group]).layer_norm(2, eps).reshape(self.shape())
    }

    /// Normalises each channel of `[N, C, ..]`: by a given mean and variance of shape `[C]`, as in
    /// evaluation, or else by the batch's own, as in training.
    #[track_caller]
    pub fn batch_norm(&self, statistics: Option<[&Self; 2]>, eps: f64) -> Self {
        if self.numel() == 0 {
            return self.clone();
        }
        let channels = self.shape()[self.axis("batch_norm", 1)];
        let Some([mean, variance]) = statistics else {
            return self
                .layer_norm((0..self.rank()).filter(|&axis| axis != 1).collect::<Vec<_>>(), eps);
        };
        for given in [mean.shape(), variance.shape()] {
            assert!(
                given == [channels],
                "batch_norm: statistics {given:?} do not fit {:?}",
                self.shape()
            );
        }
        let per_channel = [vec![channels], vec![1; self.rank() - 2]].concat();
        (self - mean.reshape(&per_channel)) * (variance.reshape(&per_channel) + eps).rsqrt()
    }
}
