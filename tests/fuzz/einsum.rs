//! Einsum equations, checked against a plain loop.
//!
//! An input is an equation. After a `;` it may give each operand's shape, a digit for an axis.

use std::any::Any;
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use tightrope::Tensor;

use super::device;

const MOST_OPERANDS: usize = 5;
const MOST_AXES: usize = 8;
/// With the small integers that the operands hold, every sum of this many terms is exact.
const MOST_TERMS: usize = 1 << 10;

/// A letter, or how far an axis is from the end of an ellipsis. Those sort first, as in the result.
type Label = i32;

/// Whether a panic is the documented one, for an equation that does not fit its operands.
pub fn is_refusal(payload: &dyn Any) -> bool {
    payload.downcast_ref::<String>().is_some_and(|message| message.starts_with("einsum: `"))
}

pub fn evaluate(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let (equation, shapes) = text.split_once(';').unwrap_or((&text, &text));
    let length = |axis: char| axis.to_digit(10).unwrap_or(2 + axis as u32 % 2) as usize % 4;
    let shapes = shapes.split("->").next().unwrap().replace("...", ".").replace(' ', "");
    let shapes: Vec<Vec<usize>> = (shapes.split(',').take(MOST_OPERANDS))
        .map(|shape| shape.chars().take(MOST_AXES).map(length).collect())
        .collect();
    let operands = Vec::from_iter((shapes.iter().enumerate()).map(|(operand, shape)| {
        Tensor::from_fn(&device(), shape, move |position| element(operand, position))
    }));
    let result = match catch_unwind(AssertUnwindSafe(|| Tensor::einsum(equation, &operands))) {
        Ok(result) => result,
        Err(payload) if is_refusal(&*payload) => return false,
        Err(payload) => resume_unwind(payload),
    };
    if let Some((shape, sums)) = reference(equation, &shapes) {
        assert_eq!((result.shape(), result.to_vec::<f32>().unwrap()), (&shape[..], sums));
    }
    true
}

fn element(operand: usize, position: usize) -> f32 {
    ((position * position + 3 * position / 2 + operand) % 5) as f32 - 2.0
}

fn labels(subscript: &str, ellipsis_axes: usize) -> Vec<Label> {
    let spelled_out = |axis: char| match axis {
        '.' => -(ellipsis_axes as Label)..0,
        letter => letter as Label..letter as Label + 1,
    };
    subscript.chars().flat_map(spelled_out).collect()
}

/// The shape and elements for an equation that is well formed, unless that would take long.
fn reference(equation: &str, shapes: &[Vec<usize>]) -> Option<(Vec<usize>, Vec<f32>)> {
    let equation = equation.replace(char::is_whitespace, "").replace("...", ".");
    let mut sides = equation.split("->");
    let inputs: Vec<Vec<Label>> = (sides.next()?.split(',').zip(shapes))
        .map(|(subscript, shape)| labels(subscript, shape.len() + 1 - subscript.len()))
        .collect();
    let (all, mut lengths) = (inputs.concat(), BTreeMap::new());
    for (&label, length) in all.iter().zip(shapes.concat()) {
        let known = lengths.entry(label).or_insert(length);
        *known = if *known == 1 { length } else { *known };
    }
    let is_kept =
        |&label: &Label| label < 0 || all.iter().filter(|&&own| own == label).count() == 1;
    let output = match sides.next() {
        Some(subscript) => labels(subscript, lengths.range(..0).count()),
        None => lengths.keys().copied().filter(is_kept).collect(),
    };
    if lengths.values().map(|&length| length.max(1) as f64).product::<f64>() > MOST_TERMS as f64 {
        return None;
    }

    let shape = Vec::from_iter(output.iter().map(|label| lengths[label]));
    let mut sums = vec![0.0; shape.iter().product()];
    for term in 0..lengths.values().product() {
        let (mut rest, mut at) = (term, BTreeMap::new());
        for (label, length) in &lengths {
            at.insert(label, rest % length);
            rest /= length;
        }
        let position = |labels: &[Label], shape: &[usize]| {
            let axes = labels.iter().zip(shape);
            axes.fold(0, |outer, (label, length)| outer * length + at[label] % length)
        };
        let factors = (0..inputs.len()).map(|n| element(n, position(&inputs[n], &shapes[n])));
        sums[position(&output, &shape)] += factors.product::<f32>();
    }
    Some((shape, sums))
}
