//! Operators over the spatial axes of images and volumes.

mod adaptive;
mod grid;
mod interpolate;
mod padding;
mod patches;
mod taps;
mod transposed;

pub use grid::{GridMode, GridPadding, GridSample};
pub use interpolate::{Interpolate, InterpolateMode};
pub use padding::PadMode;
pub use patches::Unfold;
pub use transposed::ConvTranspose;

/// A setting with one entry for all of `axes`, or one for each, as one for each.
#[track_caller]
fn for_each_axis<T: Copy + std::fmt::Debug>(
    operator: &str,
    name: &str,
    setting: &[T],
    axes: usize,
) -> Vec<T> {
    assert!(
        [1, axes].contains(&setting.len()),
        "{operator}: the {name} {setting:?} needs 1 or {axes} entries"
    );
    setting.iter().copied().cycle().take(axes).collect()
}
