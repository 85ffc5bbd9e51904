//! Tensors as text.

use std::fmt;

use futures::FutureExt;

use super::Tensor;
use crate::graph::{DType, shape};
use crate::runtime::{Origin, Residence};
use crate::{DeviceKind, Result};

/// A tensor with more elements than this shows only the ends of its long axes.
const MAX_SHOWN_WHOLE: usize = 1000;
const SHOWN_AT_EACH_END: usize = 3;

impl Tensor {
    /// Reads the tensor, and lays its elements out as text. A large one is abridged.
    ///
    /// ```
    /// # use tightrope::{Device, Tensor};
    /// let x = Tensor::arange(&Device::cpu(), 8..12).reshape([2, 2]);
    /// assert_eq!(x.show()?, "[[ 8,  9],\n [10, 11]]");
    /// # Ok::<(), tightrope::Error>(())
    /// ```
    #[track_caller]
    pub fn show(&self) -> Result<String> {
        pollster::block_on(self.text(None, Origin::caller()))
    }

    async fn text(&self, decimals: Option<usize>, origin: Origin) -> Result<String> {
        let axes: Vec<Vec<usize>> =
            self.shape().iter().map(|&length| shown(length, self.numel())).collect();
        let mut positions = vec![0];
        for (shown, stride) in axes.iter().zip(shape::strides(self.shape())) {
            positions = positions
                .iter()
                .flat_map(|base| shown.iter().map(move |at| base + at * stride as usize))
                .collect();
        }
        let (mut words, mut passed) = (Vec::new(), 0);
        let size = self.dtype().bytes() as usize;
        let pick = |part: &[u8]| {
            let element = |at: &usize| part.chunks_exact(size).nth(at - passed);
            while let Some(element) = positions.get(words.len()).and_then(element) {
                words.push(self.dtype().decode(element));
            }
            passed += part.len() / size;
            Ok(())
        };
        self.device().read(&self.node, origin, pick).await?;

        let cells = cells(&words, self.dtype(), decimals.unwrap_or(4));
        let width = cells.iter().map(String::len).max().unwrap_or(0);
        Ok(nest(&axes, 1, &mut cells.iter().map(|cell| format!("{cell:>width$}"))))
    }

    /// Whether reading would neither run a kernel nor wait for a GPU.
    fn is_at_hand(&self) -> bool {
        self.node.value().is_some_and(|value| match value.unloaded() {
            Some(residence) => matches!(residence, Residence::Outside(_)),
            None => value.is_resident() && self.device().kind() == DeviceKind::Cpu,
        })
    }
}

/// The positions shown along an axis.
fn shown(length: usize, elements: usize) -> Vec<usize> {
    match elements {
        0 => Vec::new(),
        _ if elements <= MAX_SHOWN_WHOLE || length <= 2 * SHOWN_AT_EACH_END => {
            (0..length).collect()
        }
        _ => (0..SHOWN_AT_EACH_END).chain(length - SHOWN_AT_EACH_END..length).collect(),
    }
}

fn cells(words: &[u32], dtype: DType, decimals: usize) -> Vec<String> {
    let sizes = words.iter().map(|&word| f32::from_bits(word).abs());
    let scientific = sizes.filter(|size| size.is_normal()).any(|size| !(1e-4..1e8).contains(&size));
    let cell = |&word: &u32| match dtype {
        DType::Bool => (word != 0).to_string(),
        DType::I32 => word.cast_signed().to_string(),
        _ if scientific => format!("{:.decimals$e}", f32::from_bits(word)),
        _ => format!("{:.decimals$}", f32::from_bits(word)),
    };
    words.iter().map(cell).collect()
}

fn nest(axes: &[Vec<usize>], indent: usize, cells: &mut impl Iterator<Item = String>) -> String {
    let Some((shown, inner)) = axes.split_first() else { return cells.next().unwrap_or_default() };
    let mut parts = Vec::new();
    for (n, &position) in shown.iter().enumerate() {
        if n > 0 && position > shown[n - 1] + 1 {
            parts.push("...".to_owned());
        }
        parts.push(nest(inner, indent + 1, cells));
    }
    let gap = if inner.is_empty() {
        " ".to_owned()
    } else {
        "\n".repeat(inner.len()) + &" ".repeat(indent)
    };
    format!("[{}]", parts.join(&format!(",{gap}")))
}

/// The type, the shape and the device.
impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = if self.node.value().is_some() { "" } else { ", not evaluated" };
        write!(f, "Tensor({}{:?} on {}{state})", self.dtype(), self.shape(), self.device().kind())
    }
}

/// The elements if they are in host memory, and otherwise the same as [`Debug`](fmt::Debug). It never
/// runs a kernel or waits, as [`Tensor::show`] does. A precision, as in `{:.2}`, applies to floats.
impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = self
            .is_at_hand()
            .then(|| self.text(f.precision(), self.node.origin.clone()).now_or_never());
        match text.flatten() {
            Some(Ok(text)) => f.write_str(&text),
            _ => fmt::Debug::fmt(self, f),
        }
    }
}
